"""The GPU's kernel for products with few rows, at sizes where tiles, batches and groups end unevenly."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import kilnrt
from exact_products import Each, check_exactly, levels, powers, weight_only

KINDS = ["int8", "int4", torch.float8_e4m3fn, torch.float8_e5m2]
TILINGS = ["16 4 warps", "16 8 warps", "16 16 warps", "32 4 warps", "32 8 warps"]


@pytest.mark.emulated
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_narrow_weights(kind, device, tmp_path):
    draw = random.Random(0)
    sizes = [(1, 17, 32, 5), (3, 40, 128, 11), (9, 33, 96, 1), (32, 2, 64, 3), (3, 6352, 32, 3)]
    if device == "cuda":
        sizes = 2 * [*sizes, (2, 9000, 128, 9), (33, 150, 32, 3), (300, 64, 608, 2)]
    dtypes = [torch.bfloat16, torch.float16]
    cases = [weight_only(draw, kind, draw.choice(dtypes), *size) for size in sizes]
    check_exactly(cases, tmp_path, "int8" if isinstance(kind, str) else "float8", device)


@pytest.mark.emulated
def test_four_bit_weights_meet_infinite_and_huge_inputs_as_in_eager(device, tmp_path):
    if device == "cpu":
        pytest.skip("the CPU has other kernels")
    multiply, x, q, scale, *_ = weight_only(random.Random(0), "int4", torch.bfloat16, 3, 40, 128, 3)
    x[0, 130], x[1] = torch.inf, 0
    x[1, 5] = 2.0**123
    check_exactly([(multiply, x, q, scale)], tmp_path, "int8", device)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS)
def test_each_tiling(prefer, tiling, tmp_path):
    prefer(tiling)
    x, w = levels(5, 2064, most=4), levels(20000, 2064, most=4)

    def finished(x, w, bias, residual):
        product = (
            F.linear(x, w, bias)
            if torch.compiler.is_exporting()
            else F.linear(x.float(), w.float(), bias.float())
        )
        return product.to(x.dtype).relu() + residual

    def scaled(x, w, one):
        return torch._scaled_mm(x, w.T, one, one, out_dtype=torch.float32)

    cases = [
        (finished, x.half(), w[:-1].half(), powers(19999).half(), powers(5, 19999).half()),
        (
            finished,
            x.repeat(3, 1).bfloat16(),
            w.bfloat16(),
            powers(20000).bfloat16(),
            powers(15, 20000).bfloat16(),
        ),
        (lambda x, w: torch._int_mm(x, w.T), x * 31, w[:48] * 31),
        (scaled, x.to(torch.float8_e4m3fn), w[:48].to(torch.float8_e4m3fn), torch.ones(())),
        weight_only(random.Random(0), "int4", torch.bfloat16, 2, 9000, 96, 23),
    ]
    check_exactly(cases, tmp_path, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_weight_is_rounded_as_eager_rounds_it(dtype):
    def multiply(x, q, scale, zero=None):
        return F.linear(x, torch.ops.kilnrt.dequantize(q, scale, zero, dtype, q.dtype == torch.uint8))

    every = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32)
    scale, x = torch.randn(256, 1), torch.eye(32, dtype=dtype)
    cases = [
        (multiply, x, every[:, :16], scale.to(dtype), levels(256, 1)),
        (multiply, x, every[:, :16], scale, levels(256, 1)),
        (multiply, x, every.view(torch.int8), scale, levels(256, 1)),
        (multiply, x, every.view(torch.float8_e4m3fn), scale),
    ]
    model, inputs = Each(cases).eval(), [x] * len(cases)
    want = model(inputs)
    inputs = [x.cuda() for x in inputs]
    got = kilnrt.compile(model.cuda(), [inputs])(inputs)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.gpu
def test_narrow_weights_serve_any_number_of_rows(watch_for_tuning):
    multiply, x, *weights = weight_only(random.Random(1), "int4", torch.float16, 40, 80, 32, 3)
    model = Each([(multiply, x, *weights)]).eval().cuda()
    fast = kilnrt.compile(model, [[x.cuda()]], dynamic_shapes=([{0: Dim("rows", min=1, max=5000)}],))
    watch_for_tuning()
    for rows in (1, 8, 9, 17, 32, 33, 5000):
        x = levels(rows, 96, most=3).half().cuda()
        assert torch.equal(fast([x])[0], model([x])[0])
