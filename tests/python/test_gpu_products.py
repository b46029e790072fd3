"""Products that the GPU does in another form than the model's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kilnrt
from exact_products import powers
from harness import Call, torch_device


@pytest.fixture
def in_terms(prefer):
    prefer("in terms")
    torch.backends.cuda.matmul.allow_tf32 = False
    return lambda x, w: kilnrt.compile(Call(F.linear), [x, w])(x, w)


def spread(*shape, decades):
    return 10 ** ((torch.rand(shape, device="cuda") - 0.5) * decades)


DATA = {
    "normal": lambda n, k: torch.randn(n, k, device="cuda"),
    "positive": lambda n, k: torch.rand(n, k, device="cuda"),
    "ill-scaled elements": lambda n, k: torch.randn(n, k, device="cuda") * spread(n, k, decades=24),
    "ill-scaled rows": lambda n, k: torch.randn(n, k, device="cuda") * spread(n, 1, decades=32),
}


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 1001, 4096])
@pytest.mark.parametrize("data", DATA)
def test_float32_in_terms_is_as_accurate_as_cublas(in_terms, data, depth):
    x, w = DATA[data](1100, depth), DATA[data](1030, depth)
    want, scale = F.linear(x.double(), w.double()), F.linear(x.double().abs(), w.double().abs())
    ours, eager = (((got - want) / scale).norm() for got in (in_terms(x, w), F.linear(x, w)))
    assert ours <= 2 * eager


@pytest.mark.gpu
def test_float32_in_terms_keeps_exact_results_and_special_values(in_terms):
    x = torch.randn(300, 256, device="cuda") * spread(300, 256, decades=40)
    x[0, 0], x[1, 1], x[2, 2], x[3, 3] = math.inf, -math.inf, math.nan, torch.finfo().max
    x[4, :2], x[5, 5] = math.inf, 1e-44
    w = torch.cat([torch.eye(256, device="cuda"), torch.randn(40, 256, device="cuda") / 8])
    w[-1, 5] = math.inf
    got, want = in_terms(x, w), F.linear(x, w)
    torch.testing.assert_close(got[:, :256], want[:, :256], rtol=0, atol=1e-39, equal_nan=True)
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(got), kind(want))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["64x48 single", "128x256 shared paired", "128x128 ping-pong"])
def test_int8_products_are_exact(prefer, kind):
    prefer(kind)
    x, w = (torch.randint(-128, 128, (n, 1040), device="cuda", dtype=torch.int8) for n in (9001, 784))
    model = Call(lambda x, w: torch._int_mm(x, w.T) + 1)
    assert torch.equal(kilnrt.compile(model, [x, w])(x, w), (x.double() @ w.double().T).int() + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "rows", "is_fast"),
    [
        ("split 2", 40, False),
        ("128x192 shared paired", 9001, False),
        ("ping-pong", 9001, False),
        ("split 2", 40, True),
        ("128x128 ping-pong paired", 9001, True),
        ("cuBLASLt", 9001, True),
    ],
)
def test_float8_products_are_as_accurate_as_eagers(prefer, kind, rows, is_fast):
    prefer(kind)
    x, w = (torch.rand(n, 4112, device="cuda").to(torch.float8_e4m3fn) for n in (rows, 784))
    one = torch.ones((), device="cuda")
    model = Call(
        lambda x, w, one: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32, use_fast_accum=is_fast)
    )
    want = x.double() @ w.double().T
    assert (kilnrt.compile(model, [x, w, one])(x, w, one) - want).norm() <= 2 * (
        model(x, w, one) - want
    ).norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "is_fast"),
    [
        ("128x256 finishers paired", True),
        ("256x96 finishers", True),
        ("128x128 finishers", False),
        ("128x128 ping-pong split", True),
        ("128x128 ping-pong paired direct", True),
        ("128x128 shared direct", False),
        ("64x48 single split 1", False),
    ],
)
def test_scales_are_applied_to_the_sums_in_registers(prefer, kind, is_fast):
    def model(x, w, rows, columns, bias):
        a, b = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn)
        floats = torch._scaled_mm(a, b.T, rows, columns, bias, None, torch.bfloat16, is_fast).relu()
        return floats, (torch._int_mm(x, w.T) * rows).half() * columns.half() + bias.half()

    prefer(kind)
    columns = 800 if "direct" in kind else 784
    x, w = (torch.randint(-1, 2, (n, 528), device="cuda", dtype=torch.int8) for n in (9001, columns))
    others = powers(9001, 1).cuda(), powers(1, columns).cuda(), powers(columns).cuda().bfloat16()
    fast = kilnrt.compile(Call(model), [x, w, *others])
    torch.testing.assert_close(fast(x, w, *others), model(x, w, *others), rtol=0, atol=0)


class Int8Convolution(nn.Module):
    def __init__(self, shape, **options):
        super().__init__()
        self.options = options
        self.register_buffer("weight", torch.randint(-127, 128, shape, dtype=torch.int8))

    def forward(self, x):
        def dequantize(q):
            return torch.ops.quantized_decomposed.dequantize_per_tensor(q, 0.5, 0, -128, 127, torch.int8)

        return F.conv2d(dequantize(x), dequantize(self.weight), **self.options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "shape", "options"),
    [
        ("sliding", (40, 48, 3, 3), {"padding": 1}),
        ("mma", (64, 16, 3, 2), {"stride": 2}),
        ("mma", (24, 272, 1, 1), {}),
    ],
    ids=str,
)
def test_int8_convolutions_are_exact(prefer, kind, shape, options):
    import torch.ao.quantization.fx._decomposed

    prefer(kind)
    model, x = (
        Int8Convolution(shape, **options).eval(),
        torch.randint(-128, 128, (3, shape[1], 19, 23), dtype=torch.int8),
    )
    want = F.conv2d(x.double(), model.weight.double(), **options) / 4
    fast = kilnrt.compile(model.cuda(), [x.cuda()])
    assert "int32" in fast.describe("plan")
    assert torch.equal(fast(x.cuda()).cpu().double(), want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "shape", "options", "is_int8"),
    [
        ("64x64 single direct", (192, 64, 1, 1), {}, True),
        ("128x64 ping-pong direct", (128, 48, 1, 1), {"stride": 2}, True),
        ("128x128 shared paired direct", (320, 128, 3, 2), {"stride": (1, 2)}, True),
        ("sliding direct", (64, 64, 3, 3), {"padding": 1}, True),
        ("128x96 shared direct", (160, 256, 2, 3), {"padding": 1}, False),
        ("single direct", (96, 32, 1, 1), {}, True),
    ],
    ids=str,
)
def test_an_epilogue_straight_from_the_sums(prefer, kind, shape, options, is_int8):
    import torch.ao.quantization.fx._decomposed

    def finish(sums, scale, residual):
        y = ((sums * scale).half() + residual.half()).relu()
        return (
            torch.ops.quantized_decomposed.quantize_per_tensor(y, 2.0, 0, -128, 127, torch.int8)
            if is_int8
            else y
        )

    class Block(Int8Convolution):
        def forward(self, x, scale, residual):
            return finish(super().forward(x), scale, residual.movedim(-1, 1)).movedim(1, -1).contiguous()

    prefer(kind)
    model = Block(shape, **options).eval().cuda()
    x = torch.randint(-8, 8, (30, shape[1], 61, 59), dtype=torch.int8, device="cuda")
    sums = (F.conv2d(x.double(), model.weight.double(), **options).round().float() / 4).movedim(1, -1)
    scale, residual = powers(shape[0]).cuda() / 8, torch.randint(-128, 128, sums.shape).cuda().to(torch.int8)
    inputs = x, scale[:, None, None], residual
    assert torch.equal(kilnrt.compile(model, inputs)(*inputs), finish(sums, scale, residual))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(24, 64)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, -1)
        return value * F.gelu(gate)


@pytest.mark.gpu
def test_a_gate_over_two_halves_is_an_epilogue():
    model, x = Gated().eval().cuda().half(), torch.randn(3, 50, 24).cuda().half()
    fast = kilnrt.compile(model, [x])
    assert [step.kind for step in fast.steps] == ["matmul", "matmul"]
    torch.testing.assert_close(fast(x), model(x), rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("curve", [torch.erf, torch.tanh])
def test_one_plus_a_curve(curve, device):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([math.inf, -math.inf, math.nan, 0, 1e-30])])
    x = x.to(torch_device(device))
    got = kilnrt.compile(Call(lambda x: 1 + curve(x)), [x], device=device)(x)
    torch.testing.assert_close(got.double(), 1 + curve(x.double()), rtol=0, atol=3e-7, equal_nan=True)
    assert got[[0, 4000, 4001, 4002, 4004]].tolist() == [0, 2, 2, 0, 1]
