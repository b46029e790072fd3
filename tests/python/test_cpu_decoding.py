"""Attention with one query on the CPU, which reads its keys in place and in runs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

import kilnrt
from harness import Call, assert_close

DTYPES = torch.float32, torch.bfloat16, torch.float16


def attend(q, k, v, mask=None):
    """In float32, as an engine does, and with the NaN that the formula gives."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def paged(q, keys, values, slots, mask):
    return attend(q, keys[slots].transpose(1, 2), values[slots].transpose(1, 2), mask)


def compiled(function, example, axes):
    shapes = tuple(None if axis is None else {axis: Dim.DYNAMIC} for axis in axes)
    fast = kilnrt.compile(Call(function), example, dynamic_shapes=(shapes,), require_full_compilation=True)
    assert [step.kind for step in fast.steps].count("attention") == 1
    return fast


@pytest.mark.parametrize("seed", range(12))
def test_any_heads_and_lengths(seed):
    draw, dtype = random.Random(seed), DTYPES[seed % 3]
    key_heads, group = draw.choice([1, 2]), draw.choice([1, 3, 4, 7])
    depth, width = draw.choice([5, 64, 80]), draw.choice([3, 64, 100])

    def arguments(length):
        heads = key_heads * group
        sizes = (heads, 1, depth), (key_heads, length, depth), (key_heads, length, width)
        mask = randn(3, heads if seed % 2 else 1, 1, length)
        mask[0, ..., : length // 2 + 1] = mask[1] = -torch.inf
        return [*(randn(3, *each).to(dtype) for each in sizes), mask > -1 if seed < 6 else mask.to(dtype)]

    fast = compiled(attend, arguments(9), (None, 2, 2, 3))
    for length in (2, 127, 128, 129, 700):
        given = arguments(length)
        assert_close(fast(*given), attend(*given))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_paged_cache_is_read_in_place(dtype):
    def arguments(width, spoil=None):
        keys, values, lengths = (
            *randn(2, 900, 2, 24).to(dtype),
            torch.tensor([[width], [1], [width // 3 + 1]]),
        )
        # As a generator pads them.
        slots = torch.randperm(900).view(3, 300).gather(1, torch.arange(width).minimum(lengths - 1))
        if spoil is not None:
            keys[slots[1, 0], 0, 0] = values[slots[2, -1], 1, 5] = spoil
        mask = (torch.arange(width) < lengths)[:, None, None]
        return [randn(3, 6, 1, 24).to(dtype), keys, values, slots, mask]

    fast = compiled(paged, arguments(5), (None, None, None, 1, 3))
    assert [step.kind for step in fast.steps] == ["kernel", "attention"]  # the first checks the slots
    for given in (arguments(2), arguments(300), arguments(300, torch.nan), arguments(300, torch.inf)):
        assert_close(fast(*given), paged(*given))
    given[3][2, 7] = 900
    with pytest.raises(kilnrt.InputError, match="out of range"):
        fast(*given)


@pytest.mark.parametrize("fill", [-torch.inf, -1e4])
def test_spelled_out_with_a_row_that_is_hidden(fill):
    def spelled_out(q, k, v, mask):
        return (q @ k.mT / 4).masked_fill(~mask, fill).softmax(-1) @ v

    given = [randn(2, 2, 1, 16), *randn(2, 2, 2, 300, 16), randn(2, 1, 1, 300) > 0]
    given[3][0] = False
    assert_close(compiled(spelled_out, given, [None] * 4)(*given), spelled_out(*given))


def test_a_causal_query_sees_the_first_key():
    q, (k, v) = randn(1, 2, 1, 8), randn(2, 1, 2, 200, 8)
    fast = compiled(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [q, k, v], [None] * 3)
    assert_close(fast(q, k, v), v[:, :, :1])
