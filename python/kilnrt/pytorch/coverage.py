"""Decides which of a program's operators run in PyTorch, and why."""

import contextlib
import functools
import operator
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Node

from ..core import arrays, native
from ..errors import InputError, UnsupportedError
from .partition import is_collective, tensors_of
from .program import all_nodes, decompose, rewrite, unsupported_nodes
from .serializer import is_transform

_WRAPPERS = "wrap_with_set_grad_enabled", "wrap_with_autocast"


def operator_name(op: Any) -> str:
    """Such as "aten.add.Tensor", or "aten.add" for all overloads, from an operator or a spelling of one."""
    name = str(op).removeprefix("torch.ops.").replace("::", ".")
    with contextlib.suppress(AttributeError, RuntimeError):
        found = functools.reduce(getattr, name.split("."), torch.ops)
        if isinstance(found, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            return name
    raise InputError(
        f"{op!r} is not an operator: expected one such as torch.ops.aten.add or 'aten.add.Tensor'"
    )


def target_of(node: Node) -> str:
    name = getattr(node.target, "__name__", "")
    if name.startswith("auto_functionalized"):
        return str(node.args[0])
    return str(node.target) if isinstance(node.target, torch._ops.OpOverload) else name


def source_of(node: Node) -> str:
    """The innermost line of the model that is not PyTorch's own."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return ":".join(own[-1]) if own else f"node {node.name}"


def _nested(node: Node) -> Iterator[Node]:
    """The node, and those of its branches and loop bodies."""
    yield node
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            graph = getattr(getattr(node.graph.owning_module, argument.target), "graph", None)
            for inner in graph.nodes if graph else ():
                yield from _nested(inner)


def _out_of_place(name: str) -> str:
    return re.sub(r"(?<=[^_])_(?=\.|$)", "", name)


class Rules:
    """What the user asks to be left to PyTorch."""

    def __init__(
        self, ops: Collection[Any] = (), modules: Collection[Any] = (), min_block_size: int = 1
    ) -> None:
        self.ops = {_out_of_place(operator_name(op)) for op in ([ops] if isinstance(ops, str) else ops)}
        self.modules = {m if isinstance(m, str) else f"{m.__module__}.{m.__qualname__}" for m in modules}
        self.min_block_size = min_block_size

    def names_operator(self, node: Node) -> bool:
        name = _out_of_place(target_of(node))
        return not self.ops.isdisjoint((name, name.rpartition(".")[0]))

    def reason(self, node: Node) -> str | None:
        for inner in _nested(node):
            if self.names_operator(inner):
                return "torch_executed_ops names it"
            if any(
                self.modules.intersection(owner) for owner in inner.meta.get("nn_module_stack", {}).values()
            ):
                return "torch_executed_modules names its module"
        return None

    def refuse_any(self, program: Any) -> None:
        lines = {
            f"  {target_of(n)} at {source_of(n)}: {why}": None for n, why in self.reasons(program).items()
        }
        if lines:
            raise UnsupportedError("\n".join(["these operators would be left to PyTorch:", *lines]))

    def reasons(self, program: Any) -> dict[Node, str]:
        if not self.ops and not self.modules:
            return {}
        return {node: reason for node in _calls(program) if (reason := self.reason(node))}


def _calls(program: Any) -> list[Node]:
    """The nodes of the top graph as the native reader numbers them."""
    return [n for n in program.graph.nodes if n.op == "call_function" and n.target is not operator.getitem]


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and arrays.dtype_name(tensor.dtype) in native.DTYPES


def _reasons(program: Any, rules: Rules) -> dict[Node, str]:
    calls = _calls(program)
    reasons = {}
    for node in calls:
        tensors = [x for near in (node, *node.all_input_nodes) for x in tensors_of(near)]
        if odd := [x for x in tensors if not is_plain(x)]:
            kind = odd[0].dtype if odd[0].layout == torch.strided else odd[0].layout
            is_pairs = arrays.has_native_type(odd[0])
            reasons[node] = (
                "a split model keeps complex tensors in PyTorch"
                if is_pairs
                else f"no engine can hold a {kind} tensor"
            )
    reasons |= {
        calls[node.position]: node.reason for node in unsupported_nodes(program) if node.position >= 0
    }
    reasons |= rules.reasons(program)
    if not reasons:
        return reasons
    # Engines would not keep them in one order on all ranks.
    collectives = [node for node in calls if any(map(is_collective, _nested(node)))]
    return dict.fromkeys(collectives, "a split model keeps collectives in PyTorch") | reasons


def _decomposed(program: Any, rules: Rules) -> Any:
    """Applies those of PyTorch's decompositions that leave nothing unsupported behind."""
    refused = unsupported_nodes(program)
    kept = {target_of(node) for node in rules.reasons(program)}
    if (trial := decompose(program, refused, kept)) is None:
        return program
    left = unsupported_nodes(trial)
    sources = {node.source for node in left if node.target not in kept}
    in_vain = {node.target for node in refused if node.source in sources}
    if in_vain <= {node.target for node in left}:
        return trial
    return decompose(program, refused, kept | in_vain) or program


def _trains(node: Node) -> bool:
    """Whether it drops out, or updates running statistics, which its schema does not own up to."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    names = [argument.name for argument in node.target._schema.arguments]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    is_on = any(given.get(flag) is True for flag in ("train", "training", "use_input_stats"))
    return bool(given.get("dropout_p")) or (is_on and any(map(given.get, ("p", "dropout", "running_mean"))))


def training_operators(program: Any) -> str:
    """The operators that act as they do in training, in words; empty if there are none."""
    return ", ".join({target_of(n): None for node in _calls(program) for n in _nested(node) if _trains(n)})


def writes(node: Node) -> bool:
    """Or may: a region hides what it does."""

    def is_opaque(inner: Node) -> bool:
        name, schema = target_of(inner), getattr(inner.target, "_schema", None)
        is_mutable = name.endswith("_mutation") or getattr(schema, "is_mutable", False)
        return is_mutable or name in _WRAPPERS or _trains(inner)

    return any(map(is_opaque, _nested(node)))


def functional(program: Any) -> Any:
    """The program with no writes to tensors, whose aliases could not be followed between pieces."""
    if not any(map(writes, _calls(program))) and not any(map(is_transform, all_nodes(program))):
        return program
    try:
        return rewrite(program, {})
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot remove the model's in-place operators: {error}") from error


def leave_whole(program: Any, why: UnsupportedError) -> dict[Node, str]:
    """Reasons to run all of a program in PyTorch as it stands, or else raises `why`."""
    if any("_has_compatible_shallow_copy_type" in target_of(node) for node in all_nodes(program)):
        raise why  # the graph itself lacks the assignment to `data`
    return dict.fromkeys(_calls(program), f"the model cannot be split: {why}")


def lower(program: Any, rules: Rules, always_functional: bool = False) -> tuple[Any, dict[Node, str]]:
    """The program made ready for splitting, and why each of its nodes that must run in PyTorch does."""
    program = _decomposed(program, rules)
    reasons = _reasons(program, rules)
    if (reasons or always_functional) and (pure := functional(program)) is not program:
        return pure, _reasons(pure, rules)
    return program, reasons
