"""From a module and its inputs to an ExportedProgram."""

import contextlib
import operator
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..errors import InputError
from ..inputs import Input, arguments_of
from ..progress import stage
from .detection import traceable_detection
from .export_errors import short_errors
from .modes import RecordAliases
from .quantization.subclasses import with_plain_weights
from .recurrent import shapes_alone


def export(
    model: Any, inputs: Any = None, kwarg_inputs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Any:
    """The model as an ExportedProgram, which it may be already. The arguments are those of compile."""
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
    with (
        stage(f"exporting {type(model).__name__}"),
        short_errors(),
        torch.no_grad(),
        traceable_detection(),
        shapes_alone(),
        _plain_pooling_sizes(),
        _integer_counts(),
        _plain_einsum(dynamic_shapes),
        RecordAliases(),
    ):
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    _keep_small_bounds(program, arguments)
    return with_plain_weights(program)


def _plain_pooling_sizes() -> Any:
    """PyTorch 2.11 works out a pool's size in a way that fixes the input's remainder by the stride."""
    return mock.patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True)


def _integer_counts() -> Any:
    """PyTorch 2.11 traces the inverse and the counts of some forms of `unique` with the input's dtype."""
    traced: Any = getattr(torch._subclasses.fake_impls, "_unique", None)

    def corrected(*args: Any, **kwargs: Any) -> Any:
        values, *others = traced(*args, **kwargs)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in others)

    return mock.patch("torch._subclasses.fake_impls._unique", corrected, create=True)


def _plain_einsum(dynamic_shapes: Any) -> Any:
    """Where opt_einsum is installed, its search for the best order of products fixes every size."""
    if dynamic_shapes is None:
        return contextlib.nullcontext()
    return mock.patch("torch.backends.opt_einsum.enabled", False)


def _keep_small_bounds(program: Any, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    """Tracing writes a minimum of 2 for 1 as well, and needs a maximum of 3 to see that a size varies."""
    args, kwargs = arguments
    names = program.module_call_graph[0].signature.forward_arg_names or []
    named = [*zip(names, args, strict=False), *kwargs.items()]
    leaves = [(name, leaf is value, leaf) for name, value in named for leaf in tree_leaves(value)]
    for position, (name, is_whole, leaf) in enumerate(leaves):
        source = f"L[{name!r}]" if is_whole else f"L['flat_args'][{position}]"
        for axis, (low, high) in leaf.dynamic_axes().items() if isinstance(leaf, Input) else ():
            size = f"{source}.size()[{axis}]"
            if low == 2:
                program._guards_code.append(f"{size} >= 2")
            if high < 3:
                program._guards_code.append(f"{size} <= {high}")
