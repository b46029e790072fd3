"""Complex numbers, small linear algebra, higher-order operators and other rarer kinds of program."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg, nn, randn
from torch._higher_order_ops import scan
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torchvision import ops

import kilnrt
from harness import Call, Case, assert_close, cases, copies_on, torch_device

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
INF, NAN = float("inf"), float("nan")


def complexes(*shape):
    return randn(shape, dtype=torch.complex64)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(9, 4), randn(9, 4)))

    def forward(self, x):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]].unsqueeze(0)).flatten(-2).type_as(x)


def writes_to_parts(z, x):
    z.imag.mul_(x)
    y = x.repeat(1, 2)
    torch.view_as_complex(y.view(2, 3, 2))[1].mul_(z[0] + 1j)
    spectrum = torch.zeros(2, 5, dtype=z.dtype, device=z.device)
    spectrum[:, :3] = z.conj()
    return y, spectrum


EDGES = torch.tensor([0, -0.0, 1, -2.5, 1e30, INF, NAN])


@cases(
    Case("rotary", Rotary(), randn(2, 5, 8), dynamic=({1: Dim("n", max=8)},), more=[(randn(2, 3, 8),)]),
    Case(
        "arithmetic",
        lambda z, x: (
            (z / (z + x) - 2j).exp() * x,
            z.log(),
            z**2,
            1 / z,
            z.sgn(),
            z.angle(),
            z == z.conj(),
            3 - z,
        ),
        complexes(2, 3),
        randn(3),
    ),
    Case(
        "edges",
        lambda a, b: (torch.complex(a, b).abs(), torch.complex(a, b) * 2, torch.complex(a, b).isnan()),
        *torch.cartesian_prod(EDGES, EDGES).t().contiguous(),
    ),
    Case(
        "moves",
        lambda z, x, i: (
            torch.cat([z.t().reshape(-1, 2), x[:, None].expand(3, 2)]).sum(-1),
            F.pad(z[:, i].flip(0), (1, 0), value=2.0),
            torch.where(x > 0, z, x).mean(),
            x.to(torch.complex128),
            z.bool(),
            *z.unbind(-1),
        ),
        complexes(2, 3),
        randn(3),
        torch.tensor([2, -3]),
    ),
    Case("products", lambda a, b: (a @ b, torch.einsum("ij,jk->ki", a, b)), complexes(2, 3), complexes(3, 4)),
    Case("writes", writes_to_parts, complexes(2, 3), randn(2, 3)),
    Case(
        "in_a_branch", lambda z: torch.cond(z.real.sum() > 0, lambda z: z * z, torch.neg, (z,)), complexes(3)
    ),
    Case(
        "transforms",
        lambda x, z: (
            fft.irfft2(fft.rfft2(x) * x[0, :, :6], s=x.shape[-2:]),
            fft.ifft(z, 400, norm="ortho"),
            fft.fftn(z),
            fft.hfft(z, 5, 0),
            fft.ihfft(x, dim=1, norm="forward"),
            fft.irfft(x),
        ),
        randn(2, 6, 10),
        complexes(3, 34),
    ),
    Case("dynamic_length", fft.rfft, randn(2, 6), dynamic=({1: Dim("n", max=64)},), more=[(randn(2, 13),)]),
    Case(
        "short_time",
        lambda x, w: (
            z := torch.stft(x, 32, 8, 20, w, return_complex=True),
            torch.istft(z * z.abs(), 32, 8, 20, w),
        ),
        randn(2, 96),
        torch.hann_window(20),
    ),
)
def test_complex(case, device):
    case.check(device)


def test_complex_ports_and_weights_in_files(tmp_path):
    model = nn.Linear(3, 2, bias=False, dtype=torch.complex64).eval()
    z = complexes(4, 3)
    program = torch.export.export(model, (z,))
    torch.export.save(program, tmp_path / "model.pt2")
    kilnrt.save(kilnrt.compile(program, require_full_compilation=True), tmp_path / "model.kiln")
    for engine in kilnrt.load(tmp_path / "model.pt2", "cpu"), kilnrt.load(tmp_path / "model.kiln"):
        assert_close([engine(z.conj()), engine(np.asfortranarray(z.numpy()))], [model(z.conj()), model(z)])
    kilnrt.refit(engine, {"weight": model.weight.conj()})
    assert_close(engine(z), model(z.conj()).conj())
    with pytest.raises(kilnrt.InputError, match="expected a complex tensor"):
        engine(torch.view_as_real(z))


def conditioned(*shape):
    return linalg.qr(randn(shape)).Q * 2 + randn(shape) / 8


@cases(
    Case(
        "inverse",
        lambda a: (linalg.inv(a), a.det(), *a.slogdet()),
        conditioned(5, 3, 3),
        dynamic=({0: Dim("n")},),
        more=[(torch.eye(3).roll(1, 0).repeat(2, 1, 1),)],
    ),
    Case("singular", lambda a: (a.det(), a.logdet(), linalg.inv_ex(a).info), torch.ones(2, 2).tril(-1)),
    Case(
        "solve",
        lambda a, b: (linalg.solve(a, b), linalg.solve(a, b, left=False)),
        conditioned(2, 4, 4),
        randn(4, 4),
    ),
    Case("qr", lambda a: (*linalg.qr(a), *linalg.qr(a.mT, "complete"), *linalg.qr(a.triu())), randn(2, 4, 3)),
    Case("negative_power", lambda a: a.matrix_power(-3), conditioned(3, 3)),
    Case(
        "cholesky",
        lambda a, b: (root := linalg.cholesky(a @ a.mT), torch.cholesky_solve(b, root)),
        conditioned(2, 3, 3),
        randn(2, 3, 1),
    ),
)
def test_linear_algebra(case, device):
    case.check(device)


def test_a_singular_matrix_is_an_error(device):
    fast = kilnrt.compile(Call(linalg.inv), copies_on(device, [torch.eye(2)]), device=device)
    with pytest.raises(kilnrt.InputError, match="singular"):
        fast(copies_on(device, torch.zeros(2, 2)))
        fast.synchronize()


def recurrence(state, steps, mix):
    return scan(lambda h, x: ((h @ mix + x).tanh(), h * 2), state, steps)


def running(decay, drive):
    def join(a, x, b, y):
        return [a * b, x * b + y]

    return associative_scan_op(join, [decay, drive], ())[1]


@torch.compiler.nested_compile_region
def block(x, weight):
    return x + (x @ weight).relu()


def with_literals(x):
    return torch.cond(
        x.sum() > 0, lambda x: x * torch.tensor([0.2, -INF, 0.1], device=x.device), torch.neg, (x,)
    )


def flex(q, k, v, slopes):
    mask = create_block_mask(lambda b, h, i, j: (i > j) & (i - j < 4), None, None, 8, 8, device=q.device)
    changed = flex_attention(
        q, k, v, lambda s, b, h, i, j: s.tanh() - (i - j) * slopes[h], mask, enable_gqa=True, return_lse=True
    )
    return changed, flex_attention(q, k, v, block_mask=mask, scale=0.5, enable_gqa=True)


STEPS = Dim("steps", max=99)


@cases(
    Case("scan", recurrence, randn(2, 4), randn(6, 2, 4), randn(4, 4) / 2),
    Case("long_scan", recurrence, randn(2, 4), randn(70, 2, 4), randn(4, 4) / 4),
    Case(
        "map",
        lambda rows, shift: map_rows(lambda row, shift: (row + shift).softmax(0), rows, shift),
        randn(3, 5),
        randn(5),
        dynamic=({0: STEPS}, None),
        more=[(randn(9, 5), randn(5))],
    ),
    Case("associative_scan", running, torch.rand(7, 3), randn(7, 3)),
    Case(
        "dynamic_associative_scan",
        running,
        torch.rand(7, 3),
        randn(7, 3),
        dynamic=({0: STEPS},) * 2,
        more=[(torch.rand(n, 3), randn(n, 3)) for n in (1, 17)],
    ),
    Case("nested_region", lambda x, a, b: block(block(x, a), b), randn(3, 4), randn(4, 4), randn(4, 4)),
    Case("literal_in_a_branch", with_literals, torch.rand(4, 3), more=[(-torch.rand(4, 3),)]),
    Case(
        "branch_sized_by_data",
        lambda x, upper: torch.cond(upper, lambda x: x[x > 0.5], lambda x: x[:3] * 2, (x,)) + 1,
        randn(12),
        torch.tensor(True),
        more=[(randn(12), torch.tensor(False)), (torch.zeros(12), torch.tensor(True))],
    ),
    Case("flex_attention", flex, randn(2, 4, 8, 16), randn(2, 2, 8, 16), randn(2, 2, 8, 16), torch.rand(4)),
)
def test_graphs_within_graphs(case, device):
    case.check(device)


BIASES = {
    "alibi": lambda table: lambda s, b, h, i, j: s - (i - j) * table[h, h],
    "relative": lambda table: lambda s, b, h, i, j: table[h, (i - j).abs()] + s,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("bias", BIASES)
def test_a_bias_of_flex_attention_stays_in_the_attention_kernel(bias, dtype, device):
    def attend(q, k, v, table):
        earlier = create_block_mask(lambda b, h, i, j: i > j, None, None, 40, 40, device=q.device)
        return [flex_attention(q, k, v, BIASES[bias](table), m, enable_gqa=True) for m in (earlier, None)]

    q, k, v = (randn(2, heads, 40, 16, dtype=dtype) / 2 for heads in (4, 2, 2))
    fast = Case(bias, attend, q, k, v, torch.rand(4, 40)).check(device)
    if device != "cuda-emulated":
        assert [step.kind for step in fast.steps].count("attention") == 2


def test_flex_attention_with_a_block_mask_that_was_made_before(device):
    earlier = create_block_mask(lambda b, h, i, j: i >= j, None, None, 9, 9, device=torch_device(device))

    def attend(q, k, v, table):
        mask = earlier.to(q.device)
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + table[h, 1] * (j - i), mask)

    Case("", attend, *randn(3, 1, 2, 9, 16), torch.rand(2, 2)).check(device)


def test_a_term_that_depends_on_the_score_is_no_bias(device):
    operands = randn(3, 1, 2, 8, 16)
    Case("", lambda *qkv: flex_attention(*qkv, lambda s, b, h, i, j: s + s.sin()), *operands).check(device)


def foreach(grid, line):
    torch._foreach_mul_([grid, line], [grid.flip(1), line.roll(1)])
    torch._foreach_add_([grid[0], line], [2, 3.5])
    both = [grid, line]
    return (
        torch._foreach_maximum(both, 0.5),
        torch._foreach_norm(both, 1),
        torch._foreach_addcmul(both, both, both, 2),
    )


def views(x):
    return [x.view(dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64)]


def all_bits(dtype, bits):
    numbers = bits.view(dtype)
    return numbers.float(), torch.where(numbers.float().isnan(), 0, numbers.view(bits.dtype))


def regions(channels):
    boxes = [[0, 1.2, 0.4, 7.7, 6.1], [1, -3, 2.5, 4.4, 29], [1, 3.1, 3.2, 3.9, 4.1], [0, 40, 40, 50, 50]]
    return randn(2, channels, 10, 10), torch.tensor(boxes)


def segments(rows, lengths):
    offsets = F.pad(lengths.cumsum(-1), (1, 0)).clamp(min=1)
    return [torch.segment_reduce(rows, how, lengths=lengths, axis=1) for how in ("mean", "max", "prod")] + [
        torch.segment_reduce(rows, "sum", offsets=offsets, axis=1, initial=2)
    ]


def window_at(x, start):
    torch._check(start.item() >= 0)
    torch._check(start.item() <= 5)
    return x.narrow(1, start, 3) * 2


def padded_by_length(x, weight):
    n = x.shape[2]
    return (
        F.conv1d(x, weight, stride=2, padding=1 + n % 2),
        F.conv1d(x, weight, padding=n // 8),
        F.conv_transpose1d(x, weight, stride=2, padding=n % 3),
        x.roll(-1, 2),
    )


def unsigned(key, x):
    casts = [key.to(dtype) for dtype in (torch.double, torch.float, torch.bfloat16, torch.int32, torch.bool)]
    made = x.to(torch.uint64)
    return casts, made, key == made, torch.cat([key[1:], made]), key.view(torch.int64), key.view(torch.double)


@cases(
    Case("foreach", foreach, randn(6, 5), randn(5)),
    Case(
        "bytes",
        lambda *x: [views(each) for each in x],
        randn(3, 4),
        randn(2, 4).half(),
        randn(4).bfloat16(),
        randn(2).double(),
    ),
    Case("from_bytes", lambda x: (x.view(torch.float32), x.view(torch.int8)), randn(3, 4).view(torch.uint8)),
    *(
        Case(f"all_{t}", lambda x, t=t: all_bits(t, x), torch.arange(65536).short())
        for t in (torch.half, torch.bfloat16)
    ),
    *(
        Case(f"all_{t}", lambda x, t=t: all_bits(t, x), torch.arange(256).byte())
        for t in (torch.float8_e4m3fn, torch.float8_e5m2)
    ),
    Case(
        "uint64",
        unsigned,
        # Beyond int64, two of them just past half way between neighbouring floats.
        torch.tensor([0, 9, 2**63, 2**64 - 2, 2**63 + 2**39 + 1, 2**63 + 2**10 + 1], dtype=torch.uint64),
        torch.tensor([0, 2.5, 1e18, 2.0**63, 1.5e19, 7]),
    ),
    Case("roi_pool", lambda x, boxes: ops.roi_pool(x, boxes, (2, 3), 0.5), *regions(3)),
    Case("ps_roi_pool", lambda x, boxes: ops.ps_roi_pool(x, boxes, 2), *regions(8)),
    Case(
        "ps_roi_align", lambda x, boxes: [ops.ps_roi_align(x, boxes, 2, 0.5, n) for n in (2, -1)], *regions(8)
    ),
    Case("segments", segments, randn(2, 9, 3), torch.tensor([[2, 4, 3], [8, 0, 1]])),
    Case("window_at", window_at, randn(2, 8), torch.tensor(1), more=[(randn(2, 8), torch.tensor(5))]),
    Case("fill_diagonal", lambda x: x.fill_diagonal_(INF, wrap=True), randn(8, 3)),
    Case(
        "padded_by_length",
        padded_by_length,
        randn(1, 2, 17),
        randn(2, 2, 4),
        dynamic=({2: Dim.AUTO}, None),
        more=[(randn(1, 2, n), randn(2, 2, 4)) for n in (24, 31)],
    ),
)
def test_others(case, device):
    case.check(device)


def test_statistics_that_only_kilnrt_can_export(device):
    def statistics(x, holes, q, weights):
        methods = "linear", "lower", "higher", "nearest", "midpoint"
        return (
            [holes.quantile(q, 1, interpolation=method) for method in methods],
            (x.quantile(0.3), holes.nanquantile(q, 0, keepdim=True), holes.nanquantile(0.5, keepdim=True)),
            x.sign().unique(return_inverse=True, return_counts=True, dim=1),
            x.sign().unique_consecutive(return_inverse=True, return_counts=True),
            (x.cov(), x[0].cov(correction=0), x.cov(aweights=weights, fweights=weights.long()), x.corrcoef()),
        )

    x = randn(3, 6)
    given = x, x.masked_fill(x == x.max(), NAN), torch.tensor([0, 0.35, 1]), torch.rand(6) * 3 + 1
    fast = kilnrt.compile(
        Call(statistics), copies_on(device, given), device=device, require_full_compilation=True
    )
    assert_close(fast(*copies_on(device, given)), statistics(*given))


@pytest.mark.parametrize(
    ("function", "x", "why"),
    [
        (linalg.inv, torch.eye(33), "fixed size of 32 at most"),
        (lambda x: x * 0.5, torch.ones(2, dtype=torch.uint64), "uint64 tensors are only moved"),
        (fft.rfft, randn(1031), "prime factor"),
        (lambda z: z.conj().mul_(2), complexes(2), "write through a conjugate view"),
        (lambda x: x.view(torch.uint8).view(torch.float32)[0].zero_(), randn(2), "view of another dtype"),
    ],
)
def test_what_is_left_is_refused_by_name(function, x, why):
    with pytest.raises(kilnrt.UnsupportedError, match=why):
        kilnrt.compile(Call(function), [x], require_full_compilation=True)
