"""Methods that choose a token for each row of logits, or -1 if they are not numbers.

A draw is the greatest of the logits plus Gumbel noise. The noise is a hash of the row's key and the token,
and truncation is a threshold, so a row draws the same token from every method that can serve it.
As in transformers, top_p is a share of what top_k leaves, and logits that tie with the last one kept stay.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ..tracing import export

SMALL_TOP_K = 64
_BITS_A_PASS = 4
_RANK_OF_INFINITY = 0x7F800000


def _in_blocks(x: Any, width: int, fill: float = -math.inf) -> Any:
    """One long row would keep little of a GPU busy."""
    return functional.pad(x, (0, -x.shape[1] % width), value=fill).unflatten(1, (-1, width))


def _rank_of(x: Any) -> Any:
    """Float32 numbers are in the order of their bits, if those are read as a sign and a size. NaN is last."""
    size = x.view(torch.int32) & 0x7FFFFFFF
    return torch.where(x < 0, -size, size).long()


def _float_of(rank: Any) -> Any:
    size = rank.abs().clamp(max=_RANK_OF_INFINITY).int().view(torch.float32)
    return torch.where(rank < 0, -size, size)


def _with_tokens(logits: Any) -> tuple[Any, Any]:
    blocks = _in_blocks(logits.float(), 512)
    return blocks, torch.arange(math.prod(blocks.shape[1:]), device=logits.device).view(blocks.shape[1:])


def _greatest(scores: Any, tokens: Any) -> Any:
    """With a score and its token in one integer, the scores are used once and need not be stored."""
    best = (_rank_of(scores) * 2**32 - tokens).amax(2).amax(1)
    token = -best % 2**32
    return torch.where((best + token).abs() < _RANK_OF_INFINITY * 2**32, token, -1)


def _gumbel(keys: Any, tokens: Any) -> Any:
    """By SplitMix64."""

    def high(bits: Any, shift: int) -> Any:
        return (bits >> shift) & (2 ** (64 - shift) - 1)

    bits = keys[:, None, None] + tokens * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ high(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ high(bits, 27)) * (0x94D049BB133111EB - 2**64)
    # Small numbers, of which float32 has many, give the upper tail.
    uniform = (high(bits, 2).float() * 2**-62).clamp(2**-62, 1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _least_of_few(logits: Any, temperature: Any, top_k: Any, top_p: Any) -> Any:
    """For rows that keep at most SMALL_TOP_K tokens, or all."""
    logits, count = logits.float(), min(SMALL_TOP_K, logits.shape[1])
    leading = logits.topk(count).values
    kth = torch.where(top_k <= count, leading.gather(1, top_k.clamp(max=count) - 1), -math.inf)

    def weights(x: Any) -> Any:
        return torch.where(x >= kth, ((x - leading[:, :1]) / temperature).exp(), 0)

    whole = _in_blocks(weights(logits), 256, 0).sum(2).sum(1, keepdim=True)
    last = (weights(leading).cumsum(1) < top_p * whole).sum(1, keepdim=True).clamp(max=count - 1)
    return torch.where(top_p < 1, torch.maximum(kth, leading.gather(1, last)), kth)


def _threshold(blocks: Any, weights: Any, wanted: Callable[[Any], Any], bits: int) -> Any:
    """The greatest number such that the logits that reach it weigh as much as is `wanted` of the whole.

    Each pass over the logits finds some more of its first `bits` bits, which is much quicker than a sort.
    """
    rank = blocks.new_full((blocks.shape[0], 1), -(2**31), dtype=torch.int64)
    places = torch.arange(2**_BITS_A_PASS, device=blocks.device)
    blocks, weights = blocks[:, :, None], weights[:, :, None]
    for known in range(0, bits, _BITS_A_PASS):
        step = 2 ** (32 - known - _BITS_A_PASS)
        pivots = _float_of(rank + places * step)[:, None, :, None]
        reaching = torch.where(blocks >= pivots, weights, 0).sum(3).sum(1)
        if known == 0:
            least = wanted(reaching[:, :1])  # every logit reaches the first pivot
        rank = rank + ((reaching >= least) & (places > 0)).sum(1, keepdim=True) * step
    return _float_of(rank)


def _least_of_any(logits: Any, temperature: Any, top_k: Any, top_p: Any) -> Any:
    bits = 9 - round(math.log2(torch.finfo(logits.dtype).eps))  # with the sign and float32's exponent
    blocks = _in_blocks(logits, 1024).float()
    kth = torch.full_like(top_p, -math.inf)
    if top_k is not None:
        kth = _threshold(blocks, torch.ones_like(blocks), lambda _: top_k, bits)
    # Taking the greatest of what is kept leaves one line of kernels, which a GPU starts sooner than a fork.
    kept = blocks.masked_fill(blocks < kth[:, None], -math.inf)
    top = kept.amax(2).amax(1, keepdim=True)
    weights = ((kept - top[:, None]) / temperature[:, None]).exp()
    last = _threshold(blocks, weights, lambda whole: top_p * whole, bits)
    return torch.where(top_p < 1, last.clamp(kth, top), kth)


# How each method finds the least logit that a row keeps.
TRUNCATIONS: dict[str, Any] = {
    "sample": None,
    "sample_top_k": _least_of_few,
    "sample_top_p": lambda logits, temperature, _, top_p: _least_of_any(logits, temperature, None, top_p),
    "sample_any": _least_of_any,
}


class Greedy(torch.nn.Module):
    def forward(self, logits: Any) -> Any:
        return _greatest(*_with_tokens(logits))


class Sample(torch.nn.Module):
    def __init__(self, least_kept: Any) -> None:
        super().__init__()
        self.least_kept = least_kept

    def forward(self, logits: Any, temperature: Any, top_k: Any, top_p: Any, keys: Any) -> Any:
        blocks, tokens = _with_tokens(logits)
        scores = blocks + temperature[:, None, None] * _gumbel(keys, tokens)
        if self.least_kept:
            least = self.least_kept(logits, temperature[:, None], top_k[:, None], top_p[:, None])
            scores = torch.where(blocks < least[:, None], -math.inf, scores)
        return _greatest(scores, tokens)


def dimension(name: str, most: int) -> Any:
    """Tracing needs a maximum of 3 to see that a size varies. Its example is 2."""
    return torch.export.Dim(name, min=1, max=max(most, 3))


@functools.lru_cache(maxsize=4)
def export_samplers(vocabulary: int, max_batch: int, dtype: Any) -> dict[str, Any]:
    rows = min(max_batch, 2)
    shape = {0: dimension("rows", max_batch)} if max_batch > 1 else {}
    types = torch.float32, torch.int64, torch.float32, torch.int64
    inputs = [torch.zeros(rows, vocabulary, dtype=dtype), *(torch.ones(rows, dtype=each) for each in types)]
    programs = {name: export(Sample(rule), inputs, None, [shape] * 5) for name, rule in TRUNCATIONS.items()}
    return {"greedy": export(Greedy(), inputs[:1], None, [shape]), **programs}
