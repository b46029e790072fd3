"""Traces the body of a torch.library.triton_op: PyTorch's operators, and launches of compiled kernels."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._library import custom_ops
from torch._library import triton as triton_library
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from ...errors import UnsupportedError
from ..partition import storages_of, tensors_of
from . import bodies

aten = torch.ops.aten
_EMPTY = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided


def launch(**arguments: Any) -> None:
    """The target of a node whose keyword arguments are those of a `kilnrt.foreign`. It is never run."""


def recorded_size() -> None:
    """The target of a node that stands for the integer in its `val`. It is never run."""


def is_triton_op(op: Any) -> bool:
    return op.name() in getattr(triton_library, "triton_ops_to_kernels", ())


def _function_of(op: Any) -> Any:
    definition = custom_ops.OPDEFS[op.name()]
    function = inspect.getclosurevars(definition._init_fn).nonlocals["fn"]
    if "cuda" in definition._backend_fns or definition._abstract_fn is not function:
        raise UnsupportedError("another function is registered as its CUDA kernel, or as its fake one")
    return function


class _Body:
    """Turns the launches in a traced body into calls on whole, dense tensors."""

    def __init__(self, module: GraphModule, read_only: set[Node], device: str) -> None:
        self._graph, self._read_only, self._device = module.graph, read_only, device
        self._owners: dict[object, Node] = {}  # by storage
        self._unwritten: set[Node] = set()

    def rewrite(self) -> None:
        for node in list(self._graph.nodes):
            if isinstance(node.meta.get("val"), torch.Tensor):
                self._owners.setdefault(storages_of(node).pop(), node)
            if getattr(node.target, "overloadpacket", None) in _EMPTY:
                self._unwritten.add(node)
            elif getattr(getattr(node.target, "_schema", None), "is_mutable", False):
                self._unwritten -= {self._owners.get(x) for x in storages_of(*node.all_input_nodes)}
            elif node.target in (aten.sym_stride.int, aten.sym_storage_offset.default):
                node.target, node.args = recorded_size, ()
            elif node.op == "call_function" and node.target.__name__ == "triton_kernel_wrapper_mutation":
                with self._graph.inserting_before(node):
                    node.target, node.kwargs = launch, self._launch(**node.kwargs)

    def _add(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._graph.call_function(target, args, kwargs)
        node.meta["val"] = target(*map_arg(args, lambda x: x.meta["val"]), **kwargs)
        return node

    def _size(self, value: Any) -> Any:
        if isinstance(value, int):
            return value
        node = self._graph.call_function(recorded_size)
        node.meta["val"] = value
        return node

    def _memory_of(self, owner: Node) -> Node:
        """A view of the tensor whose row-major order is that of its memory."""
        tensor = owner.meta["val"]
        order, inner = list(tensor.dim_order()), 1
        # is_contiguous would assume that no size is 1.
        for axis in reversed(order):
            size, stride = tensor.shape[axis], tensor.stride(axis)
            if not (statically_known_true(size <= 1) or statically_known_true(stride == inner)):
                raise UnsupportedError("its body makes a tensor with gaps")
            inner *= torch.sym_max(size, 1)
        return owner if order == sorted(order) else self._add(aten.permute.default, owner, order)

    def _launch(self, **recorded: Any) -> dict[str, Any]:
        from .triton_kernels import compile_launch

        kernel = compile_launch(self._device, **recorded)
        scratch: Any = 0
        if kernel.scratch_bytes:
            size = math.prod(map_arg(kernel.grid, lambda x: x.meta["val"])) * kernel.scratch_bytes
            scratch = self._add(aten.empty.memory_format, [self._size(size)], dtype=torch.uint8)
            self._owners[storages_of(scratch).pop()] = scratch
            self._unwritten.add(scratch)
        memories: dict[Node, Node] = {}  # by owner
        arguments, offsets = [], []
        # Triton adds two pointers to a kernel's own parameters. The second is for its profiler.
        for value in [*kernel.arguments, scratch, 0]:
            if not (isinstance(value, Node) and tensors_of(value)):
                arguments.append(value)
                offsets.append(0)
                continue
            owner = self._owners[storages_of(value).pop()]
            if owner not in memories:
                memories[owner] = self._memory_of(owner)
            offsets.append(self._size(value.meta["val"].storage_offset() * value.meta["val"].itemsize))
            arguments.append(memories[owner])
        # A kernel may write to whatever the operator may.
        filled = [owner for owner in memories if owner in self._unwritten]
        changed = [owner for owner in memories if owner not in self._unwritten | self._read_only]
        self._unwritten -= {*filled}
        return {
            **kernel.description,
            "arguments": arguments,
            "offsets": offsets,
            "grid": kernel.grid,
            "int32": kernel.int32,
            "filled": [memories[owner] for owner in filled],
            "changed": [memories[owner] for owner in changed],
            "result_count": 0,
        }


def body_of(node: Node, changed: Sequence[Node], device: str) -> GraphModule:
    """It takes node.all_input_nodes, of which the operator may write to `changed`."""
    with bodies.faking(node):
        module = bodies.traced(node, _function_of(node.target))
        operands = zip(node.all_input_nodes, module.graph.find_nodes(op="placeholder"), strict=True)
        _Body(module, {inner for outer, inner in operands if outer not in changed}, device).rewrite()
    return module
