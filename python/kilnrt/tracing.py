"""From a module and its inputs to an ExportedProgram."""

import contextlib
import operator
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


def export(
    model: Any, inputs: Any = None, kwarg_inputs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Any:
    """The model as an ExportedProgram, which it may be already. The arguments are those of compile."""
    import torch
    from torch.utils._pytree import tree_leaves, tree_map

    from .recurrent import shapes_alone

    if isinstance(model, torch.export.ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an ExportedProgram's shapes were settled when it was exported")
        return model
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected an nn.Module or an ExportedProgram, got {type(model).__name__}")

    arguments = arguments_of(inputs, kwarg_inputs)
    tensors = [*tree_leaves(arguments), *model.parameters(), *model.buffers()]
    device = next((tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)), "cpu")
    shapes, seen = torch.export.ShapesCollection(), set()

    def example(leaf: Any) -> Any:
        if isinstance(leaf, Input):
            tensor = leaf.example(device)
            if axes := leaf.dynamic_axes():
                # Unnamed dimensions let tracing find out which of them must be equal.
                dynamic = torch.export.Dim.DYNAMIC
                shapes[tensor] = {
                    axis: dynamic(min=low, max=max(high, 3)) for axis, (low, high) in axes.items()
                }
            return tensor
        if isinstance(leaf, torch.Tensor):
            # Given one tensor twice, tracing would read both arguments from the same input.
            if id(leaf) in seen:
                return leaf.clone()
            seen.add(id(leaf))
        return leaf

    args, kwargs = tree_map(example, arguments)
    if len(shapes):
        if dynamic_shapes is not None:
            raise InputError("give ranges of shapes either as kilnrt.Input or as dynamic_shapes, not as both")
        dynamic_shapes = shapes.dynamic_shapes(model, args, kwargs)
    with torch.no_grad(), shapes_alone(), _plain_pooling_sizes(), _plain_einsum(dynamic_shapes):
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    _keep_small_bounds(program, arguments)
    return program


def _plain_pooling_sizes() -> Any:
    """PyTorch 2.11 works out a pool's size in a way that fixes the input's remainder by the stride."""
    from unittest import mock

    return mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True)


def _plain_einsum(dynamic_shapes: Any) -> Any:
    """Where opt_einsum is installed, its search for the best order of products fixes every size."""
    from unittest import mock

    if dynamic_shapes is None:
        return contextlib.nullcontext()
    return mock.patch("torch.backends.opt_einsum.enabled", False)


def _keep_small_bounds(program: Any, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    """Tracing writes a minimum of 2 for 1 as well, and needs a maximum of 3 to see that a size varies."""
    args, kwargs = arguments
    names = program.module_call_graph[0].signature.forward_arg_names or []
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        if isinstance(value, Input) and name in program.graph_signature.user_inputs:
            for axis, (low, high) in value.dynamic_axes().items():
                size = f"L[{name!r}].size()[{axis}]"
                if low == 2:
                    program._guards_code.append(f"{size} >= 2")
                if high < 3:
                    program._guards_code.append(f"{size} <= {high}")
