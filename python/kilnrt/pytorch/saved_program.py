"""Saves a model that partly runs in PyTorch as an exported program, with its engines inside."""

import copy
import io
import os
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from ..core import arrays, native
from ..engine import Engine, _encode_path
from ..errors import InputError, UnsupportedError
from ..inputs import Input
from . import embedded
from .custom_op import _as_tensor
from .fallback import FallbackModule
from .tracing import export


class _Embedded(torch.nn.Module):
    """An engine as a constant of the program, and the operator that takes it."""

    def __init__(self, engine: Engine, **described: Any) -> None:
        super().__init__()
        self.contents = torch.frombuffer(engine._session.serialized().getbuffer(), dtype=torch.uint8)
        self.description, self.signature = embedded.embed(engine._runner, **described), engine._signature

    def forward(self, *args: Any) -> Any:
        inputs = list(map(_as_tensor, self.signature.flatten(args, {})))
        return self.signature.nest(embedded.run_engine(self.contents, self.description, inputs))


class _Checker(_Embedded):
    def forward(self, *values: Any) -> None:
        tensors = [x if isinstance(x, torch.Tensor) else _as_tensor(arrays.Number(x)) for x in values]
        embedded.check_arguments(self.contents, self.description, tensors)


class _Program(torch.nn.Module):
    """Does what a FallbackModule does, with nothing in it that belongs to this process."""

    def __init__(self, split: FallbackModule) -> None:
        super().__init__()
        self.signature, self.results, self.run_joined = split._signature, split._results, split.run_joined
        self.checker = _Checker(
            split._checker._shapes.engine,
            dtypes=[arrays.dtype_name(kind[0]) if kind else "uint8" for kind in split._checker._kinds],
            layouts=str(split._layouts or ""),
            written=list(split.written_arguments),
        )
        parts = {
            name: _Embedded(part.engine) if part in split.engines else part
            for name, part in split.joined.named_children()
        }
        self.joined = torch.fx.GraphModule(parts, copy.deepcopy(split.joined.graph))
        self.held = split.held_inputs()
        for index, x in enumerate(self.held):
            if isinstance(x, torch.Tensor):
                self.register_buffer(f"weight_{index}", x)
                self.held[index] = None

    def name_arguments(self, count: int, keywords: Iterable[str]) -> None:
        """Export takes the names of the program's inputs from here, and cannot follow sizes into **kwargs."""
        names = [name if name.isidentifier() else f"arg_{name}" for name in self.signature._names[:count]]
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        parameters += [Parameter(name, Parameter.KEYWORD_ONLY) for name in keywords]

        def forward(*args: Any, **kwargs: Any) -> Any:
            return self._call(args, kwargs)

        vars(forward)["__signature__"] = Signature(parameters)
        self.forward = forward

    def _call(self, args: Any, kwargs: Any) -> Any:
        values = self.signature.flatten(args, kwargs)
        self.checker(*values)
        held = [getattr(self, f"weight_{index}", x) for index, x in enumerate(self.held)]
        outputs = self.run_joined(self.joined, held, values)
        return self.signature.nest([outputs[index] for index in self.results])


def _example(split: FallbackModule, module: _Program, arguments: Any) -> tuple[Any, Any, Any]:
    """Arguments to trace with, and their shapes: dynamic wherever the compiled model's are."""
    kinds, ports = split._checker._kinds, split._checker._shapes.info["inputs"]
    device = next((kind[1] for kind in kinds if kind), "cpu")
    args, kwargs = tree_map_only(Input, lambda x: x.example(device), arguments)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone(), (args, split.without_defaults(kwargs))
    )
    values = split._signature.flatten(args, kwargs)
    split.check(values)
    module.name_arguments(len(args), kwargs)

    shapes = torch.export.ShapesCollection()
    for x, port in zip(values, ports, strict=True):
        sizes = x.shape if isinstance(x, torch.Tensor) else [x]
        axes = [axis for axis in range(len(sizes)) if isinstance(port["shape"][axis], str)]
        if any(sizes[axis] < 2 for axis in axes):
            raise InputError(
                f"input '{port['name']}': tracing would fix a size of 0 or 1, so give a larger example"
            )
        if isinstance(x, torch.Tensor):
            # The checker has the ranges, and every other condition on the sizes.
            shapes[x] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)

    def varying(leaf: Any) -> Any:
        if type(leaf) is int and None in kinds:
            shapes[leaf := torch.export.dynamic_shapes._IntWrapper(leaf)] = torch.export.Dim.AUTO
        return leaf

    return args, kwargs, shapes.dynamic_shapes(module, *tree_map(varying, (args, kwargs)))


def save_program(
    split: FallbackModule, path: str | os.PathLike[str], arguments: Any, extra_files: Mapping[str, Any]
) -> None:
    """`arguments` are example (args, kwargs). The path holds the old file or all of the new one."""
    if split._layouts and split._layouts.changes_shapes:
        raise UnsupportedError("a model that changes the shape of an input cannot be saved as a program")
    if arguments == ((), {}) and split._checker.names:
        raise InputError("saving a model that falls back to PyTorch traces it, so give example inputs=")
    module = _Program(split).eval()
    args, kwargs, dynamic_shapes = _example(split, module, arguments)
    program, file = export(module, args, kwargs, dynamic_shapes), io.BytesIO()
    torch.export.save(program, file, extra_files=dict(extra_files))
    contents = file.getvalue()
    native.check(native.library.kilnrt_write_file(_encode_path(path), contents, len(contents)))
