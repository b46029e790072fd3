"""What OpInfo does not reach: dynamic sizes, extreme values, whole layers and bad indices."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torchvision import ops

import kilnrt
from harness import Case, assert_close, assert_matches_eager, cases, copies_on, torch_device

ANY = Dim.DYNAMIC
EXTREMES = torch.tensor(
    [-torch.inf, -1e30, -100, -3, -1, -1e-30, -0.0, 0, 1e-30, 0.5, 1, 3, 100, 1e30, torch.inf, torch.nan]
)


def resized(name, function, *shapes, **options):
    """A case of one tensor. The axes on which the shapes differ are dynamic."""
    axes = {axis: ANY for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1}
    example, *more = [(randn(shape),) for shape in shapes]
    return Case(name, function, *example, dynamic=(axes,), more=more, **options)


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def interpolations(modes, **options):
    return lambda x: [F.interpolate(x, mode=mode, **options) for mode in modes]


def pads(x):
    return [F.pad(x, (2, 1, 0, 2), mode) for mode in ("constant", "reflect", "replicate", "circular")]


def distinct(x):
    digits = (x * 2).long()
    return torch.unique(digits, return_inverse=True, return_counts=True), digits.flatten().abs().bincount()


MATRICES = (4, 5), (7, 3), (3, 40)
IMAGES = (2, 4, 6, 8), (3, 4, 9, 5), (2, 4, 16, 12)


@cases(
    resized("reductions", lambda x: (x.sum(0), x.mean(1), x.prod(0), x.amax(), x.logsumexp(1)), *MATRICES),
    resized("moments", lambda x: (x.var(0), torch.std_mean(x, 1, correction=0), x.norm(3, 1)), *MATRICES),
    resized("positions", lambda x: (x.argmax(), x.min(1), x.cummax(0), (x > 0).any(1)), *MATRICES),
    resized("running", lambda x: (x.cumsum(1), x.cumprod(0), x.diff(dim=1, prepend=x[:, :1])), *MATRICES),
    resized("sorting", lambda x: (x.sort(0), x.topk(2), x.median(1), x.kthvalue(2, 0)), *MATRICES),
    resized("searching", lambda x: torch.searchsorted(x.sort().values, x * 0.5), *MATRICES),
    resized("distinct", distinct, *MATRICES),
    resized(
        "triangles", lambda x: (x.tril(1), x.triu(-1), x.diag_embed(), x.roll((1, -2), (0, 1))), *MATRICES
    ),
    resized(
        "repeats", lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave((x[:, 0] > 0) * 2, 0)), *MATRICES
    ),
    resized("sequences", lambda x: torch.eye(*x.shape, device=x.device), *MATRICES),
    resized("gather_scatter", lambda x: x.gather(1, x.argsort()).scatter_add(0, x.argsort(0), x), *MATRICES),
    resized("masked_scatter", lambda x: x.masked_scatter(x > 0, x * 2), *MATRICES),
    resized(
        "einsum",
        lambda x: (torch.einsum("ij,kj,kl->il", x, x, x), torch.einsum("...i,...i", x, x)),
        *MATRICES,
    ),
    resized(
        "losses",
        lambda x: (F.cross_entropy(x, x.argmin(1)), F.mse_loss(x, -x), torch.cdist(x, x + 1)),
        *MATRICES,
    ),
    resized("pads", pads, *IMAGES),
    resized("group_norms", lambda x: (F.group_norm(x, 2), F.instance_norm(x)), *IMAGES),
    resized("shuffles", lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)), *IMAGES),
    resized("patches", lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1), *IMAGES),
    resized(
        "to_a_size",
        interpolations(["nearest", "nearest-exact", "bilinear", "bicubic"], size=(7, 10)),
        *IMAGES,
    ),
    resized("doubled", interpolations(["nearest", "bilinear"], scale_factor=2), *IMAGES),
    resized("by_a_fraction", interpolations(["nearest", "bicubic"], scale_factor=(1.5, 0.7)), *IMAGES),
    resized("antialiased", interpolations(["bilinear", "bicubic"], size=(4, 7), antialias=True), *IMAGES),
    resized("grid", lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False), *IMAGES),
)
def test_dynamic_sizes(case, device):
    case.check(device)


ACTIVATIONS = (
    F.relu,
    F.relu6,
    F.silu,
    F.mish,
    F.elu,
    F.selu,
    F.softplus,
    F.hardswish,
    F.hardsigmoid,
    F.logsigmoid,
)
PAIRWISE = torch.hypot, torch.logaddexp, torch.logaddexp2, torch.xlogy, torch.nextafter, torch.isclose
SPECIAL = "erfcx", "log_ndtr", "digamma", "i0e", "i1e", "i0", "i1"
WITH_NANS = torch.tensor([[1, torch.nan, 3, torch.nan], [2, 2, -torch.inf, -torch.inf], [-torch.inf] * 4])


@cases(
    Case("activations", each(*ACTIVATIONS, torch.sigmoid, F.leaky_relu, F.softshrink, F.hardtanh), EXTREMES),
    Case("activations_bfloat16", each(*ACTIVATIONS, F.gelu), randn(64).bfloat16() * 4),
    Case("softplus", lambda x: F.softplus(x, beta=2), EXTREMES),
    Case("pairs", each(*PAIRWISE), EXTREMES[:, None], EXTREMES),
    Case(
        "bits",
        each(torch.signbit, torch.frexp, torch.nan_to_num),
        torch.cat([EXTREMES, torch.tensor([1e-42])]),
    ),
    Case(
        "special_float64", each(*(getattr(torch.special, name) for name in SPECIAL)), randn(200).double() * 15
    ),
    Case(
        "inverses_float64",
        each(torch.special.ndtri, torch.erfinv),
        torch.cat(
            [torch.rand(50).double(), torch.tensor([0, 1e-300, 1e-9, 1 - 1e-12, 1, 2], dtype=torch.float64)]
        ),
    ),
    Case(
        "nan_positions",
        lambda x: (x.max(1), x.argmin(1), x.cummin(1), x.sort(stable=True), x.median(1)),
        WITH_NANS,
    ),
    Case("nan_sums", lambda x: (x.logsumexp(1), x.logcumsumexp(1), x.nansum(1), x.nanmean(0)), WITH_NANS),
    Case(
        "nan_distances",
        lambda x: (torch.cdist(x, x + 1, 0), F.multi_margin_loss(x, x.argmax(1), reduction="none")),
        WITH_NANS[:2],
    ),
    Case(
        "polygamma",
        lambda x: [torch.polygamma(n, x) for n in (1, 2, 3)],
        torch.tensor([-3, -2.3, 0, 0.4, 7, torch.inf]),
    ),
    Case("variance_far_from_zero", lambda x: x.var(1), randn(2, 300) + 1000),
    Case("long_half_sums", lambda x: (x.mean(), x.norm(), x.std()), (torch.rand(5000) * 100).half()),
)
def test_extreme_values(case, device):
    case.check(device)


class Apply(nn.Module):
    """Calls `function` with a layer and the arguments."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, *args):
        return self.function(self.layer, *args)


