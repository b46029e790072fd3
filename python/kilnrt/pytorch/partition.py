"""Splits a functional graph between engines and PyTorch, using as few engines as the graph allows.

Nodes get levels: even ones run in PyTorch and odd ones in an engine, and each node takes the lowest level
that its inputs allow. Views, sizes and whatever follows from the weights alone get no level of their own.
They are repeated wherever they are needed, so they cost no copy and still fold.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


@dataclass
class Piece:
    """The nodes of one engine, with those that it repeats, in order."""

    level: int
    nodes: list[Node]
    inputs: list[Node]


@dataclass
class Partition:
    levels: dict[Node, int]  # of the nodes that are not repeated
    engines: list[Piece]
    reasons: dict[Node, str]  # why a node runs in PyTorch


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]


def storages_among(values: object) -> set[object]:
    found = set()
    for x in tree_leaves(values):
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested:
            while torch._C._functorch.is_functorch_wrapped_tensor(x):
                x = torch._C._functorch.get_unwrapped(x)
            found.add(x.untyped_storage())
    return found


def storages_of(*nodes: Node) -> set[object]:
    return storages_among([node.meta.get("val") for node in nodes])


def is_view(node: Node) -> bool:
    """By what tracing saw, since operators such as `to` and `reshape` only sometimes copy."""
    if not getattr(node.target, "is_view", False) or reads_strides(node):
        return False
    return bool(storages_of(node)) and storages_of(node) <= storages_of(node.args[0])


def reads_strides(node: Node) -> bool:
    return "as_strided" in str(node.target)


def is_collective(node: Node) -> bool:
    return "c10d" in getattr(node.target, "namespace", "")


def has_effect(node: Node) -> bool:
    """Collectives and random draws must keep their order, and happen once."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) or is_collective(node)


def is_work(node: Node) -> bool:
    """Whether the node is an operator that users would count: not a size, a check or an unpacking."""
    return node.op == "call_function" and node.target is not operator.getitem and bool(tensors_of(node))


def symbols_of(node: Node) -> set[object]:
    return {symbol for size in sizes_of(node) for symbol in size.node.expr.free_symbols}


def sizes_of(node: Node) -> list[torch.SymInt]:
    values = [*tree_leaves(node.meta.get("val")), *(size for x in tensors_of(node) for size in x.shape)]
    return [value for value in values if isinstance(value, torch.SymInt)]


def solved_by(size: object) -> object | None:
    """The symbol that an engine learns from an input of this size, which must be a * symbol + b."""
    if not isinstance(size, torch.SymInt) or len(size.node.expr.free_symbols) != 1:
        return None
    (symbol,) = size.node.expr.free_symbols
    _, term = size.node.expr.as_coeff_Add()
    return symbol if term.as_coeff_Mul()[1] == symbol else None


def add_symbol_sources(graph: Graph) -> dict[object, Node]:
    """Gives each symbol a node that reveals its value, as early as it is known."""
    sources: dict[object, Node] = {}
    body = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if (symbol := solved_by(value)) is not None:
            sources.setdefault(symbol, node)
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if (symbol := solved_by(size)) is not None and symbol not in sources:
                with graph.inserting_before(body if node.op == "placeholder" else node.next):
                    sources[symbol] = graph.call_function(aten.sym_size.int, (node, axis))
                sources[symbol].meta["val"] = size
    return sources


def can_enter_engine(node: Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        return value.node.shape_env.bound_sympy(value.node.expr).lower >= 0
    return isinstance(value, torch.Tensor)


class Partitioner:
    def __init__(self, graph: Graph, weights: set[Node], reasons: dict[Node, str]) -> None:
        self.sources = add_symbol_sources(graph)
        self.nodes = [node for node in graph.nodes if node.op != "output"]
        self.weights = weights
        self.reasons = dict(reasons)
        self.ready: dict[Node, int] = {}  # the first level at which any node can be computed

    def run(self, min_block_size: int) -> Partition:
        while True:
            levels = self.assign_levels()
            engines = [self.collect(level, levels) for level in sorted(set(levels.values())) if level % 2]
            if not (blocked := self.blocked_nodes(engines, levels)):
                break
            self.reasons |= blocked
        worthwhile = []
        for piece in engines:
            own = [node for node in piece.nodes if levels.get(node) == piece.level]
            work = [node for node in own if is_work(node)]
            if len(work) >= max(min_block_size, 1):
                worthwhile.append(piece)
                continue
            levels |= dict.fromkeys(own, piece.level - 1)
            reason = f"its engine would have fewer operators than min_block_size={min_block_size}"
            self.reasons |= dict.fromkeys(work, reason)
        return Partition(levels, worthwhile, self.reasons)

    def assign_levels(self) -> dict[Node, int]:
        levels: dict[Node, int] = {}
        ready = self.ready
        fixed = set(self.weights)  # they follow from weights and sizes alone
        last_effect = 0
        for node in self.nodes:
            inputs = node.all_input_nodes
            ready[node] = level = max((ready[x] for x in inputs), default=0)
            if node.op == "get_attr" or node in self.weights:
                fixed.add(node)
            elif node.op == "placeholder":
                levels[node] = 0
            elif node.target is operator.getitem and inputs[0] in levels:
                levels[node] = level
            elif node in self.reasons:
                level = max(level, last_effect) if has_effect(node) else level
                ready[node] = levels[node] = level + level % 2
                last_effect = levels[node] if has_effect(node) else last_effect
            elif self.is_fixed(node, fixed):
                fixed.add(node)
            elif not (is_view(node) or node.target is operator.getitem):
                ready[node] = levels[node] = level | 1
        return levels

    def is_fixed(self, node: Node, fixed: set[Node]) -> bool:
        if node.target is aten.sym_size.int:
            return True
        # A node with no users is a check. One that binds a symbol must be the only one to do so.
        is_pure = bool(node.users) and not has_effect(node) and not node.meta.get("unbacked_bindings")
        is_pure &= not isinstance(node.target, torch._ops.HigherOrderOperator)
        is_result = is_work(node) and any(user.op == "output" for user in node.users)
        return is_pure and not is_result and all(x in fixed for x in node.all_input_nodes)

    def collect(self, level: int, levels: dict[Node, int]) -> Piece:
        own = {node for node in levels if levels[node] == level}

        def belongs(node: Node) -> bool:
            if node.target is aten.sym_size.int:
                return self.ready[node] == level
            return node in own or (node not in levels and node not in self.weights)

        reached = ancestors(own, belongs)
        inputs = [node for node in self.nodes if node in reached and not belongs(node)]
        known = {solved_by(size) for node in inputs for size in sizes_of(node)}
        needed = {symbol for node in reached for symbol in symbols_of(node)} - known
        inputs += [node for symbol, node in self.sources.items() if symbol in needed and not belongs(node)]
        return Piece(level, [node for node in self.nodes if node in reached and belongs(node)], inputs)

    def blocked_nodes(self, engines: list[Piece], levels: dict[Node, int]) -> dict[Node, str]:
        """The nodes that need something from outside their engine which no engine takes as an input."""
        blocked = {}
        for piece in engines:
            barred = {node for node in piece.inputs if not can_enter_engine(node)}
            for node in piece.nodes:
                if needs := barred.intersection(node.all_input_nodes):
                    blocked[node] = f"it takes {needs.pop().name}, which is neither a tensor nor a size"
        return blocked


def ancestors(nodes: Iterable[Node], through: Callable[[Node], bool]) -> set[Node]:
    """The nodes, and all that they take, following only the inputs of those that pass `through`."""
    reached, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += node.all_input_nodes if through(node) else ()
    return reached
