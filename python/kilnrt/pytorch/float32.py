"""Chooses the operators that stay in float32 when a model is compiled to a lower precision."""

import contextlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import InputError
from ..inputs import Input, arguments_of
from .coverage import Rules
from .fallback import signature_of
from .program import all_nodes
from .serializer import STAYS_FLOAT32


def _named(program: Any, patterns: Collection[str]) -> set[Node]:
    try:
        compiled = [
            re.compile(pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns)
        ]
    except (re.error, TypeError) as error:
        raise InputError(f"float32_nodes must hold regular expressions: {error}") from None

    def names(node: Node) -> list[str]:
        return [node.name, *(path for path, _ in node.meta.get("nn_module_stack", {}).values() if path)]

    return {
        node for node in all_nodes(program) if any(p.match(name) for p in compiled for name in names(node))
    }


class _RangeFinder(torch.fx.Interpreter):
    """Finds the nodes that give or take a finite number beyond a limit."""

    def __init__(self, program: Any, limit: float) -> None:
        super().__init__(program.graph_module)
        self.limit, self.found = limit, set[Node]()

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        floats = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.dtype == torch.float32]
        if any((x.isfinite() & (x.abs() > self.limit)).any() for x in floats):
            self.found |= {node, *node.users}
        return result


@torch.no_grad()
def _too_large(program: Any, limit: float, calls: Iterable[Any]) -> set[Node]:
    finder, signature = _RangeFinder(program, limit), signature_of(program)
    tensors, specs = {**program.state_dict, **program.constants}, program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    positional = program.call_spec.in_spec.num_leaves
    for call in calls:
        if call is None or any(isinstance(leaf, Input) for leaf in tree_leaves(call)):
            warnings.warn("a limit on values needs real tensors, as inputs or as calibration", stacklevel=1)
            continue
        args, kwargs = call
        # A data loader may give labels after the inputs.
        given, values = iter(signature.flatten(args[:positional], kwargs)), []
        for spec, node in zip(specs, placeholders, strict=True):
            if isinstance(spec.arg, ConstantArgument):
                values.append(spec.arg.value)
            elif spec.kind == InputKind.PARAMETER:
                values.append(tensors[spec.target])
            else:  # the model may write to it
                value = next(given) if spec.kind == InputKind.USER_INPUT else tensors[spec.target]
                values.append(
                    tree_map_only(
                        torch.Tensor, lambda x, n=node: x.to(n.meta["val"].device, copy=True), value
                    )
                )
        finder.run(*values)
    return finder.found


def _with_inner(nodes: Iterable[Node]) -> Iterator[Node]:
    """A region, a branch or a loop counts as one."""
    for node in nodes:
        yield node
        for argument in node.all_input_nodes:
            inner = argument.op == "get_attr" and getattr(node.graph.owning_module, argument.target)
            yield from _with_inner(inner.graph.nodes if isinstance(inner, torch.fx.GraphModule) else ())


@contextlib.contextmanager
def kept_in_float32(
    program: Any,
    example: Any,
    ops: Collection[Any],
    nodes: Collection[str],
    above: float | None,
    calibration: Any,
) -> Iterator[None]:
    """Marks those nodes of the program for as long as it lasts. `example` is an (args, kwargs), or None."""
    rules = Rules(ops)
    chosen = {node for node in all_nodes(program) if rules.names_operator(node)} if rules.ops else set()
    whole = _named(program, nodes) if nodes else set()
    if above is not None:
        calls = (
            (arguments_of(x, None) for x in calibration)
            if calibration is not None
            else [example or program.example_inputs]
        )
        whole |= _too_large(program, above, calls)
    before = {node: node.meta for node in chosen.union(_with_inner(whole))}
    try:
        for node, meta in before.items():
            node.meta = meta | {"custom": meta.get("custom", {}) | {STAYS_FLOAT32: True}}
        yield
    finally:
        for node, meta in before.items():
            node.meta = meta
