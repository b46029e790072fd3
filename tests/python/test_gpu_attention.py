"""The attention kernels for long sequences and for few queries, chosen by name."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import kilnrt
from harness import Call
from test_gpu_kernels import BF16, F16, attention_with, check

pytestmark = pytest.mark.gpu
FEW = "for few queries"


def attend(*operands):
    return F.scaled_dot_product_attention(*operands, enable_gqa=True)


@pytest.mark.parametrize(
    ("tile", "mask", "queries", "keys", "head_dim", "dtype"),
    [
        ("128x176", "none", 1700, 530, 128, F16),
        ("192x128", "none", 4500, 77, 40, BF16),
        ("256x64", "causal", 3100, 3100, 24, F16),
        ("128x96", "causal", 1500, 333, 160, BF16),
        ("128x80", "none", 3000, 200, 256, F16),
        ("128x112", "bool", 300, 301, 72, F16),
        ("192x64", "bool", 700, 1111, 80, BF16),
        ("128x128", "added", 1500, 391, 64, F16),
        ("128x64", "none", 1, 1, 8, F16),
    ],
    ids=str,
)
def test_pipeline(prefer, tile, mask, queries, keys, head_dim, dtype):
    prefer(f"pipeline {tile}")
    function, operands = attention_with(mask, queries, keys, head_dim)
    check(function, dtype, *operands)


@pytest.mark.parametrize(("dtype", "growth"), [(F16, 12), (BF16, 12), (BF16, 1e12)], ids=str)
def test_scores_that_keep_growing(prefer, dtype, growth):
    prefer("pipeline")
    q, k, v = torch.randn(3, 1, 2, 900, 64)
    check(Call(attend), dtype, q, k * torch.linspace(0, growth, 900)[:, None], v)


def mask_of(form, queries, keys):
    row, column = torch.arange(queries)[:, None], torch.arange(keys)
    lengths = torch.tensor([keys // 3, keys])[:, None, None, None]
    squares = torch.rand(2, 4, queries // 50 + 1, keys // 90 + 1) < 0.2
    return {
        "causal": column <= row + keys - queries,
        "window": (row - column).abs() <= 64,
        "padding": column < lengths,
        "left padding": column >= lengths - 7,
        "sparse": squares[:, :, row // 50, column // 90],
        "blind": (row < queries // 2) & (column < lengths - keys // 3),
    }[form].expand(2, 4, queries, keys)


FORMS = ["causal", "window", "padding", "left padding", "sparse", "blind"]


def masked_calls(sizes):
    for queries, keys in sizes:
        for form in FORMS:
            k, v = torch.randn(2, 2, 2, keys, 64)
            yield torch.randn(2, 4, queries, 64), k, v, mask_of(form, queries, keys).contiguous()


@pytest.mark.parametrize("tile", ["128x128", "192x64"])
def test_hidden_blocks_are_skipped_at_any_length(prefer, tile):
    prefer(f"pipeline {tile}")
    first, *more = masked_calls([(640, 1000), (2300, 2300), (70, 4500), (900, 513), (130, 90)])
    rows = {2: Dim.DYNAMIC}
    check(Call(attend), F16, *first, dynamic=((rows, rows, rows, rows | {3: Dim.DYNAMIC}),), more=more)


def test_a_hidden_nan_or_infinity_spoils_attention_as_in_eager(prefer):
    prefer("pipeline")
    operands = torch.randn(3, 2, 4, 1100, 64, device="cuda", dtype=F16)
    fast = kilnrt.compile(Call(attend), [*operands, mask_of("window", 1100, 1100).cuda().contiguous()])
    for form in ("window", "padding"):
        mask = mask_of(form, 1100, 1100).cuda().contiguous()
        for which, number in [
            (0, math.nan),
            (1, math.nan),
            (1, math.inf),
            (2, math.nan),
            (2, -math.inf),
            (2, 0),
        ]:
            spoilt = operands.clone()
            spoilt[which, 0, 1, 800, 5] = number
            want = attend(*spoilt.double(), mask).half()
            torch.testing.assert_close(fast(*spoilt, mask), want, rtol=2e-3, atol=2e-3, equal_nan=True)


def decomposed(q, k, down, across):
    return attend(q, k, k, (down[..., :, None] + across[..., None, :]).flatten(-2))


def by_distance(q, k, down, across):
    rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
    return attend(q, k, k, -(down[..., :1] * (rows[:, None] - columns)).abs())


def joined(q, k, down, across):
    return attend(q, k, k, torch.cat([down.repeat(1, 1, 1, across.shape[3] - 1), -down], -1))


@pytest.mark.parametrize(
    ("kind", "function", "queries", "height", "width", "dtype"),
    [
        ("pipeline 128x128", decomposed, 2500, 16, 64, F16),
        ("pipeline 128x112", decomposed, 196, 14, 14, BF16),
        ("1 warpgroups of 48", decomposed, 63, 9, 7, F16),
        ("2x2 warps of 64", decomposed, 40, 4, 16, F16),
        ("pipeline 192x64", joined, 300, 11, 30, F16),
        ("pipeline 128x96", by_distance, 333, 9, 37, F16),
        (FEW, decomposed, 1, 40, 32, F16),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_a_bias_is_computed_in_the_kernel(prefer, kind, function, queries, height, width, dtype):
    prefer(kind)
    q, k = torch.randn(2, 4, queries, 64), torch.randn(2, 2, height * width, 64)
    parts = [torch.randn(2, 4, queries, size) for size in (height, width)]
    check(Call(function), dtype, q, k, *parts)
    fast = kilnrt.compile(Call(function), [x.to("cuda", dtype) for x in (q, k, *parts)])
    assert [step[0] for step in fast.steps] == ["attention"]


@pytest.mark.parametrize("queries", [1, 5])
def test_few_queries_at_any_length(prefer, queries):
    prefer(FEW)
    first, *more = masked_calls([(queries, keys) for keys in (1000, 30, 512, 40001)])
    rows = {2: Dim.DYNAMIC}
    check(Call(attend), F16, *first, dynamic=((None, rows, rows, {3: Dim.DYNAMIC}),), more=more)


@pytest.mark.parametrize(
    "problem",
    [("none", 1, 3000, 128), ("added", 1, 2001, 40), ("bool", 16, 700, 256), ("causal", 3, 900, 8)],
    ids=str,
)
def test_few_queries(prefer, problem):
    prefer(FEW)
    function, operands = attention_with(*problem)
    check(function, BF16, *operands)


def test_few_queries_read_nothing_beyond_the_last_key_that_is_shown():
    q, (k, v) = torch.randn(2, 4, 1, 64).cuda().half(), torch.randn(2, 2, 2, 4096, 64).cuda().half()
    mask = torch.arange(4096, device="cuda")[None] < 777
    want = attend(q.double(), k.double(), v.double(), mask).half()
    k[:, :, 777:] = v[:, :, 777:] = math.nan
    got = kilnrt.compile(Call(attend), [q, k, v, mask])(q, k, v, mask)
    torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)


def test_a_paged_cache_is_read_in_place(prefer):
    def paged(q, keys, values, slots):
        return attend(q, keys[slots].transpose(1, 2), values[slots].transpose(1, 2))

    prefer(FEW)
    operands = torch.randn(3, 8, 1, 64), *torch.randn(2, 5000, 2, 64), torch.randint(5000, (3, 1500))
    check(Call(paged), F16, *operands)
    *floats, slots = [x.cuda().half() if x.is_floating_point() else x.cuda() for x in operands]
    fast = kilnrt.compile(Call(paged), [*floats, slots])
    assert [step[0] for step in fast.steps] == ["kernel", "attention"]
    assert "1500, 64] by [0, 64, 128, 1]" in fast.describe("plan")


@pytest.mark.parametrize(("key_dim", "value_dim"), [(64, 64), (40, 24), (128, 256)])
def test_a_paged_cache_with_hidden_keys_at_both_ends(prefer, key_dim, value_dim):
    def paged(q, keys, values, slots, mask):
        return attend(q, keys[slots].transpose(1, 2), values[slots].transpose(1, 2), mask)

    prefer(FEW)
    pages = torch.randn(5000, 2, key_dim), torch.randn(5000, 2, value_dim)
    first, end = torch.tensor([[0, 15001, 20010], [9, 19999, 20011]])[:, :, None, None, None]
    mask = (torch.arange(20011) >= first) & (torch.arange(20011) < end)
    check(Call(paged), F16, torch.randn(3, 8, 1, key_dim), *pages, torch.randint(5000, (3, 20011)), mask)


def test_heads_too_deep_for_one_kernel():
    check(Call(attend), F16, *torch.randn(3, 1, 2, 300, 512))
