"""The five core operator families at their edges: cat, unsqueeze, where, unary maths and pooling."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor
from torch.export import Dim

from harness import Case, assert_matches_eager, cases


def appending(constant):
    return lambda x: torch.cat([x, constant.to(x.device)])


MATRIX = randn(2, 3)


@cases(
    Case("float_constant", appending(tensor([0.5, 1.5])), tensor([1.0])),
    Case("wide_integer_constant", appending(tensor([2**32 + 5])), tensor([1])),
    Case("promotes_to_constant", appending(tensor([70000.0])), tensor([1.0]).half()),
    Case("matrix_constant_negative_axis", lambda x: torch.cat([MATRIX.to(x.device), x, x], -1), randn(2, 4)),
    Case(
        "mixed_types",
        lambda *parts: torch.cat(parts),
        tensor([True]),
        tensor([3], dtype=torch.int8),
        tensor([0.5]).bfloat16(),
    ),
    Case("zero_length", lambda a, b: torch.cat([a, b, a], 1), randn(2, 0), randn(2, 3)),
    Case("many", lambda x: torch.cat([x * i for i in range(600)]), randn(3)),
    Case(
        "dynamic",
        lambda a, b: torch.cat([a.sin(), b, a], 1),
        randn(2, 3),
        randn(2, 4),
        dynamic=({1: Dim("p", max=64)}, {1: Dim("q", max=64)}),
        more=[(randn(2, 9), randn(2, 2))],
    ),
)
def test_cat(case, device):
    case.check(device)


broadcast_in_dim = torch.ops.prims.broadcast_in_dim


@cases(
    Case("every_axis", lambda x: [x.unsqueeze(axis) + 1 for axis in range(-4, 4)], randn(2, 3, 4)),
    Case("scalar_and_empty", lambda a, b: (a.unsqueeze(0), b.unsqueeze(0)), tensor(2.0), randn(0, 3)),
    Case(
        "three_dynamic_axes",
        lambda x: [x.unsqueeze(axis) * 2 for axis in range(4)],
        randn(2, 3, 4),
        dynamic=([Dim(name, max=9) for name in "abc"],),
        more=[(randn(5, 2, 7),)],
    ),
    Case("broadcast_adds_axes", lambda x: broadcast_in_dim(x, [4, 1, 3], [2]) + 1, randn(3)),
    Case("broadcast_grows_axis", lambda x: broadcast_in_dim(x, [2, 3], [0, 1]) + 1, randn(1, 3)),
)
def test_unsqueeze(case, device):
    case.check(device)


YES_NO = tensor([True, False])


@cases(
    Case("three_ranks", torch.where, randn(4) > 0, randn(3, 1), randn(2, 1, 1)),
    Case("wide_integers", torch.where, YES_NO, tensor([2**40, 1]), tensor([0, -(2**53) - 1])),
    Case(
        "keeps_int8",
        lambda *operands: torch.where(*operands) * 2,
        tensor([True]),
        tensor([100], dtype=torch.int8),
        tensor([0], dtype=torch.int8),
    ),
    Case("rank_0_does_not_promote", torch.where, tensor([False]), tensor([1.0]).half(), tensor(3.0)),
    Case("promotes", torch.where, YES_NO, tensor([1, 2]).int(), tensor([0.5, 0.25]).double()),
    Case("scalars", lambda x: (torch.where(x > 0, 1, 0.5), torch.where(x > 0, x, 0)), randn(6)),
    Case("hides_nan", lambda x: torch.where(x > 0, x.log(), x), randn(9)),
)
def test_where(case, device):
    case.check(device)


ORDINARY = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.75, 0.99, 7.0]
EDGES = tensor([*ORDINARY, -88.0, 100.0, 6e4, math.inf, -math.inf, math.nan])
KEEP_INTEGERS = ["abs", "ceil", "floor", "round", "trunc", "sign", "neg"]
ROOTS_AND_LOGS = ["exp", "expm1", "log", "log10", "log2", "log1p", "sqrt", "rsqrt", "reciprocal", "erf"]
ANGLES = [form.format(name) for name in ("sin", "cos", "tan") for form in ("{}", "{}h", "a{}", "a{}h")]
PREDICATES = ["isinf", "isnan", "logical_not"]


@pytest.mark.parametrize("name", KEEP_INTEGERS + ROOTS_AND_LOGS + ANGLES + PREDICATES)
def test_unary_in_every_type(name, device):
    # 2**24 + 1 does not survive a trip through float32.
    integers = tensor([-3, 0, 1, 9] + [2**24 + 1] * (name in KEEP_INTEGERS))
    operands = EDGES, EDGES.half(), EDGES.bfloat16(), EDGES.double(), integers.int(), integers, tensor(0.25)
    assert_matches_eager(lambda *xs: [getattr(torch, name)(x) for x in xs], *operands, device=device)


LINEAR_NEAR_ZERO = torch.expm1, torch.log1p, torch.sinh, torch.asinh, torch.atanh, torch.tanh, torch.erf


def scalar_tensors(x):
    wide = torch.scalar_tensor(2**40, dtype=torch.int64, device=x.device)
    return torch.scalar_tensor(3, device=x.device) + x, wide


@cases(
    Case("tiny_arguments", lambda x: [f(x) * 1e8 for f in LINEAR_NEAR_ZERO], tensor([1e-8, -3e-8])),
    Case("log2_of_powers_is_exact", lambda x: x.log2().long(), 2.0 ** torch.arange(60.0)),
    Case("large_angles", lambda x: (x.sin(), x.cos()), tensor([1e5, -3e7, 1e10, 1e20])),
    Case("trunc_large", torch.trunc, tensor([3e9, -1e20, 8388607.5])),
    Case(
        "bitwise_not",
        lambda *xs: [~x for x in xs],
        tensor([5, 0]).int(),
        tensor([2**40]),
        tensor([7]).byte(),
        YES_NO,
    ),
    Case("sign_of_bool", torch.sign, YES_NO),
    Case("scalar_tensor", scalar_tensors, randn(2)),
    Case(
        "sym_not",
        lambda x: x + torch.scalar_tensor(torch.sym_not(x.shape[0] > 4), device=x.device),
        randn(3),
        dynamic=({0: Dim("n", max=9)},),
        more=[(randn(7),)],
    ),
    Case("dropout", lambda x: (*torch.native_dropout(x, 0.5, False), F.dropout(x, 0.5, False)), randn(2, 3)),
    Case(
        "nonzero",
        torch.nonzero,
        tensor([[0.0, 1.0, math.nan], [-0.0, 0.0, 2.0]]),
        more=[(torch.zeros(2, 3),), (torch.ones(2, 3),)],
    ),
    Case("nonzero_large", lambda x: (x > 1).nonzero(), randn(3, 300, 301)),
)
def test_unary(case, device):
    case.check(device)


# Kernel size, stride and padding.
WINDOWS = (2, None, 0), (3, 2, 1), (2, 3, 1), (4, 3, 2)
BOTH = False, True


def pooling_cases(rank):
    x = randn(2, 3, *(7, 10, 6)[:rank])
    kinds = "avg", "max", "adaptive_avg", "adaptive_max"
    average, maximum, adaptive_average, adaptive_maximum = (getattr(F, f"{k}_pool{rank}d") for k in kinds)
    sizes = 1, 3, 4, 7, 8, 12, 15
    return [
        Case(
            f"avg_{rank}d",
            lambda x: [average(x, *w, ceil, with_pad) for w in WINDOWS for ceil in BOTH for with_pad in BOTH],
            x,
        ),
        Case(f"max_{rank}d", lambda x: [maximum(x, *w, 1, ceil) for w in WINDOWS for ceil in BOTH], x - 5),
        Case(f"max_{rank}d_dilated_indices", lambda x: maximum(x, 2, 2, 1, 2, True, True), x),
        Case(f"unbatched_{rank}d", lambda x: (average(x, 2), maximum(x, 2)), x[0]),
        Case(f"adaptive_avg_{rank}d", lambda x: [adaptive_average(x, size) for size in sizes], x),
        Case(f"adaptive_max_{rank}d", lambda x: [adaptive_maximum(x, size) for size in sizes], x),
    ]


@cases(
    *(case for rank in (1, 2, 3) for case in pooling_cases(rank)),
    Case("divisor", lambda x: F.avg_pool2d(x, (3,), 2, 1, True, divisor_override=5), randn(1, 2, 8, 9)),
    Case("max_of_nan", lambda x: F.max_pool2d(x, 2), tensor([[[1.0, math.nan, -math.inf, -math.inf]] * 2])),
    Case(
        "adaptive_every_size_pair",
        lambda x: [F.adaptive_avg_pool2d(x, (size, None)) for size in range(1, 33)],
        randn(1, 2, 5, 3),
        dynamic=({2: Dim("height", min=1, max=32)},),
        more=[(randn(1, 2, height, 3),) for height in range(1, 33)],
    ),
    Case(
        "dynamic_channels_and_size",
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (3, 7))),
        randn(2, 3, 12, 10),
        dynamic=(dict.fromkeys((1, 2, 3), Dim.DYNAMIC),),
        more=[(randn(2, 5, 22, 6),)],
    ),
)
def test_pooling(case, device):
    case.check(device)
