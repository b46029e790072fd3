"""Finds the least logit that top_k and top_p keep in each row, without sorting it.

As in transformers, top_p is a share of what top_k leaves, and logits that tie with the last one kept stay.
Settings and results are columns. Histograms hold integers, so the order of a GPU's atomics changes nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from .rows import in_blocks, number_of, rank_of

SMALL_TOP_K = 64
_SIDE = 256  # a histogram of 16-bit digits has this many groups of this many bins
_BINS = _SIDE**2
_WEIGHT_OF_TOP = 2.0**40  # in fixed point


def _least_of_few(logits: Any, temperature: Any, top_k: Any, top_p: Any) -> Any:
    """For rows that keep at most SMALL_TOP_K tokens, or all."""
    logits, count = logits.float(), min(SMALL_TOP_K, logits.shape[1])
    leading = logits.topk(count).values
    kth = torch.where(top_k <= count, leading.gather(1, top_k.clamp(max=count) - 1), -math.inf)

    def weights(x: Any) -> Any:
        return torch.where(x >= kth, ((x - leading[:, :1]) / temperature).exp(), 0)

    whole = in_blocks(weights(logits), 256, 0).sum(2).sum(1, keepdim=True)
    last = (weights(leading).cumsum(1) < top_p * whole).sum(1, keepdim=True).clamp(max=count - 1)
    return torch.where(top_p < 1, torch.maximum(kth, leading.gather(1, last)), kth)


def _histogram(digits: Any, amounts: Any) -> Any:
    """Neighbouring bins lie apart, or the atomics would all queue at a few cache lines."""
    places = (digits & 0xFF) << 8 | digits >> 8
    totals = amounts.new_zeros(digits.shape[0], _BINS).scatter_add(1, places, amounts)
    return totals.unflatten(1, (_SIDE, _SIDE)).transpose(1, 2)


def _pick(histogram: Any, group: Any) -> Any:
    return histogram.gather(1, group[:, :, None].expand(-1, 1, _SIDE))[:, 0]


def _reach(amounts: Any, wanted: Any) -> tuple[Any, Any]:
    """Where the running sum reaches what is wanted, and how much of that is still missing just before."""
    sums = amounts.cumsum(1, dtype=amounts.dtype)
    is_short = sums < wanted
    place = is_short.sum(1, keepdim=True).clamp(max=_SIDE - 1)
    return place, wanted - torch.where(is_short, sums, 0).amax(1, keepdim=True)


def _search(totals: Any, bins_of: Callable[[Any], Any], wanted: Any) -> tuple[Any, Any]:
    """The same through a histogram, first by the totals of its groups."""
    group, wanted = _reach(totals, wanted)
    place, wanted = _reach(bins_of(group), wanted)
    return group * _SIDE + place, wanted


def _search_histogram(histogram: Any, wanted: Any) -> tuple[Any, Any]:
    return _search(histogram.sum(2, dtype=histogram.dtype), lambda group: _pick(histogram, group), wanted)


def _least_of_halves(logits: Any, temperature: Any, top_k: Any, top_p: Any) -> Any:
    """Each number has a bin, from the greatest down, so weights follow from counts."""

    def number(digits: Any) -> Any:
        return number_of(_BINS // 2 - digits, logits.dtype)

    def weigh(counts: Any, numbers: Any, top: Any, temperature: Any) -> Any:
        return torch.where(counts > 0, counts * ((numbers - top) / temperature).exp(), 0)

    counts = _histogram(_BINS // 2 - rank_of(logits), torch.ones_like(logits, dtype=torch.int32))
    places = torch.arange(_SIDE, device=logits.device)
    numbers = number(places[:, None] * _SIDE + places)
    # A group is weighed against its own greatest logit first, so that one pass does that and counts it.
    tops = torch.where(counts > 0, numbers, -math.inf).amax(2).clamp(min=torch.finfo(torch.float32).min)
    top = tops.amax(1, keepdim=True)
    totals = weigh(counts, numbers, tops[:, :, None], temperature[:, None]).sum(2)
    totals = totals * ((tops - top) / temperature).exp()

    def weights_of(group: Any) -> Any:
        return weigh(_pick(counts, group), number(group * _SIDE + places), top, temperature)

    kth, kept = torch.full_like(top, _BINS - 1, dtype=torch.int64), totals
    if top_k is not None:
        kth, _ = _search_histogram(counts, top_k)
        group, place = kth >> 8, kth & 0xFF
        kept = torch.where(places < group, totals, 0) + torch.where(places <= place, weights_of(group), 0)
    last, _ = _search(totals, weights_of, top_p * kept.sum(1, keepdim=True))
    return number(torch.where(top_p < 1, torch.minimum(kth, last), kth)).clamp(max=top)


def _least_of_floats(logits: Any, temperature: Any, top_k: Any, top_p: Any) -> Any:
    """Float32 has two digits. The second is counted among the logits that have the right first."""
    keys = 2**31 - rank_of(logits)
    high, low = keys >> 16, keys & 0xFFFF

    def threshold(amounts: Any, wanted: Any) -> Any:
        first, wanted = _search_histogram(_histogram(high, amounts), wanted)
        # The others add nothing, in bins that differ even if all logits end in zeros.
        digits, amounts = torch.where(high == first, low, high), amounts * (high == first)
        second, _ = _search_histogram(_histogram(digits, amounts), wanted)
        return number_of(2**31 - first * _BINS - second, logits.dtype)

    kth = torch.full_like(top_p, -math.inf)
    if top_k is not None:
        kth = threshold(torch.ones_like(logits, dtype=torch.int32), top_k)
    top = in_blocks(logits, 512).amax(2).amax(1, keepdim=True)
    weights = torch.where(logits >= kth, ((logits - top) / temperature).exp() * _WEIGHT_OF_TOP, 0).long()
    last = threshold(weights, (top_p * in_blocks(weights, 512, 0).sum(2).sum(1, keepdim=True)).long())
    return torch.where(top_p < 1, last.clamp(kth, top), kth)


def _least_of_any(logits: Any, *settings: Any) -> Any:
    if logits.dtype.itemsize == 2:
        return _least_of_halves(logits, *settings)
    return _least_of_floats(logits.float(), *settings)


# By the name of the method that uses each.
TRUNCATIONS: dict[str, Any] = {
    "sample": None,
    "sample_top_k": _least_of_few,
    "sample_top_p": lambda logits, temperature, _, top_p: _least_of_any(logits, temperature, None, top_p),
    "sample_any": _least_of_any,
}
