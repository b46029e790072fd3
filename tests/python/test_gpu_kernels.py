"""Each kind of GPU kernel and library call, chosen by name so that timing cannot hide one."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import kilnrt
from harness import Call, Case, assert_matches_eager, cases

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
# Relative L2 distances from float64: a few roundings to the type, and TF32 has float16's digits.
BOUND = {F16: 1.5e-3, BF16: 1.2e-2, F32: 1.5e-3}


def check(module, dtype, *example, dynamic=None, more=(), bound=None):
    bound = bound or BOUND[dtype]

    def place(arguments, to):
        return tuple(a.to("cuda", dtype).to(to) if a.is_floating_point() else a.cuda() for a in arguments)

    module = module.eval().to("cuda", dtype)
    program = torch.export.export(module, place(example, dtype), dynamic_shapes=dynamic)
    fast = kilnrt.compile(program, require_full_compilation=True)
    module.double()
    for arguments in (example, *more):
        got, want = fast(*place(arguments, dtype)), module(*place(arguments, torch.float64))
        assert got.shape == want.shape
        assert (got - want).norm() <= bound * want.norm()
        assert (got - want).abs().max() <= 4 * bound * want.abs().max()


class Residual(nn.Module):
    def __init__(self, layer, activation):
        super().__init__()
        self.layer, self.activation = layer, activation

    def forward(self, x, other):
        return self.activation(self.layer(x) + other)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "depth", "columns", "dtype"),
    [
        ("64x16 single split 1", 1, 8, 8, F16),
        ("64x48 single split 1", 197, 776, 200, F16),
        ("64x64 single split 1", 20000, 24, 72, BF16),
        ("64x32 single split 4", 49, 2048, 520, F16),
        ("64x32 single split 3", 70, 1000, 101, F16),
        ("64x64 single split 8", 3, 4096, 64, F32),
        ("128x64 single split 1", 300, 512, 1001, F16),
        ("128x32 shared split 2", 200, 512, 96, BF16),
        ("128x96 shared split 1", 9000, 96, 384, F16),
        ("128x256 shared", 9000, 520, 768, F16),
        ("256x128 shared", 9000, 256, 520, F16),
        ("128x128 ping-pong", 9000, 520, 768, F16),
        ("128x64 ping-pong", 40000, 64, 128, F32),
        ("64x128 ping-pong", 9000, 16, 512, BF16),
        ("128x256 finishers split", 9000, 520, 768, F16),
        ("128x192 finishers paired", 9100, 520, 776, F16),
        ("256x128 finishers paired short", 19000, 256, 521, BF16),
        ("128x128 ping-pong paired", 9100, 520, 768, F16),
        ("128x256 shared paired", 3300, 8192, 3400, F16),
        ("keeping weights", 70000, 200, 184, F16),
        ("ping-pong split 1 residents 1 keeping", 60000, 72, 250, BF16),
        ("finishers split 1 residents 1 keeping", 60000, 136, 380, F16),
        ("cuBLASLt", 70, 100, 101, F16),
        ("cuBLASLt", 256, 256, 256, F32),
    ],
    ids=str,
)
def test_matmul(prefer, kind, rows, depth, columns, dtype):
    prefer(kind)
    check(
        Residual(nn.Linear(depth, columns), F.gelu),
        dtype,
        torch.randn(rows, depth),
        torch.randn(rows, columns),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "layer", "shape", "dtype"),
    [
        ("single split 1", nn.Conv2d(64, 64, 3, padding=1), (2, 64, 19, 23), F16),
        ("split 3", nn.Conv2d(136, 48, 3, 2, 1), (1, 136, 14, 15), F16),
        ("mma", nn.Conv2d(3, 64, 7, 2, 3), (2, 3, 45, 38), F16),
        ("mma", nn.Conv2d(3, 96, 16, 16), (2, 3, 64, 50), BF16),
        ("mma", nn.Conv2d(16, 24, 5, padding=4, dilation=2), (1, 16, 9, 9), F16),
        ("mma", nn.Conv2d(20, 10, (1, 4), padding="same"), (3, 20, 9, 9), F16),
        ("mma", nn.Conv2d(256, 512, 1, 2), (2, 256, 14, 14), F32),
        ("mma", nn.Conv1d(32, 32, 9, 3, 2), (2, 32, 100), F16),
        ("ping-pong", nn.Conv2d(64, 128, 3, padding=1), (16, 64, 56, 56), F16),
        ("mma", nn.Conv2d(80, 80, 3, 2, 1, groups=5), (2, 80, 19, 23), F16),
        ("mma", nn.Conv2d(256, 192, 1, groups=2), (3, 256, 9, 9), BF16),
        ("mma", nn.Conv2d(48, 64, 3, groups=2), (1, 48, 9, 9), F32),
        ("split 2", nn.Conv1d(96, 96, 64, padding=32, groups=2), (1, 96, 99), F16),
        ("single sliding split 1", nn.Conv2d(64, 64, 3, padding=1), (2, 64, 19, 23), F16),
        ("sliding split 3", nn.Conv2d(136, 48, 3, padding=1), (1, 136, 14, 15), F16),
        ("sliding", nn.Conv1d(32, 32, 5), (2, 32, 100), BF16),
        ("sliding", nn.Conv2d(16, 24, (2, 7), (2, 1), (0, 5)), (3, 16, 9, 4), F32),
        ("finishers paired sliding", nn.Conv2d(128, 128, 3, padding=12, dilation=12), (4, 128, 65, 65), F16),
        ("512x32 finishers sliding", nn.Conv3d(32, 32, 3, padding=1), (1, 32, 30, 40, 50), F16),
        ("256x32 ping-pong sliding", nn.Conv3d(16, 24, 3, padding=1), (2, 16, 30, 41, 50), F16),
        ("mma", nn.Conv3d(1, 32, (3, 2, 3), (2, 1, 2), (1, 0, 2), (2, 1, 1)), (2, 1, 9, 10, 11), F16),
        ("mma", nn.ConvTranspose3d(32, 16, 2, 2), (2, 32, 3, 4, 5), F16),
        ("mma", nn.ConvTranspose2d(20, 3, (4, 3), (2, 1), 1), (2, 20, 7, 9), F16),
        ("mma", nn.ConvTranspose1d(32, 16, 16, 8, 4), (2, 32, 21), BF16),
        ("sliding split 1 residents 1 keeping", nn.Conv2d(64, 56, 3, padding=1), (40, 64, 55, 57), F16),
        ("keeping weights", nn.Conv2d(64, 128, 2, 2, groups=2), (40, 64, 110, 114), BF16),
        ("cuDNN", nn.Conv2d(64, 64, 3, padding=1), (2, 64, 19, 23), F16),
        ("cuDNN", nn.Conv2d(32, 64, 3, groups=4), (2, 32, 9, 9), BF16),
        ("cuDNN", nn.Conv3d(8, 16, 3, padding=1), (1, 8, 5, 6, 7), F32),
        ("cuDNN", nn.ConvTranspose2d(16, 8, 3, 2, 1, 1), (2, 16, 5, 6), F16),
        ("depthwise 2x7x2", nn.Conv2d(96, 96, 7, padding=3, groups=96), (2, 96, 15, 17), F16),
        ("depthwise 2x2x8", nn.Conv2d(72, 72, 3, 2, 1, groups=72), (2, 72, 15, 17), BF16),
    ],
    ids=str,
)
def test_convolution(prefer, kind, layer, shape, dtype):
    prefer(kind)
    x = torch.randn(shape)
    check(Residual(layer, F.relu), dtype, x, torch.randn_like(layer(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_random_grouped_convolution(prefer, seed):
    prefer("mma")
    draw = random.Random(seed).randint
    groups, window = draw(2, 6), (draw(1, 4), draw(1, 4))
    channels = 16 * groups * draw(1, 9), 16 * groups * draw(1, 9)
    layer = nn.Conv2d(*channels, window, draw(1, 2), draw(0, 2), draw(1, 2), groups)
    x, other = (torch.randn(draw(2, 4), channels[0], draw(10, 30), draw(10, 30)) for _ in range(2))
    dynamic = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    check(nn.Sequential(layer, nn.SiLU()), [F16, BF16, F32][seed % 3], x, dynamic=dynamic, more=[(other,)])


@pytest.mark.gpu
def test_an_infinity_stays_in_its_group(prefer):
    prefer("mma")
    layer = nn.Conv2d(144, 48, 3, groups=3).eval().to("cuda", F16)
    x = torch.randn(1, 144, 8, 8, device="cuda", dtype=F16)
    x[:, 48:96] = math.inf
    finite = kilnrt.compile(layer, [x])(x).isfinite()
    assert finite[:, :16].all() and finite[:, 32:].all() and not finite[:, 16:32].any()


@pytest.mark.gpu
def test_one_engine_serves_every_image_size(prefer):
    prefer("mma")
    layers = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 8, 3)
    )
    dynamic = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    check(layers, F16, torch.randn(2, 3, 20, 24), dynamic=dynamic, more=[(torch.randn(5, 3, 61, 33),)])


def attention_with(mask, queries, keys, depth):
    masks = {"bool": [torch.rand(2, 1, queries, keys) < 0.7], "added": [torch.randn(6, 1, keys)]}
    function = Call(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=mask == "causal", enable_gqa=True)
    )
    q, (k, v) = torch.randn(2, 6, queries, depth), torch.randn(2, 2, 3, keys, depth)
    return function, [q, k, v, *masks.get(mask, [])]


FLOAT_ATTENTION = [("none", 70, 97, 64), ("causal", 75, 75, 40), ("bool", 33, 66, 128), ("added", 1, 131, 16)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind",
    [
        "1x4 warps of 16",
        "2x2 warps of 64",
        "4x1 warps of 64",
        "7x1 warps of 32",
        "1 warpgroups of 48",
        "2 warpgroups of 64",
        "1 warpgroups of 128",
    ],
)
@pytest.mark.parametrize(
    ("mask", "queries", "keys", "depth", "dtype"),
    [
        ("none", 197, 197, 64, F16),
        ("causal", 150, 150, 40, BF16),
        ("bool", 33, 130, 128, F16),
        ("added", 1, 301, 32, F16),
    ],
    ids=str,
)
def test_attention(prefer, kind, mask, queries, keys, depth, dtype):
    prefer(kind)
    function, operands = attention_with(mask, queries, keys, depth)
    check(function, dtype, *operands)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["64x64", "64x32", "32x64", "32x32", "16x64", "16x32", "8x64"])
@pytest.mark.parametrize("problem", FLOAT_ATTENTION, ids=str)
def test_float_attention(prefer, kind, problem):
    prefer(f"float attention {kind}")
    function, operands = attention_with(*problem)
    check(function, F32, *operands, bound=1e-6)


@pytest.mark.emulated
@pytest.mark.parametrize("problem", [*FLOAT_ATTENTION, ("none", 9, 70, 256), ("causal", 5, 9, 5)], ids=str)
def test_float_attention_is_one_step(problem, device):
    function, operands = attention_with(*problem)
    steps = assert_matches_eager(function, *operands, device=device).steps
    assert [step[0] for step in steps if step[0] != "kernel"] == ["attention"]


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "value_depth"), [(36, 36), (5, 16), (64, 61)])
def test_attention_of_any_depth(prefer, depth, value_depth):
    prefer("warps")
    q, k = torch.randn(2, 2, 3, 50, depth)
    check(Call(F.scaled_dot_product_attention), F16, q, k, torch.randn(2, 3, 50, value_depth))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["2x2 warps of 64", "1 warpgroups of 48", "1 warpgroups of 128"])
@pytest.mark.parametrize("form", ["padding", "queries", "transposed", "window"])
def test_a_boolean_mask_of_any_layout_and_length(prefer, kind, form):
    def attend(q, flags):
        at = torch.arange(q.shape[2], device=q.device)
        mask = {
            "padding": lambda: (at <= flags.sum((1, 2))[:, None] % q.shape[2])[:, None, None],
            "queries": lambda: flags[:, None, :, :1].expand(-1, -1, -1, q.shape[2]),
            "transposed": lambda: flags.mT[:, None],
            "window": lambda: (at[:, None] - at).abs() < 70,
        }[form]()
        return F.scaled_dot_product_attention(q, q, q, mask)

    prefer(kind)
    first, *more = [(torch.randn(2, 3, n, 64), torch.rand(2, n, n) < 0.7) for n in (200, 5, 16, 17, 333)]
    dynamic = (({2: Dim.DYNAMIC}, {1: Dim.DYNAMIC, 2: Dim.DYNAMIC}),)
    check(Call(attend), F16, *first, dynamic=dynamic, more=more)


@pytest.mark.gpu
def test_cudnn_attention(prefer):
    prefer("cuDNN attention")
    check(Call(F.scaled_dot_product_attention), F16, *torch.randn(3, 2, 4, 256, 64))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer", [nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 3, groups=2), nn.Linear(8, 8)], ids=str
)
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_a_fused_relu_keeps_nan(layer, dtype):
    module = nn.Sequential(layer, nn.ReLU()).eval().to("cuda", dtype)
    x = torch.full((2, 16, 8, 8), math.nan, device="cuda", dtype=dtype)
    assert kilnrt.compile(module, [x])(x).isnan().all()


@pytest.mark.emulated
@cases(
    Case("short_rows", lambda x: F.layer_norm(x, (24,)), torch.randn(5, 24)),
    Case("rows_across_warps", lambda x: x.softmax(-1), torch.randn(3, 1000).half()),
    Case("rows_too_long_to_keep", lambda x: x.log_softmax(-1), torch.randn(1, 9001)),
    Case("columns", lambda x: (x - x.mean(0), x.amax(0)), torch.randn(70, 24)),
    Case("two_rounds", lambda x: x.sum(), torch.rand(70001)),
    Case("norm_in_pieces", lambda x: F.group_norm(x, 2), torch.randn(1, 6, 120, 121) + 9),
    Case("long_scan", lambda x: x.cumsum(1), torch.randint(9, (2, 1500))),
    Case(
        "sort_across_blocks",
        lambda x: x.sort(stable=True, descending=True),
        torch.randint(50, (4100,)).float(),
    ),
    Case(
        "narrow_atomics",
        lambda x, i: x.index_add(0, i, x[:5]),
        torch.arange(7).to(torch.int8),
        torch.tensor([1, 1, 6, 2, 1]),
    ),
    Case(
        "depthwise",
        nn.Sequential(nn.Conv2d(12, 12, 5, 2, 2, groups=12), nn.SiLU()),
        torch.randn(2, 12, 9, 11),
    ),
    Case("stem", nn.Conv2d(3, 4, 3, 2, 1), torch.randn(1, 3, 9, 8)),
)
def test_portable_kernels(case, device):
    case.check(device)


@pytest.mark.emulated
@cases(
    Case("pooling", lambda x: F.max_pool2d(x, 3, 2, 1), torch.randn(1, 600, 16, 32).half()),
    Case("shifted", lambda x: F.pad(x, (3, 5))[:, 1:-7] + x, torch.randn(3, 16)),
)
def test_lanes_share_the_packs_that_cover_them(case, device):
    case.check(device)