def fused_attention(layer, x, hidden):
    weights = layer.in_proj_weight, layer.in_proj_bias, layer.out_proj.weight, layer.out_proj.bias
    fused = torch._native_multi_head_attention
    return fused(x, x, x, 8, 2, *weights, hidden, True, True, 1), fused(x, x, x, 8, 2, *weights, None, False)[
        0
    ]


def fused_encoder(layer, x, hidden):
    def of(*modules):
        return [parameter for module in modules for parameter in module.parameters()]

    rest = of(layer.norm1, layer.norm2, layer.linear1, layer.linear2)
    fused = torch._transformer_encoder_layer_fwd
    return [fused(x, 8, 2, *of(layer.self_attn), on, on, 1e-5, *rest, hidden, 1) for on in (False, True)]


def affine_warp(x, theta):
    return [
        F.grid_sample(x, F.affine_grid(theta, [2, 3, 4, 6], on), align_corners=on) for on in (False, True)
    ]


def written_through_list_views(row, rows):
    wide, same = torch.broadcast_tensors(row, rows)
    same.mul_(2)
    row.add_(1)
    return wide + rows


PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
ENCODER = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
ATTENTION = nn.MultiheadAttention(8, 2, batch_first=True).eval()


@cases(
    Case("lstm", nn.LSTM(3, 4, 2, bidirectional=True), randn(5, 2, 3), (randn(4, 2, 4), randn(4, 2, 4))),
    Case("lstm_projected", nn.LSTM(3, 5, proj_size=2, bias=False, batch_first=True), randn(2, 4, 3)),
    Case("lstm_long", nn.LSTM(3, 4, bidirectional=True), randn(70, 2, 3)),
    Case("lstm_state_used", Apply(nn.LSTM(3, 4, 2), lambda m, x: m(x)[1][0][-1].softmax(1)), randn(5, 2, 3)),
    Case("gru_unbatched", nn.GRU(3, 4, 2), randn(5, 3)),
    resized("gru_dynamic_batch", nn.GRU(3, 4, batch_first=True), (2, 4, 3), (5, 4, 3)),
    Case("rnn_tanh", nn.RNN(3, 4, bidirectional=True), randn(4, 2, 3)),
    Case("rnn_relu", nn.RNN(3, 4, nonlinearity="relu"), randn(4, 2, 3)),
    Case("lstm_cell", nn.LSTMCell(3, 4), randn(2, 3), (randn(2, 4), randn(2, 4))),
    Case("gru_cell", nn.GRUCell(3, 4, bias=False), randn(2, 3), randn(2, 4)),
    Case("attention", ATTENTION, randn(2, 3, 8), randn(2, 5, 8), randn(2, 5, 8), PADDING),
    Case("fused_attention", Apply(ATTENTION, fused_attention), randn(2, 5, 8), PADDING),
    Case("encoder", ENCODER, randn(2, 5, 8)),
    Case("fused_encoder", Apply(ENCODER, fused_encoder), randn(2, 5, 8), PADDING),
    Case("weight_norm", nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=2), randn(1, 2, 5)),
    Case(
        "empty_bag", nn.EmbeddingBag(6, 3, mode="max"), torch.tensor([1, 5, 0, 1]), torch.tensor([0, 2, 2, 4])
    ),
    Case("list_views", written_through_list_views, randn(3), randn(2, 3)),
    Case("affine_warp", affine_warp, randn(2, 3, 5, 5), randn(2, 2, 3)),
    Case(
        "windows",
        lambda x: [x * w(6, device=x.device) for w in (torch.hann_window, torch.hamming_window)],
        randn(6),
    ),
)
def test_layers(case, device):
    case.check(device)


