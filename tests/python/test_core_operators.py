"""Views, arithmetic, indexing, products and norms, where OpInfo's samples do not reach: dynamic sizes,
mixed types and extreme values."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import kilnrt
from harness import Case, assert_matches_eager, cases, copies_on

AUTO = Dim.AUTO
OPERANDS = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]


def test_promotion(device):
    def model(*vectors):
        operands = [*vectors, *(vector[0] for vector in vectors[2::2]), True, 3, 0.5]
        return [a * b for a in vectors + (vectors[2][0],) for b in operands]

    assert_matches_eager(model, *(tensor([3, 0]).to(dtype) for dtype in OPERANDS), device=device)


def divisions(a, b):
    return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, 7 // b, 7 % b


def views(x):
    return (
        x[1:-1, ::3],
        x[:, -2:].flip(0),
        x[-1].unflatten(0, (-1, 1)).expand(-1, 2).flatten(),
        x.unfold(1, 3, 2),
        x.diagonal(1),
        x.repeat(2, 1, 3),
        x.narrow(1, -3, 2).reshape(-1),
        x.split([1, x.shape[1] - 1], 1),
        x.tensor_split(2, 1),
        x.slice_scatter(x[:, 1:] * 2, 1, 0, -1),
    )


def indexing(x, i, j):
    return x[i], x[:, i, j], x[i, :, j], x[None, :, i[:, None], ..., j], x[..., j, :], x[:, i, :, j]


def attention(q, k, v, bias):
    sdpa = F.scaled_dot_product_attention
    return (
        sdpa(q, k, v, is_causal=True, enable_gqa=True),
        sdpa(q, k[:, :1], v, bias, scale=0.3, enable_gqa=True),
        sdpa(q[0, 0], k[0, 0], v[0, 0], bias > 0),
        sdpa(q.unflatten(1, (2, 2)), k[:, :, None], v[:1, :, None], bias),
    )


def attention_inputs(batch, queries, keys):
    return (
        randn(batch, 4, queries, 8),
        randn(batch, 2, keys, 8),
        randn(batch, 2, keys, 5),
        randn(queries, keys),
    )


def products(x, w):
    return x @ w, x @ w[:, 0], w[:, 0] @ x.mT, F.linear(x, w.T, w[0]), torch.addmm(w[0], x[0], w, beta=2)


def convolutions(x, w):
    return (
        F.conv2d(x, w, padding="same", dilation=(1, 2), groups=2),
        F.conv2d(x[0], w, w[:, 0, 0, 0], stride=2, padding=(2, 0), groups=2),
        F.conv_transpose2d(x, w, stride=(2, 3), padding=1, output_padding=1),
        F.conv1d(x[..., 0], w[..., 0], stride=3, groups=2),
    )


def norms(x, w):
    return (
        F.layer_norm(x, [5], w, -w),
        F.rms_norm(x * 1e-3, [5]),
        F.batch_norm(x, w, w.abs()),
        x.log_softmax(0),
    )


EDGES = tensor([0.0, -0.0, 1.0, -7.5, 0.1, 6.0, 1e30, math.inf, -math.inf, math.nan])


@cases(
    Case("float_division", divisions, EDGES[:6, None], EDGES),
    Case("integer_division", divisions, tensor([[-7], [7], [0], [2**62 + 1]]), tensor([-2, 3, 7])),
    Case("powers", lambda x: [x**p for p in (0, 2, 3, 0.5, -0.5, -1, -2, 1.5)] + [2**x], EDGES),
    Case("half_with_large_scalars", lambda x: (x * 1e6, x / 1e-9 * 1e-9), tensor([1e-5, 0.0]).half()),
    Case(
        "clamp",
        lambda x, i: (x.clamp(-1, 1), x.clamp(x.flip(0)), i.clamp(0.5), i.clamp(3, 1)),
        EDGES,
        tensor([0, 5]),
    ),
    Case("views", views, randn(4, 7), dynamic=({0: AUTO, 1: AUTO},), more=[(randn(6, 13),), (randn(3, 5),)]),
    Case(
        "indexing",
        indexing,
        randn(3, 4, 5, 6),
        tensor([2, -1]),
        tensor([-5, 1]),
        dynamic=({0: AUTO, 3: AUTO}, {0: AUTO}, {0: AUTO}),
        more=[(randn(4, 4, 5, 7), tensor([3, 0, -4]), tensor([4, 4, -1]))],
    ),
    Case(
        "arange",
        lambda x: [
            torch.arange(*a, device=x.device) for a in [(len(x),), (x.shape[0], -2, -3), (0.1, 1, 0.3)]
        ],
        randn(4),
    ),
    Case(
        "dynamic_arange",
        lambda x: [torch.arange(a, x.shape[0], b, device=x.device) for a, b in [(1, 2), (0.0, 1.0)]],
        randn(6),
        dynamic=({0: AUTO},),
        more=[(randn(9),)],
    ),
    Case(
        "attention",
        attention,
        *attention_inputs(2, 3, 6),
        dynamic=({0: AUTO, 2: AUTO},) * 3 + ({0: AUTO, 1: AUTO},),
        more=[attention_inputs(3, 7, 4)],
    ),
    Case(
        "products",
        products,
        randn(2, 3, 4),
        randn(4, 5),
        dynamic=({0: AUTO, 1: AUTO}, None),
        more=[(randn(1, 9, 4), randn(4, 5))],
    ),
    Case(
        "convolutions",
        convolutions,
        randn(2, 4, 8, 9),
        randn(4, 2, 2, 3),
        dynamic=({0: AUTO, 2: AUTO, 3: AUTO}, None),
        more=[(randn(1, 4, 13, 6), randn(4, 2, 2, 3))],
    ),
    Case("norms", norms, randn(3, 5), randn(5)),
    Case("half_norms", norms, randn(3, 5).half(), randn(5).half()),
)
def test_matches_eager(case, device):
    case.check(device)


def test_dropout_in_training_mode(device):
    x = copies_on(device, torch.ones(50, 40, 3))
    programs = (torch.export.export(m, (x,)) for m in (nn.Dropout(0.75), nn.Dropout1d(0.75)))
    plain, planes = (kilnrt.compile(program, device=device) for program in programs)
    for result in plain(x), planes(x):
        assert result.unique().tolist() == [0, 4]
        assert result.mean().item() == pytest.approx(1, abs=0.25)
    assert not torch.equal(plain(x), plain(x))
    assert planes(x).std(2).max() == 0
