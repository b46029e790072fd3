"""Writes an ExportedProgram as JSON with PyTorch's serializer, mending its gaps and its slow parts."""

import contextlib
import copy
import gc
import json
import math
import operator
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch.utils._pytree import tree_leaves

from ..core import trees
from ..errors import UnsupportedError
from .foreign.nodes import write_foreign_nodes

# A key among a node's custom metadata, which PyTorch's rewriting hands on: `precision` does not apply to it.
STAYS_FLOAT32 = "stays_float32"
# As later versions of the schema number them.
_LATER_DTYPES = {torch.float8_e8m0fnu: 33, torch.uint32: 34, torch.uint64: 35}
# The members of PyTorch's Argument union, by the type that each holds.
_PLAIN_MEMBERS = {bool: "as_bool", int: "as_int", float: "as_float", str: "as_string"}
_ENUM_MEMBERS = {
    torch.dtype: ("as_scalar_type", {**_LATER_DTYPES, **serialize._TORCH_TO_SERIALIZE_DTYPE}),
    torch.layout: ("as_layout", serialize._TORCH_TO_SERIALIZE_LAYOUT),
    torch.memory_format: ("as_memory_format", serialize._TORCH_TO_SERIALIZE_MEMORY_FORMAT),
}


def _fill_gaps(serializer: Any) -> None:
    serialize_argument = serializer.serialize_argument_spec
    serialize_input = serializer.serialize_input
    handle_call = serializer.handle_call_function

    def serialize_any_argument(argument: Any) -> Any:
        # The serializer has no case for a result that is a symbolic bool.
        if type(argument).__name__ == "SymBoolArgument":
            return schema.Argument.create(as_sym_bool=schema.SymBoolArgument.create(as_name=argument.name))
        return serialize_argument(argument)

    def serialize_operands(op: Any, args: Any) -> Any:
        # Nor for every function of sizes that tracing emits, such as torch.sym_sum.
        if isinstance(op, torch._ops.OpOverload) or op in serialize._SYM_OPS:
            return serialize.GraphModuleSerializer.serialize_sym_op_inputs(serializer, op, args)
        operands = enumerate(map(serializer.serialize_input, tree_leaves(args)))
        return [schema.NamedArgument(f"operand{index}", operand) for index, operand in operands]

    def serialize_any_input(argument: Any, *rest: Any) -> Any:
        # Nor for a loop that carries both integers and tensors. The reader lets a list's items differ.
        try:
            return serialize_input(argument, *rest)
        except serialize.SerializeError:
            if not isinstance(argument, list | tuple):
                raise
            return schema.Argument.create(as_sym_ints=[serialize_input(item) for item in argument])

    def handle_attribute(node: torch.fx.Node) -> None:
        # Nor for a tensor literal inside a branch or a loop, which export does not make a weight.
        value = operator.attrgetter(node.target)(node.graph.owning_module)
        if isinstance(value, torch.Tensor) and not value.is_complex():
            given = {"values": value.flatten().tolist(), "size": list(value.shape)}
            inputs = [{"name": name, "arg": serializer.serialize_input(x)} for name, x in given.items()]
            outputs = [serializer.serialize_output(node.name, value)]
            serializer.graph_state.nodes.append(
                {
                    "name": node.name,
                    "target": "kilnrt.tensor",
                    "inputs": inputs,
                    "outputs": outputs,
                    "metadata": {},
                }
            )

    def handle_any_call(node: torch.fx.Node) -> None:
        # Nor for table[i] in a function of flex_attention, which export leaves as a call to Python.
        if str(node.target) == "flat_apply" and str(node.args[2]).endswith(".ModIndex"):
            node = copy.copy(node)
            node.target, node._args = torch.ops.aten.index.Tensor, (node.args[3], list(node.args[4:]))
        handle_call(node)

    serializer.handle_call_function = handle_any_call
    serializer.handle_get_attr = handle_attribute
    serializer.serialize_argument_spec = serialize_any_argument
    serializer.serialize_sym_op_inputs = serialize_operands
    serializer.serialize_input = serialize_any_input


