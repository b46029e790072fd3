"""Hands an ExportedProgram to the native reader, and finds what in it cannot be converted."""

import contextlib
import ctypes
import gc
import json
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch
from torch._export.serde import schema, serialize
from torch.utils._pytree import tree_leaves

from . import arrays, native, trees
from .errors import UnsupportedError
from .native import library
from .recurrent import shapes_alone


class UnsupportedNode(NamedTuple):
    node: str
    target: str
    source: str
    reason: str
    position: int  # among the top graph's call nodes; -1 for an input or an output
    has_converter: bool  # if so, the operator is known and these arguments are refused


def _serialize_graph(program: Any) -> Any:
    # ExportedProgramSerializer would also pickle the weights, and copy the graph to check it.
    serializer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph[:1])
    serializer.serialize_metadata = lambda node: {"stack_trace": node.meta.get("stack_trace") or ""}
    serializer.serialize_treespec = trees.spec_to_json
    serialize_argument = serializer.serialize_argument_spec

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

    serialize_input = serializer.serialize_input

    def serialize_any_input(argument: Any, *rest: Any) -> Any:
        # Nor for a loop that carries both integers and tensors. The reader lets a list's items differ.
        try:
            return serialize_input(argument, *rest)
        except serialize.SerializeError:
            if not isinstance(argument, list | tuple):
                raise
            return schema.Argument.create(as_sym_ints=[serialize_input(item) for item in argument])

    types: dict[str, Any] = {}

    def serialize_tensor(name: str, t: torch.Tensor) -> Any:
        # Types are most of the text and few differ, so each is serialized once.
        key = repr((t.dtype, t.shape, t.stride(), t.storage_offset(), t.device, t.layout, t.requires_grad))
        if key not in types:
            types[key] = serialize._dataclass_to_dict(serialize.serialize_tensor_meta(t))
        serializer.graph_state.tensor_values[name] = types[key]
        return schema.TensorArgument(name=name)

    serializer.serialize_tensor_output = serialize_tensor
    serializer.serialize_input = serialize_any_input
    serializer.serialize_argument_spec = serialize_any_argument
    serializer.serialize_sym_op_inputs = serialize_operands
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
    }
    return json.dumps(fields, default=_members).encode()


def _host_weights(program: Any) -> tuple[list[native.Weight], list[Any]]:
    """The weights, and what keeps their memory alive. Those that shared memory on a GPU still do."""
    weights, storages = [], {}
    for name, tensor in {**program.state_dict, **program.constants}.items():
        # The converter refuses the others by name, if the model uses them.
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            continue
        if (dtype := arrays.dtype_name(tensor.dtype)) not in native.DTYPES:
            continue
        if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise UnsupportedError(
                f"the weight '{name}' has no plain data: it is a meta tensor or a subclass"
            )
        tensor = tensor.resolve_neg()
        storage = tensor.untyped_storage()
        key = tensor.device, storage.data_ptr()
        if key not in storages:
            storages[key] = storage, storage.cpu()
        address = storages[key][1].data_ptr() + tensor.storage_offset() * tensor.element_size()
        strides = native.array(ctypes.c_int64, tensor.stride())
        weights.append(native.Weight(name.encode(), native.tensor(address, dtype, tensor.shape), strides))
    return weights, list(storages.values())


@contextlib.contextmanager
def read(program: Any, with_weights: bool = True) -> Iterator[int]:
    """The program as a kilnrt_program, with its own copy of the weights."""
    text = to_json(program)
    weights, holders = _host_weights(program) if with_weights else ([], [])
    handle = native.make(
        library.kilnrt_program_read, text, len(text), native.array(native.Weight, weights), len(weights)
    )
    holders.clear()
    try:
        yield handle
    finally:
        library.kilnrt_program_free(handle)


def unsupported_nodes(program: Any) -> list[UnsupportedNode]:
    """What a build would refuse, as the program stands."""
    nodes = []

    def report(_: Any, pointer: Any) -> None:
        node = pointer.contents
        node_name, target, source, reason = map(
            native.decode, (node.node, node.target, node.source, node.reason)
        )
        nodes.append(
            UnsupportedNode(node_name, target, source, reason, node.position, bool(node.has_converter))
        )

    with read(program, with_weights=False) as handle:
        native.check(library.kilnrt_unsupported_nodes(handle, native.Reporter(report), None))
    return nodes


def _decompositions() -> dict[str, tuple[Any, Any]]:
    table = {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}
    return {str(op): (op, rule) for op, rule in table.items() if isinstance(op, torch._ops.OpOverload)}


def decompose(program: Any, refused: list[UnsupportedNode], kept: Set[str] = frozenset()) -> Any:
    """Decomposes the operators with no converter, but for those `kept`. Gives None if that cannot help."""
    missing = {node.target for node in refused if not node.has_converter} - kept
    # An in-place operator becomes its functional form first.
    missing |= {target.replace("_.", ".") for target in missing}
    if not missing or missing.isdisjoint(available := _decompositions()):
        return None
    known = set(native.text(library.kilnrt_supported_operators).split())
    table = {
        op: rule
        for name, (op, rule) in available.items()
        if name in missing or (name not in kept and known.isdisjoint((name, name.rpartition(".")[0])))
    }
    try:
        with shapes_alone():
            return program.run_decompositions(table)
    except Exception:  # what cannot be decomposed is reported as unsupported
        return None


def _ancestors(sources: list[Any]) -> Iterator[tuple[str, str]]:
    for source in sources:
        yield source.name, str(source.target)
        yield from _ancestors(source.from_node)


def refusal(
    refused: list[UnsupportedNode], decomposed: Any, remaining: list[UnsupportedNode]
) -> UnsupportedError:
    """Names the model's own operators, rather than the parts of them that decomposing left over."""
    graphs = [module.graph for module in decomposed.graph_module.modules()]
    history = {node.name: node.meta.get("from_node", []) for graph in graphs for node in graph.nodes}
    originals = {(node.node, node.target): node for node in refused}
    nodes = []
    for node in remaining:
        ancestors = _ancestors(history.get(node.node, []))
        nodes.append(next((originals[key] for key in ancestors if key in originals), node))
    lines = {
        f"  {node.target} at {node.source or 'node ' + node.node}: {node.reason}": None for node in nodes
    }
    return UnsupportedError("\n".join(["KilnRT cannot convert these operators:", *lines]))
