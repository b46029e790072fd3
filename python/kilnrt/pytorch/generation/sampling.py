"""Methods that choose a token for each row of logits, or -1 if they are not numbers.

A draw is the greatest of the logits plus Gumbel noise. The noise is a hash of the row's key and the token,
and truncation is a threshold, so a row draws the same token from every method that can serve it.
"""

import functools
import math
from typing import Any

import torch
from torch.nn import functional

from ..tracing import export

SMALL_TOP_K = 64
_GROUP = 32


def _in_blocks(x: Any, width: int, fill: float = -math.inf) -> Any:
    """One long row would keep little of a GPU busy."""
    return functional.pad(x, (0, -x.shape[1] % width), value=fill).unflatten(1, (-1, width))


def _blocks_at(blocks: Any, chosen: Any) -> Any:
    return blocks.gather(1, chosen[:, :, None].expand(-1, -1, blocks.shape[2])).flatten(1)


def _greatest(scores: Any, width: int = 256) -> Any:
    blocks = _in_blocks(scores, width)
    top, block = blocks.amax(2).max(1, keepdim=True)
    tokens = block * width + _blocks_at(blocks, block).argmax(1, keepdim=True)
    return torch.where(top.isfinite(), tokens, -1)[:, 0]


def _gumbel(keys: Any, count: int) -> Any:
    """By SplitMix64."""

    def high(bits: Any, shift: int) -> Any:
        return (bits >> shift) & (2 ** (64 - shift) - 1)

    bits = keys[:, None] + torch.arange(count, device=keys.device) * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ high(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ high(bits, 27)) * (0x94D049BB133111EB - 2**64)
    # Small numbers, of which float32 has many, give the upper tail.
    uniform = (high(bits, 2).float() * 2**-62).clamp(2**-62, 1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _leading(logits: Any, count: int) -> Any:
    """The greatest, in order. They lie in the `count` groups whose greatest are greatest."""
    if count * _GROUP < logits.shape[1]:
        groups = _in_blocks(logits, _GROUP)
        logits = _blocks_at(groups, groups.amax(2).topk(count).indices)
    return logits.topk(count).values


def _threshold(logits: Any, leading: Any, temperature: Any, top_k: Any, top_p: Any) -> Any:
    """As in transformers, top_p is a share of what top_k leaves, and logits that tie with the last stay."""
    count = leading.shape[1]
    kth = torch.where(top_k <= count, leading.gather(1, top_k.clamp(max=count) - 1), -math.inf)

    def weights(x: Any) -> Any:
        return torch.where(x >= kth, ((x - leading[:, :1]) / temperature).exp(), 0)

    whole = _in_blocks(weights(logits), 256, 0).sum(2).sum(1, keepdim=True)
    last = (weights(leading).cumsum(1) < top_p * whole).sum(1, keepdim=True).clamp(max=count - 1)
    return torch.where(top_p < 1, torch.maximum(kth, leading.gather(1, last)), kth)


class Greedy(torch.nn.Module):
    def forward(self, logits: Any) -> Any:
        return _greatest(logits.float())


class Sample(torch.nn.Module):
    """A row that is truncated must keep no more than `sorted_count` tokens."""

    def __init__(self, sorted_count: int) -> None:
        super().__init__()
        self.sorted_count = sorted_count

    def forward(self, logits: Any, temperature: Any, top_k: Any, top_p: Any, keys: Any) -> Any:
        logits, temperature = logits.float(), temperature[:, None].clamp(max=1e30)
        scores = logits + temperature * _gumbel(keys, logits.shape[1])
        if self.sorted_count:
            leading = _leading(logits, self.sorted_count)
            threshold = _threshold(logits, leading, temperature, top_k[:, None], top_p[:, None])
            scores = torch.where(logits < threshold, -math.inf, scores)
        return _greatest(scores)


def dimension(name: str, most: int) -> Any:
    """Tracing needs a maximum of 3 to see that a size varies. Its example is 2."""
    return torch.export.Dim(name, min=1, max=max(most, 3))


@functools.lru_cache(maxsize=4)
def export_samplers(vocabulary: int, max_batch: int, dtype: Any) -> dict[str, Any]:
    rows = min(max_batch, 2)
    shape = {0: dimension("rows", max_batch)} if max_batch > 1 else {}
    types = torch.float32, torch.int64, torch.float32, torch.int64
    inputs = [torch.zeros(rows, vocabulary, dtype=dtype), *(torch.ones(rows, dtype=each) for each in types)]
    counts = {"sample": 0, "sample_sorted": vocabulary}
    if vocabulary > SMALL_TOP_K * _GROUP:
        counts["sample_top_k"] = SMALL_TOP_K
    programs = {name: export(Sample(count), inputs, None, [shape] * 5) for name, count in counts.items()}
    return {"greedy": export(Greedy(), inputs[:1], None, [shape]), **programs}