def is_transform(node: torch.fx.Node) -> bool:
    """Export can leave the start and the end of vmap or autocast in the graph, as calls to Python."""
    module = str(getattr(node.target, "__module__", ""))
    return module.startswith(("torch._functorch", "torch._C._functorch", "torch.amp"))


def _stand_in_for_failures(serializer: Any) -> None:
    """Writes only the name and the results of a call that has no JSON. PyTorch may still run it."""
    handle = serializer.handle_call_function

    def handle_any(node: torch.fx.Node) -> None:
        if not is_transform(node):
            with contextlib.suppress(Exception):
                return handle(node)
        value = node.meta.get("val")
        named = [(node.name, value)]
        if isinstance(value, list | tuple):
            named = [(user.name, user.meta.get("val")) for user in node.users]
        kinds = torch.Tensor | torch.SymInt | torch.SymBool | torch.SymFloat
        outputs = [
            serializer.serialize_output(name, x) if isinstance(x, kinds) else {"as_name": name}
            for name, x in named
        ]
        inputs = [{"name": "all", "arg": {"that PyTorch cannot serialize": True}}]
        target, metadata = serializer.serialize_operator(node.target), serializer.serialize_metadata(node)
        serializer.graph_state.nodes.append(
            {"name": node.name, "target": target, "inputs": inputs, "outputs": outputs, "metadata": metadata}
        )

    serializer.handle_call_function = handle_any


def _plain_json(value: Any) -> Any:
    """A literal argument of a common kind as its JSON, or else None."""
    if value is None:
        return {"as_none": True}
    if (member := _PLAIN_MEMBERS.get(type(value))) and (type(value) is not float or math.isfinite(value)):
        return {member: value}
    if type(value) in _ENUM_MEMBERS:
        member, numbers = _ENUM_MEMBERS[type(value)]
        return {member: numbers[value]} if value in numbers else None
    if isinstance(value, torch.device):
        return {"as_device": {"type": value.type, "index": value.index}}
    # To the reader an empty list has no type.
    if isinstance(value, list | tuple) and all(type(item) is int for item in value):
        return {"as_ints": value}
    return None


def _tensor_json(t: torch.Tensor) -> Any:
    def sizes(numbers: Any) -> list[Any]:
        return [serialize._dataclass_to_dict(serialize.serialize_sym_int(n)) for n in numbers]

    is_strided = t.layout == torch.strided
    return {
        "dtype": _ENUM_MEMBERS[torch.dtype][1].get(t.dtype, schema.ScalarType.UNKNOWN),
        "sizes": sizes(t.shape),
        "strides": sizes(t.stride() if is_strided else ()),
        "storage_offset": sizes([t.storage_offset() if is_strided else 0])[0],
        "device": {"type": t.device.type, "index": t.device.index},
        "layout": _ENUM_MEMBERS[torch.layout][1].get(t.layout, schema.Layout.Unknown),
    }


def _take_short_cuts(serializer: Any) -> None:
    """Writes common arguments as their JSON. PyTorch makes them slowly, and imports Inductor to do so."""
    serialize_input = serializer.serialize_input
    serialize_output = serializer.serialize_output
    types: dict[str, Any] = {}

    def is_tensor(value: Any) -> bool:
        return isinstance(value, torch.fx.Node) and value.name in serializer.graph_state.tensor_values

    def quick_input(argument: Any, *rest: Any) -> Any:
        if is_tensor(argument):
            return {"as_tensor": {"name": argument.name}}
        if isinstance(argument, list) and argument and all(map(is_tensor, argument)):
            return {"as_tensors": [{"name": item.name} for item in argument]}
        return _plain_json(argument) or serialize_input(argument, *rest)

    def quick_output(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"as_tensor": quick_tensor(name, value)}
        return serialize_output(name, value)

    def quick_tensor(name: str, t: torch.Tensor) -> Any:
        # Few types differ, so each is serialized once.
        place = (t.stride(), t.storage_offset()) if t.layout == torch.strided else t.layout
        key = repr((t.dtype, t.shape, t.device, place))
        if key not in types:
            types[key] = _tensor_json(t)
        serializer.graph_state.tensor_values[name] = types[key]
        return schema.TensorArgument(name=name)

    serializer.serialize_input = quick_input
    serializer.serialize_output = quick_output
    serializer.serialize_tensor_output = quick_tensor


