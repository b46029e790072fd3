"""Methods that choose a token for each row of logits, or -1 if they are not numbers.

They give the tokens twice: for the host, and for the next step.
A draw is the greatest of the logits plus Gumbel noise. The noise is a hash of the row's key and the token,
and truncation is a threshold, so a row draws the same token from every method that can serve it.
"""

import functools
import math
from typing import Any

import torch

from ..tracing import export
from .rows import RANK_OF_INFINITY, in_blocks, rank_of
from .truncation import TRUNCATIONS


def _with_tokens(logits: Any) -> tuple[Any, Any]:
    blocks = in_blocks(logits.float(), 512)
    return blocks, torch.arange(math.prod(blocks.shape[1:]), device=logits.device).view(blocks.shape[1:])


def _greatest(scores: Any, tokens: Any) -> Any:
    """With a score and its token in one integer, the scores are used once and need not be stored."""
    best = (rank_of(scores) * 2**32 - tokens).amax(2).amax(1)
    token = -best % 2**32
    token = torch.where((best + token).abs() < RANK_OF_INFINITY[scores.dtype] * 2**32, token, -1)
    return token, token.clone()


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
