"""The network's own Dequantize layer, as an operator that a graph can call."""

import torch


def _spread(parameter: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    for axis, (blocks, size) in enumerate(zip(parameter.shape, shape, strict=True)):
        if blocks not in (1, size):
            parameter = parameter.repeat_interleave(size // blocks, axis)
    return parameter.float()


@torch.library.custom_op("kilnrt::dequantize", mutates_args=())
def dequantize(
    q: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, dtype: torch.dtype, packed: bool
) -> torch.Tensor:
    """(q - zero) * scale, or q * scale + zero if that is floating. An element of either serves a block of q.

    If `packed`, a uint8 holds two neighbours of a row, the first in its low bits. Each is 8 more than its q.
    """
    x = torch.stack([q & 15, q >> 4], -1).flatten(-2).float() - 8 if packed else q.float()
    if zero is not None and not zero.is_floating_point():
        x, zero = x - _spread(zero, x.shape), None
    x = x * _spread(scale, x.shape)
    return (x if zero is None else x + _spread(zero, x.shape)).to(dtype).contiguous()


@dequantize.register_fake
def _(
    q: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor | None, dtype: torch.dtype, packed: bool
) -> torch.Tensor:
    return q.new_empty(*q.shape[:-1], q.shape[-1] * (2 if packed else 1), dtype=dtype)
