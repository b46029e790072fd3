"""How a model's inputs are described to kilnrt.compile."""

from collections.abc import Mapping, Sequence
from typing import Any

from .errors import InputError


class Input:
    """Stands for an input tensor: one fixed `shape`, or every shape from `min_shape` to `max_shape`.

    The engine is tuned for `opt_shape` as it is built. The default dtype is float32.
    """

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        dtype: Any = "float32",
    ) -> None:
        if shape is not None and min_shape is None and opt_shape is None and max_shape is None:
            min_shape = max_shape = shape
        elif shape is not None or min_shape is None or max_shape is None:
            raise InputError("an Input takes either a shape, or a min_shape and a max_shape")
        self.min_shape, self.max_shape = tuple(min_shape), tuple(max_shape)
        self.opt_shape = self.max_shape if opt_shape is None else tuple(opt_shape)
        self.opt_shapes = [self.opt_shape]  # all that the engine is tuned for
        self.dtype = dtype
        shapes = self.min_shape, self.opt_shape, self.max_shape
        if len(set(map(len, shapes))) > 1 or not all(
            0 <= a <= b <= c for a, b, c in zip(*shapes, strict=True)
        ):
            raise InputError(f"an Input needs 0 <= min <= opt <= max on every axis, and one rank; got {self}")

    def __repr__(self) -> str:
        shapes = f"min_shape={self.min_shape}, opt_shape={self.opt_shape}, max_shape={self.max_shape}"
        return f"Input({shapes}, dtype={self.dtype})"

    def dynamic_axes(self) -> dict[int, tuple[int, int]]:
        ranges = enumerate(zip(self.min_shape, self.max_shape, strict=True))
        return {axis: (low, high) for axis, (low, high) in ranges if low < high}

    def example(self, device: Any) -> Any:
        import torch

        # Tracing would take a size of 0 or 1 to be fixed.
        shape = [
            max(size, 2) if axis in self.dynamic_axes() else size for axis, size in enumerate(self.opt_shape)
        ]
        dtype = getattr(torch, self.dtype) if isinstance(self.dtype, str) else self.dtype
        return torch.zeros(shape, dtype=dtype, device=device)


def arguments_of(
    inputs: Any, kwarg_inputs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A list or a tuple holds the positional arguments; anything else is the only one."""
    args = () if inputs is None else tuple(inputs) if type(inputs) in (list, tuple) else (inputs,)
    return args, dict(kwarg_inputs or {})
