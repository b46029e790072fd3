"""Writes the node of a foreign operator as the `kilnrt.foreign` that convert/operators/calls.cpp reads."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ...core import native
from ...errors import UnsupportedError
from ..partition import tensors_of
from . import bodies, triton_ops

_engine_device: contextvars.ContextVar[str | None] = contextvars.ContextVar("engine_device", default=None)


@contextlib.contextmanager
def building_for(device: str | None) -> Iterator[None]:
    """Says where the engine is to run, which need not be where the program was traced."""
    token = _engine_device.set(device)
    try:
        yield
    finally:
        _engine_device.reset(token)


def _traced_devices(*nodes: Node) -> set[torch.device]:
    return {x.device for node in nodes for x in tensors_of(node)}


def _has_converter(op: Any) -> bool:
    known = native.text(native.library.kilnrt_supported_operators).split()
    return str(op) in known or str(op.overloadpacket) in known


def _schema_value(argument: Any, value: Any) -> Any:
    """A C function goes by the schema, which Python's values follow only loosely."""
    kind = str(argument.real_type)
    if "float" in kind:
        if any(isinstance(leaf, Node) for leaf in tree_leaves(value)):
            raise UnsupportedError(f"its float '{argument.name}' is known only at run time")
        return tree_map_only(int, float, value)
    if "ScalarType" in kind and type(value) is int:  # as a default comes
        return torch.ops.aten.empty([], dtype=value, device="meta").dtype
    return value


def _given(node: Node) -> list[tuple[Any, Any]]:
    """Each argument of the schema, with its value."""
    arguments = node.target._schema.arguments
    named = dict(zip((a.name for a in arguments), node.args, strict=False)) | node.kwargs
    return [(a, named.get(a.name, a.default_value)) for a in arguments]


def _changed(node: Node) -> list[Node]:
    written = [value for a, value in _given(node) if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Node)]


def _check(node: Node, op: Any) -> None:
    near = node, *node.all_input_nodes
    if any(result.alias_info for result in op._schema.returns):
        raise UnsupportedError("it gives a view of an argument")
    if not all(isinstance(x, torch.Tensor) or (x is None and op is not node.target) for x in _results(node)):
        raise UnsupportedError("its function can give only tensors")
    if any(x.is_complex() for each in near for x in tensors_of(each)):
        raise UnsupportedError("it takes or gives a complex tensor")
    # An engine has all its tensors on one device.
    own, others = _traced_devices(*near), _traced_devices(*node.graph.find_nodes(op="placeholder"))
    if len(own) > 1 or (own == {torch.device("cpu")} and others - own):
        raise UnsupportedError("some of its tensors are on another device than the model")


def _results(node: Node) -> list[Any]:
    value = node.meta.get("val")
    return [] if value is None else tree_leaves(value)


def _replacement(node: Node) -> tuple[str, dict[str, Any]] | None:
    """The target and the arguments to write for the node, if it is foreign."""
    op = node.target
    if op is triton_ops.launch:
        return "kilnrt.foreign", dict(node.kwargs)
    if op is triton_ops.recorded_size:
        return "kilnrt.recorded_size", {}
    if is_wrapped := op is torch.ops.higher_order.auto_functionalized_v2:
        op = node.args[0]
    if not isinstance(op, torch._ops.OpOverload) or op.namespace == "aten":
        return None
    traced = _traced_devices(node, *node.all_input_nodes)
    device = _engine_device.get() or str(next(iter(traced), "cpu"))
    kind = "cpu" if device == "cuda-emulated" else device.partition(":")[0]
    is_registered = kind in ("cpu", "cuda") and native.has_function(op.name(), kind)
    is_triton = device.startswith("cuda") and triton_ops.is_triton_op(op)
    if not (is_registered or is_triton) or _has_converter(op):
        return None
    try:
        _check(node, op)
        if is_wrapped or not is_registered:
            body = (
                bodies.without_wrapper(node)
                if is_wrapped
                else triton_ops.body_of(node, _changed(node), device)
            )
            operands = {f"operand{i}": x for i, x in enumerate(node.all_input_nodes)}
            return "higher_order.invoke_subgraph", {"subgraph": body, "name": op.name(), **operands}
        return "kilnrt.foreign", {
            "name": op.name(),
            "arguments": [_schema_value(*pair) for pair in _given(node)],
            "changed": _changed(node),
            "result_count": len(_results(node)),
        }
    except UnsupportedError as error:
        return "kilnrt.foreign", {"name": op.name(), "refusal": str(error)}


def write_foreign_nodes(serializer: Any) -> None:
    handle = serializer.handle_call_function

    def json_of(value: Any) -> Any:
        if isinstance(value, torch.fx.GraphModule):
            with serializer.save_graph_state():
                return {"as_graph": {"graph": serializer.serialize_graph(value)}}
        if isinstance(value, list | tuple):  # the reader lets this kind of list hold anything
            return {"as_sym_ints": [json_of(item) for item in value]}
        return serializer.serialize_input(value)

    def handle_any(node: Node) -> None:
        if (replacement := _replacement(node)) is None:
            return handle(node)
        target, arguments = replacement
        inputs = [{"name": name, "arg": json_of(value)} for name, value in arguments.items()]
        if not _results(node):
            outputs = []
        elif isinstance(node.target, torch._ops.OpOverload):
            outputs = serializer.serialize_outputs(node)
        elif isinstance(results := node.meta["val"], tuple | list):
            names = {user.args[1]: user.name for user in node.users}
            outputs = [
                serializer.serialize_output(names[i], x)
                if i in names and isinstance(x, torch.Tensor)
                else json_of(None)
                for i, x in enumerate(results)
            ]
        else:
            outputs = [serializer.serialize_output(node.name, node.meta["val"])]
        metadata = serializer.serialize_metadata(node)
        serializer.graph_state.nodes.append(
            {"name": node.name, "target": target, "inputs": inputs, "outputs": outputs, "metadata": metadata}
        )

    serializer.handle_call_function = handle_any
