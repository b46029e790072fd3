"""Operators that have no built-in converter."""

import itertools

import torch

import kilnrt

NUMBERS = itertools.count()


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 2 + 1


@opaque.register_fake
def _(x):
    return torch.empty_like(x)


@torch.library.custom_op("tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


@torch.library.custom_op("tests::address", mutates_args=())
def address(x: torch.Tensor) -> torch.Tensor:
    """Where its argument lies, and on which stream it was called."""
    stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
    return torch.tensor([x.data_ptr(), stream])


@address.register_fake
def _(x):
    return torch.empty(2, dtype=torch.int64, device="cpu")


def custom(schema, eager, convert):
    """A new operator, with a Python converter."""
    op = torch.library.custom_op(f"converted::op{next(NUMBERS)}", eager, mutates_args=(), schema=schema)
    op.register_fake(eager)
    kilnrt.converter(op)(convert)
    return op
