"""Hands an ExportedProgram to the native reader, and finds what in it cannot be converted."""

import contextlib
import ctypes
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import torch

from ..core import arrays, native
from ..core.native import library
from ..errors import UnsupportedError
from ..progress import stage
from .modes import modes_restored
from .partition import storages_of
from .recurrent import shapes_alone
from .serializer import is_transform, rewritten, to_json


class UnsupportedNode(NamedTuple):
    node: str
    target: str
    source: str
    reason: str
    position: int  # among the top graph's call nodes; -1 for an input or an output
    has_converter: bool  # if so, the operator is known and these arguments are refused


class NativeProgram(ctypes.c_void_p):
    """A kilnrt_program."""

    storages: dict[Any, Any]  # they hold its weights


def _weights(program: Any, storages: dict[Any, Any]) -> list[native.Weight]:
    weights = []
    for name, tensor in {**program.state_dict, **program.constants}.items():
        # The converter refuses the others by name, if the model uses them.
        if not isinstance(tensor, torch.Tensor) or not arrays.has_native_type(tensor):
            continue
        if not arrays.has_data(tensor):
            raise UnsupportedError(
                f"the weight '{name}' has no plain data: it is a meta tensor or a subclass"
            )
        weights.append(arrays.weight_in(tensor, name, storages))
    arrays.wait_for(storages)
    return weights


@contextlib.contextmanager
def read(program: Any, with_weights: bool = True) -> Iterator[NativeProgram]:
    """The program as a kilnrt_program, which borrows the weights."""
    text, handle = to_json(program), NativeProgram()
    handle.storages = {}
    weights = native.array(native.Weight, _weights(program, handle.storages) if with_weights else [])
    try:
        native.check(
            library.kilnrt_program_borrow(text, len(text), weights, len(weights), ctypes.byref(handle))
        )
        yield handle
    finally:
        library.kilnrt_program_free(handle)


def unsupported_nodes(program: Any) -> list[UnsupportedNode]:
    """What a build would refuse, as the program stands."""
    nodes = []

    def report(address: int) -> None:
        node = native.UnsupportedNode.from_address(address)
        node_name, target, source, reason = map(
            native.decode, (node.node, node.target, node.source, node.reason)
        )
        nodes.append(
            UnsupportedNode(node_name, target, source, reason, node.position, bool(node.has_converter))
        )

    with read(program, with_weights=False) as handle:
        native.check(library.kilnrt_unsupported_nodes(handle, library.kilnrt_python_report, report))
    return nodes


def _decompositions() -> dict[str, tuple[Any, Any]]:
    table = {**torch._decomp.decomposition_table, **torch.export.default_decompositions().materialize()}
    return {str(op): (op, rule) for op, rule in table.items() if isinstance(op, torch._ops.OpOverload)}


def input_layouts(program: Any) -> str:
    """What the program needs of its inputs' strides. Raises UnsupportedError if it must not be rewritten."""
    with read(program, with_weights=False) as handle:
        return native.text(library.kilnrt_input_layouts, handle)


def all_nodes(program: Any) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()


def _operator_calls(program: Any) -> list[Any]:
    return [node for node in all_nodes(program) if isinstance(node.target, torch._ops.OpOverload)]


@contextlib.contextmanager
def _idle_dropout_as_alias(program: Any) -> Iterator[None]:
    """Eager gives the argument itself, but PyTorch's rewriting makes a copy."""
    names = {f"aten.{kind}dropout.default" for kind in ("", "alpha_", "feature_", "feature_alpha_")}
    calls = [node for node in _operator_calls(program) if str(node.target) in names and len(node.args) == 3]
    idle = {node: (node.target, node.args) for node in calls if not (node.args[1] and node.args[2])}
    try:
        for node in idle:
            node.target, node.args = torch.ops.aten.alias.default, node.args[:1]
        yield
    finally:
        for node, call in idle.items():
            node.target, node.args = call


def _undeclared_views(program: Any) -> set[str]:
    """Operators such as einsum promise a new tensor, and PyTorch's rewriting believes them."""
    return {
        str(node.target)
        for node in _operator_calls(program)
        if not any(result.alias_info for result in node.target._schema.returns)
        and storages_of(node) & storages_of(*node.all_input_nodes)
    }


def rewrite(program: Any, table: dict[Any, Any]) -> Any:
    """The program with no writes, and with the operators in `table` decomposed."""
    layouts = input_layouts(program)
    writes = any(node.target._schema.is_mutable for node in _operator_calls(program))
    if writes and (views := _undeclared_views(program)):
        table = table | dict(rule for name, rule in _decompositions().items() if name in views)
    with modes_restored(), _idle_dropout_as_alias(program) if writes else contextlib.nullcontext():
        return rewritten(program.run_decompositions(table), layouts)


def decompose(program: Any, refused: list[UnsupportedNode], kept: Set[str] = frozenset()) -> Any:
    """Decomposes the operators with no converter, but for those `kept`. Gives None if that cannot help."""
    missing = {node.target for node in refused if not node.has_converter} - kept
    # An in-place operator becomes its functional form first.
    missing |= {target.replace("_.", ".") for target in missing}
    if not missing:
        return None
    if missing.isdisjoint(available := _decompositions()) and not any(map(is_transform, all_nodes(program))):
        return None
    known = set(native.text(library.kilnrt_supported_operators).split())
    table = {
        op: rule
        for name, (op, rule) in available.items()
        if name in missing or (name not in kept and known.isdisjoint((name, name.rpartition(".")[0])))
    }
    try:
        with stage(f"decomposing {', '.join(sorted(missing & available.keys())) or 'vmap'}"), shapes_alone():
            return rewrite(program, table)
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
    history = {node.name: node.meta.get("from_node", []) for node in all_nodes(decomposed)}
    originals = {(node.node, node.target): node for node in refused}
    nodes = []
    for node in remaining:
        ancestors = _ancestors(history.get(node.node, []))
        nodes.append(next((originals[key] for key in ancestors if key in originals), node))
    lines = {
        f"  {node.target} at {node.source or 'node ' + node.node}: {node.reason}": None for node in nodes
    }
    return UnsupportedError("\n".join(["KilnRT cannot convert these operators:", *lines]))
