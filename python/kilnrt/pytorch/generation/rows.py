"""Rows of logits in forms that a GPU searches quickly."""

import math
from typing import Any

import torch
from torch.nn import functional

RANK_OF_INFINITY = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00}
_BITS = {2: torch.int16, 4: torch.int32}


def in_blocks(x: Any, width: int, fill: float = -math.inf) -> Any:
    """One long row would keep little of a GPU busy."""
    return functional.pad(x, (0, -x.shape[1] % width), value=fill).unflatten(1, (-1, width))


def rank_of(x: Any) -> Any:
    """Numbers are in the order of their bits, if those are read as a sign and a size. NaN is last."""
    bits = _BITS[x.dtype.itemsize]
    size = x.view(bits) & torch.iinfo(bits).max
    return torch.where(x < 0, -size, size).long()


def number_of(rank: Any, dtype: Any) -> Any:
    """The number that has this rank in `dtype`, as a float32."""
    size = rank.abs().clamp(max=RANK_OF_INFINITY[dtype]).to(_BITS[dtype.itemsize]).view(dtype).float()
    return torch.where(rank < 0, -size, size)
