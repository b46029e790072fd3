"""The CPU's kernels for narrow types, at sizes where units, tiles, strips, panels and groups end unevenly."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (registers the operators)

from exact_products import check_exactly, levels, powers, weight_only
from harness import assert_matches_eager

decomposed = torch.ops.quantized_decomposed
ROWS, COLUMNS = [1, 2, 3, 4, 5, 8, 9, 17, 33, 70, 300], [1, 16, 40, 64, 150]


def test_int8_products_do_not_saturate(tmp_path):
    draw = random.Random(0)
    torch.manual_seed(0)
    cases = []
    for i in range(30):
        rows, depth, columns = draw.choice(ROWS), draw.choice([2, 7, 64, 130, 1101]), draw.choice(COLUMNS[1:])
        x, weight = levels(rows, depth), levels(columns, depth)
        x[0], weight[0], weight[-1] = -128, -128, 127
        cases.append(
            (lambda x, w: torch._int_mm(x, w.t()), x, weight)
            if i % 4
            else (lambda x: torch._int_mm(x, x.t()), x)
        )
    check_exactly(cases, tmp_path, "int8")


def int8_convolution(draw):
    rank, groups, zero = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2]), draw.choice([0, -3])
    inputs, outputs = groups * draw.choice([1, 3, 16, 70]), groups * draw.choice([16, 18, 70])
    options = [[draw.randint(least, 2) for _ in range(rank)] for least in (1, 0, 1)]

    def convolve(x, weight, scales):
        x = decomposed.dequantize_per_tensor(x, 0.5, zero, -128, 127, torch.int8)
        weight = decomposed.dequantize_per_channel(weight, scales, None, 0, -128, 127, torch.int8)
        y = getattr(F, f"conv{rank}d")(x, weight, None, *options, groups).relu()
        return decomposed.quantize_per_tensor(y, 8.0, -100, -128, 127, torch.int8)

    x = levels(draw.randint(1, 2), inputs, *(draw.randint(5, 9) for _ in range(rank)), most=40)
    return (
        convolve,
        x,
        levels(outputs, inputs // groups, *(draw.randint(1, 3) for _ in range(rank)), most=9),
        powers(outputs),
    )


def test_int8_convolutions(tmp_path):
    draw = random.Random(0)
    torch.manual_seed(0)
    check_exactly([int8_convolution(draw) for _ in range(24)], tmp_path, "int8")


def random_weight_only(draw, kind, dtype):
    group = draw.choice([2, 6, 32, 600] if kind == "int4" else [1, 7, 32, 601])
    groups = draw.choice([1, 2, 5] if group > 1 else [2, 5])
    return weight_only(draw, kind, dtype, draw.choice(ROWS), draw.choice(COLUMNS[1:]), group, groups)


@pytest.mark.parametrize("kind", ["int8", "int4", torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_narrow_weights(kind, tmp_path):
    draw = random.Random(0)
    torch.manual_seed(0)
    cases = [
        random_weight_only(draw, kind, dtype) for dtype in [torch.float32, torch.bfloat16, torch.float16] * 10
    ]
    check_exactly(cases, tmp_path, "int8" if isinstance(kind, str) else "float8")


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_float8_weight(kind, tmp_path):
    def multiply(x, q, scale):
        return F.linear(x, torch.ops.kilnrt.dequantize(q, scale, None, torch.float32, False))

    q = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 2).view(kind)
    check_exactly([(multiply, torch.ones(rows, 2), q, powers(256, 1)) for rows in (1, 9)], tmp_path, "float8")


# Each takes the sums, one of their shape, one for each column and one for each row.
EPILOGUES = [
    lambda y, z, c, r: (y * c + c.flip(0) + z).relu(),
    lambda y, z, c, r: (r - y) * (z - y * c),
    lambda y, z, c, r: y * (y + 3).clamp(0, 6) / 8,
    lambda y, z, c, r: torch.maximum(-y, z).abs().minimum(c * r),
    lambda y, z, c, r: ((y * 129).to(torch.bfloat16) + z.half()).round(),
    lambda y, z, c, r: (t := y * c + r, t * t - z, (t + z).to(torch.float16)),
    lambda y, z, c, r: (c / (y + 0.5)).float() * z.to(torch.int8),
    lambda y, z, c, r: torch.cat([z, y * r], 1),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_epilogues(dtype, tmp_path):
    draw = random.Random(0)
    torch.manual_seed(0)
    cases = []
    for epilogue in EPILOGUES * 3:
        rows, columns = draw.choice(ROWS), draw.choice(COLUMNS[1:])
        shapes = (rows, 6), (columns, 6), (rows, columns), (columns,), (rows, 1)
        x, *constants = (levels(*shape, most=4).to(dtype) for shape in shapes)
        x[0, 0] = torch.nan if rows > 1 else 1
        cases.append((lambda x, w, *rest, f=epilogue: f(F.linear(x, w), *rest), x, *constants))
    check_exactly(cases, tmp_path)


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim"), [(1, 1, 2), (3, 131, 7), (70, 97, 80), (128, 128, 64)]
)
def test_bfloat16_attention(queries, keys, head_dim):
    def attend(q, k, v, mask):
        options = [{}, {"is_causal": True}, {"attn_mask": mask}]
        return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **each) for each in options]

    q, k, v = (torch.randn(2, h, n, head_dim).bfloat16() for h, n in [(4, queries), (2, keys), (2, keys)])
    assert_matches_eager(
        attend, q, k, v, (torch.arange(keys) <= keys // 2).expand(queries, -1).clone(), device="cpu"
    )