def random_boxes(count):
    corners = torch.rand(count, 2) * 14 - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 9], 1)


def aligned_regions(x, boxes):
    regions = torch.cat([(boxes[:, :1] > 3).float(), boxes], 1)
    return [ops.roi_align(x, regions, (2, 3), 0.75, ratio, on) for ratio, on in ((2, False), (-1, True))]


def deformed(x, offset, weight, bias, mask):
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    return ops.deform_conv2d(x, offset, weight, bias, mask=mask, **options), ops.deform_conv2d(
        x, offset, weight, **options
    )


def expert_rows(count):
    ends = torch.tensor([count // 4, count // 4, count - 1, count], dtype=torch.int32)
    return randn(count, 8).bfloat16(), randn(4, 8, 16).bfloat16(), ends


def quantized(x):
    scales, zeros = x.new_tensor([0.1, 0.03, 1]), x.new_tensor([0, 5, -2], dtype=torch.int32)
    by_channel = torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7)
    return torch.fake_quantize_per_tensor_affine(x, 0.01, 100, 0, 255), by_channel


@cases(
    Case("roi_align", aligned_regions, randn(2, 3, 8, 9), random_boxes(12)),
    Case(
        "deform_conv2d",
        deformed,
        randn(2, 4, 5, 6),
        randn(2, 24, 3, 4),
        randn(6, 2, 3, 2),
        randn(6),
        randn(2, 12, 3, 4),
    ),
    Case(
        "nms",
        lambda boxes, scores: ops.nms(boxes, scores, 0.2),
        random_boxes(60),
        randn(60),
        dynamic=({0: ANY}, {0: ANY}),
        more=[(random_boxes(300), randn(300))],
    ),
    Case("experts_of_few_rows", torch._grouped_mm, *expert_rows(3)),
    Case(
        "experts",
        torch._grouped_mm,
        *expert_rows(24),
        dynamic=({0: ANY}, None, None),
        more=[expert_rows(n) for n in (2, 41)],
    ),
    Case("fake_quantize", quantized, randn(20, 3)),
)
def test_detection_and_expert_operators(case, device):
    case.check(device)


def last_states(layer, x):
    output, state = layer(x)
    hidden = state[0] if isinstance(layer, nn.LSTM) else state
    return output, torch.cat([hidden[-2], hidden[-1]], 1) @ layer.weight_ih_l1.T


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_length(kind, device):
    model = Apply(kind(3, 4, 2, bidirectional=True, batch_first=True), last_states).eval()
    inputs = [randn(2, 5, 3), randn(1, 1, 3), randn(4, 30, 3)]
    expected = [model(x) for x in inputs]
    shapes = kilnrt.Input(min_shape=(1, 1, 3), opt_shape=(2, 5, 3), max_shape=(4, 30, 3))
    compiled = kilnrt.compile(
        model.to(torch_device(device)), [shapes], device=device, require_full_compilation=True
    )
    assert_close([compiled(x) for x in copies_on(device, inputs)], expected)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, i: x.gather(0, i), id="gather"),
        pytest.param(lambda x, i: x.index_select(0, i), id="index_select"),
        pytest.param(lambda x, i: x.scatter(0, i, 2.0), id="scatter"),
        pytest.param(lambda x, i: x.index_add(0, i, x[:2]), id="index_add"),
        pytest.param(lambda x, i: F.one_hot(i, 4), id="one_hot"),
        pytest.param(lambda x, i: F.nll_loss(x.expand(2, 4), i), id="nll_loss"),
        pytest.param(lambda x, i: F.embedding_bag(i[None], x[:, None]), id="embedding_bag"),
    ],
)
def test_an_index_out_of_range_is_an_input_error(function, device):
    good = randn(4), torch.tensor([3, 0])
    compiled = assert_matches_eager(function, *good, device=device)
    for index in (4, -1, 2**40):
        with pytest.raises(kilnrt.InputError):
            compiled(*copies_on(device, (good[0], torch.tensor([0, index]))))
            compiled.synchronize()
    assert_close(compiled(*copies_on(device, good)), function(*good))