def _metadata(node: torch.fx.Node) -> dict[str, str]:
    marks = {STAYS_FLOAT32: "yes"} if STAYS_FLOAT32 in node.meta.get("custom", ()) else {}
    if stack := node.meta.get("nn_module_stack"):
        marks["nn_module_stack"] = f",{next(reversed(stack.values()))[0]},"  # only the innermost path is read
    return {"stack_trace": node.meta.get("stack_trace") or "", **marks}


def _axis_names(program: Any) -> dict[str, str]:
    """The names of the user's Dims, by the symbols that tracing gave them. A .pt2 file has lost them."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    sizes = (
        size for x in values for size in (x.shape if isinstance(x, torch.Tensor) and not x.is_nested else [x])
    )
    traced = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if traced is None:
        return {}
    given = traced.source_name_to_debug_name
    # The Dim in `2 * Dim("half")` may be the size of no axis, and is then a source itself.
    roots = {word for formula in given.values() for word in re.findall(r"[^\W\d]\w*", formula)}
    names: dict[str, str] = {}
    for symbol, sources in traced.var_to_sources.items():
        for name in (given.get(source.name, source.name) for source in sources):
            if name in roots and traced.replace(symbol).is_Symbol:
                names.setdefault(str(traced.replace(symbol)), name)
    return names


def _serialize_graph(program: Any) -> Any:
    # ExportedProgramSerializer would also pickle the weights, and copy the graph to check it.
    serializer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph[:1])
    serializer.serialize_metadata = _metadata
    serializer.serialize_treespec = trees.spec_to_json
    _fill_gaps(serializer)
    _take_short_cuts(serializer)
    write_foreign_nodes(serializer)
    _stand_in_for_failures(serializer)
    module = program.graph_module
    # The serializer prints the whole graph for a log that is off.
    module.print_readable = lambda **_: ""
    try:
        return serializer.serialize(module)
    except (serialize.SerializeError, AssertionError, TypeError) as error:
        first_line = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"PyTorch cannot serialize the model: {first_line} ({error.__cause__})"
        ) from error
    finally:
        module.__dict__.pop("print_readable", None)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Serializing makes enough objects to start a full collection, which takes longer than it does."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _members(item: Any) -> Any:
    """One level of a schema object, for json to walk: that is quicker than PyTorch's walk of the whole."""
    if not isinstance(item, schema._Union):
        return vars(item)
    kind = str(item.type)
    # JSON has no infinities, and PyTorch spells them.
    has_floats = "float" in kind or "complex" in kind
    return serialize._dataclass_to_dict(item) if has_floats else {kind: vars(item)[kind]}


def rewritten(program: Any, input_layouts: str) -> Any:
    """Marks a program as made from another, whose inputs had to be laid out like this."""
    program._kilnrt_input_layouts = input_layouts or "{}"
    return program


def with_sizes(program: Any, sizes: dict[Any, Any]) -> Any:
    """The same graph, to be written with these SymPy expressions in place of some of its size symbols."""
    special = copy.copy(program)
    special._kilnrt_sizes = sizes
    return special


@_no_collection()
def to_json(program: Any) -> bytes:
    """The program as models/model.json in a .pt2 file holds it."""
    major, minor = schema.SCHEMA_VERSION
    fields = {
        "graph_module": _serialize_graph(program),
        "range_constraints": serialize.serialize_range_constraints(program.range_constraints),
        "schema_version": {"major": major, "minor": minor},
        "torch_version": str(torch.__version__),
        "guards_code": list(getattr(program, "_guards_code", [])),
        "axis_names": _axis_names(program),
        "input_layouts": getattr(program, "_kilnrt_input_layouts", ""),
    }
    text = json.dumps(fields, default=_members)
    for symbol, size in getattr(program, "_kilnrt_sizes", {}).items():
        text = text.replace(sympy.srepr(symbol), sympy.srepr(size))
    return text.encode()
