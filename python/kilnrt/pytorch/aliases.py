"""Keeps the aliases and strides of a Dynamo graph's results, which the code after a graph break can see."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ..errors import UnsupportedError
from .modes import RESHAPE_IN_PLACE
from .partition import storages_among
from .split import hint_of, order_of, with_order


def traced(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None


def name_of(node: Node) -> str:
    """Of the function or method that it calls, without any overload."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _has_gaps_or_overlap(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    # Hints, because comparing symbolic strides would add guards.
    sizes, strides = ([hint_of(n) for n in numbers] for numbers in (value.shape, value.stride()))
    if None in sizes or None in strides or 0 in sizes:
        return False
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return bool(last + 1 != math.prod(sizes))


def _is_idle_dropout(node: Node) -> bool:
    """Eager gives its argument back, though tracing gives a copy."""
    if not re.fullmatch(r"(feature_)?(alpha_)?dropout(\dd)?", name_of(node)) or not node.all_input_nodes:
        return False
    given = dict(zip(("input", "p", "train"), node.args, strict=False)) | node.kwargs
    trains = given.get("train", given.get("training", "alpha" not in name_of(node)))
    return trains is False or given.get("p") == 0


def _storage_finder(graph: Graph) -> Callable[..., set[Any]]:
    """A function from nodes to the memory that eager's values for them lie in."""
    original: dict[Any, Any] = {}

    def storages(*nodes: Any) -> set[Any]:
        return {original.get(x, x) for x in storages_among([traced(node) for node in nodes])}

    for node in filter(_is_idle_dropout, graph.nodes):
        original |= zip(storages(node), storages(node.all_input_nodes[0]), strict=False)
    return storages


def peel_aliases(module: GraphModule, eager: Sequence[Any] | None = None) -> tuple[GraphModule, GraphModule]:
    """Splits a graph into a body for KilnRT, and a tail that takes the inputs and then the body's results.

    An engine's results are new, plainly laid out tensors. The tail lays them out as eager would have, and
    takes again any view through which a result shares memory with an input or with another result, or has
    strides that no new tensor has. `eager`, the body's results in PyTorch, overrules the traced layouts.
    """
    storages = _storage_finder(module.graph)
    inputs = module.graph.find_nodes(op="placeholder")
    output = module.graph.output_node()
    results = output.all_input_nodes
    shared = storages(*inputs)
    for index, node in enumerate(results):
        shared |= storages(node) & storages(*results[:index])
    reshaped = storages(*(node for node in module.graph.nodes if name_of(node) in RESHAPE_IN_PLACE))
    shared |= storages(*(node for node in results if _has_gaps_or_overlap(traced(node)))) - reshaped
    for node in module.graph.nodes:
        repoints = name_of(node) in ("set_", "shallow_copy_data_")
        if repoints or (name_of(node).startswith("resize_") and storages(node) & shared):
            raise UnsupportedError(f"it gives a tensor other memory, by {name_of(node)} or through `data`")

    def base_of(node: Node) -> Node | None:
        own = storages(node) & shared
        return next((x for x in node.all_input_nodes if own & storages(x)), None)

    def is_in_place(node: Node) -> bool:
        """Or gives its argument back."""
        return traced(node) is traced(base_of(node)) or _is_idle_dropout(node)

    body, tail = Graph(), Graph()
    in_body: dict[Node, Node] = {}
    body.graph_copy(module.graph, in_body)
    in_tail = {node: tail.placeholder(node.name) for node in inputs}
    given = tail.placeholder("results")
    passed: list[Node] = []
    pending, needed = list(results), set()
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            if base := base_of(node):
                pending += [base] if is_in_place(node) else node.all_input_nodes
    for node in sorted(needed - in_tail.keys()):
        if base := base_of(node):
            in_tail[node] = in_tail[base] if is_in_place(node) else tail.node_copy(node, in_tail.__getitem__)
            continue
        in_tail[node] = tail.call_function(operator.getitem, (given, len(passed)))
        order = order_of(traced(node) if eager is None else eager[len(passed)])
        passed.append(in_body[node])
        if order:
            in_tail[node] = tail.call_function(with_order, (in_tail[node], order))
    replays = any(base_of(node) and not is_in_place(node) for node in needed)
    for node in module.graph.nodes:
        if replays and name_of(node) in RESHAPE_IN_PLACE and storages(node) & shared:
            raise UnsupportedError(
                f"the graph gives a view of a tensor that {name_of(node)} reshapes in place"
            )
    body.output(tuple(passed))
    tail.output(map_arg(output.args[0], in_tail.__getitem__))
    return GraphModule(module, body), GraphModule(module, tail)
