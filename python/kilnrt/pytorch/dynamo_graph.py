"""From the graph that Dynamo hands over to an ExportedProgram."""

import contextlib
import copy
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from ..errors import UnsupportedError
from .aliases import name_of, peel_aliases, traced
from .modes import RESHAPE_IN_PLACE, modes_restored
from .split import order_of
from .tracing import export

_LOWEST_INTEGER = -(2**24)  # where Dynamo knows no bound
_LARGEST_BOUND = 2**62
_LONGEST_CONSTANT = 256


def placeholders(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _varies(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and not value.node.expr.is_number


def _bounds(value: torch.SymInt) -> tuple[int | None, int | None]:
    """What Dynamo's guards allow."""
    bounds = value.node.shape_env.bound_sympy(value.node.expr)
    low, high = (int(end) if abs(end) < _LARGEST_BOUND else None for end in (bounds.lower, bounds.upper))
    return low, high


def _dynamic_axes(value: Any) -> list[int]:
    sizes = value.shape if isinstance(value, torch.Tensor) else ()
    return [axis for axis, size in enumerate(sizes) if _varies(size)]


def is_weight(node: Node) -> bool:
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (is_static or isinstance(traced(node), torch.nn.Parameter)) and not _dynamic_axes(traced(node))


def seems_written(node: Node) -> bool:
    """Some writes leave no trace here, such as those to running statistics."""
    return not traced(node).is_inference() and traced(node)._version > 0


def _after_inputs(module: GraphModule) -> Any:
    return module.graph.inserting_before(next(n for n in module.graph.nodes if n.op != "placeholder"))


def _read_sizes_from_tensors(module: GraphModule) -> None:
    """Dynamo passes each dynamic size as an integer too. Export would take the two to be unrelated."""
    inputs = placeholders(module)
    sources = {
        traced(n).shape[axis].node.expr: (n, axis) for n in inputs for axis in _dynamic_axes(traced(n))
    }
    with _after_inputs(module):
        for node in inputs:
            if isinstance(traced(node), torch.SymInt) and (source := sources.get(traced(node).node.expr)):
                node.replace_all_uses_with(module.graph.call_method("size", source))


def _enter_autocast(*arguments: Any) -> Any:
    region = torch.autocast(*arguments)
    region.__enter__()
    return region


def _exit_autocast(region: Any) -> None:
    region.__exit__(None, None, None)


def _call_region(region: GraphModule, *arguments: Any, **_: Any) -> Any:
    return region(*arguments)


def _xor(a: Any, b: Any) -> Any:
    """Export allows the other bitwise operators on sizes."""
    return (a | b) - (a & b) if {type(a), type(b)} <= {int, torch.SymInt} else a ^ b


def _nothing(*_: Any) -> None:
    return None


# What export gets in place of Dynamo's own functions of these names.
_STAND_INS = {
    # It records these two without acting on them, and so traces wrong dtypes.
    "_enter_autocast": _enter_autocast,
    "_exit_autocast": _exit_autocast,
    "_get_data_attr": torch.detach,
    "_enter_inference_mode": _nothing,
    "_exit_inference_mode": _nothing,
    "tag_activation_checkpoint": _call_region,
    "xor": _xor,
}


def _sets_mode(node: Node) -> bool:
    is_constant = node.op == "call_function" and not (node.users or node.all_input_nodes or node.kwargs)
    return is_constant and name_of(node).lstrip("_").startswith("set_")


def _spell_out(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if not isinstance(data, list | tuple):
        return torch.full((), data, dtype=dtype, device=device)
    return torch.stack([_spell_out(item, dtype, device) for item in data])


def _spell_out_constants(module: GraphModule) -> None:
    """Export leaves a constant of a branch or a loop where it can be neither saved nor traced again."""
    for node in module.graph.nodes:
        if node.target is torch.tensor and node.args and not node.all_input_nodes:
            value = traced(node)
            if 0 < value.numel() <= _LONGEST_CONSTANT:
                node.target, node.args, node.kwargs = (
                    _spell_out,
                    (node.args[0], value.dtype, value.device),
                    {},
                )


def _copy_for_export(module: GraphModule, is_nested: bool = False) -> GraphModule:
    result = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in list(result.named_children()):
        if isinstance(child, GraphModule):
            setattr(result, name, _copy_for_export(child, is_nested=True))
    for node in result.graph.nodes:
        node.target = _STAND_INS.get(name_of(node), node.target)
    if is_nested:
        _spell_out_constants(result)
    result.recompile()
    return result


def _call_with(module: torch.nn.Module, tensors: dict[str, Any], args: Any, kwargs: Any) -> Any:
    return torch.func.functional_call(module, dict(tensors), args, dict(kwargs), tie_weights=False)


def lift_tensors(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """Makes further inputs of the tensors that the graph holds itself, since they too can change."""
    if not [*module.parameters(), *module.buffers()]:
        return module, []
    module = GraphModule(module, copy.deepcopy(module.graph))
    graph = module.graph
    lifted: dict[torch.Tensor, Node] = {}

    def input_for(tensor: torch.Tensor, example: Any) -> Node:
        if tensor not in lifted:
            with _after_inputs(module):
                node = lifted[tensor] = graph.placeholder(f"held_{len(lifted)}")
            node.meta.update(example_value=example, tensor_dict={"_dynamo_static_input_type": "guarded"})
        return lifted[tensor]

    for node in [node for node in graph.nodes if node.op in ("get_attr", "call_module")]:
        held = operator.attrgetter(node.target)(module)
        if isinstance(held, torch.Tensor):
            node.replace_all_uses_with(input_for(held, held if traced(node) is None else traced(node)))
            graph.erase_node(node)
        elif node.op == "call_module" and (named := [*held.named_parameters(), *held.named_buffers()]):
            tensors = {name: input_for(x, torch.empty_like(x, device="meta")) for name, x in named}
            with graph.inserting_before(node):
                arguments = graph.get_attr(node.target), tensors, node.args, node.kwargs
            node.op, node.target, node.args, node.kwargs = "call_function", _call_with, arguments, {}
    module.recompile()
    return module, list(lifted)


def _bind(module: GraphModule, fixed: dict[int, Any], shifts: dict[int, int]) -> GraphModule:
    """The graph without the inputs in `fixed`: tensors become its weights, and the rest constants."""
    bound = GraphModule(module, copy.deepcopy(module.graph))
    graph, inputs = bound.graph, placeholders(bound)
    users = {user for index in (*fixed, *shifts) for user in inputs[index].users}
    with _after_inputs(bound):
        values = {inputs[i]: graph.call_method("__sub__", (inputs[i], shift)) for i, shift in shifts.items()}
        for index, value in fixed.items():
            if isinstance(value, torch.Tensor):
                bound.register_buffer(f"weight_{index}", _plain(value))
                value = graph.get_attr(f"weight_{index}")
            values[inputs[index]] = value
    for user in users:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: values.get(node, node))
    for index in fixed:
        graph.erase_node(inputs[index])
    bound.recompile()
    return bound.eval()


def weight_index(name: str) -> int | None:
    """The input that a weight of an exported graph came from, unless it is a constant of the graph's."""
    return int(name.removeprefix("weight_")) if name.startswith("weight_") else None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """The graph already holds what a subclass's __torch_function__ does."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


class Arguments(NamedTuple):
    """How the graph's inputs become a program's arguments."""

    taken: list[int]
    shifts: dict[int, int]  # added to integers, since export can leave dynamic only one of 2 or more

    def of(self, inputs: Sequence[Any]) -> list[Any]:
        if not self.shifts:
            return [inputs[i] for i in self.taken]
        return [inputs[i] + self.shifts[i] if i in self.shifts else inputs[i] for i in self.taken]


class DynamoGraph:
    """A body to export, and a `tail` that takes the inputs and then the body's results."""

    def __init__(self, graph: GraphModule) -> None:
        body, self.tail = peel_aliases(graph)
        self._whole, self._eager_body = graph, body
        self._body = _copy_for_export(body)
        _read_sizes_from_tensors(self._body)
        self._traced = {i: traced(node) for i, node in enumerate(placeholders(self._body)) if node.users}
        self.used = self._traced.keys()
        self._settings = [(node.target, node.args) for node in graph.graph.nodes if _sets_mode(node)]

    def learn_layouts(self, inputs: Sequence[Any], written: Collection[int]) -> None:
        """Runs the body in PyTorch, without its effects: after some operators, tracing is wrong about the
        strides that come of a tensor that is not row-major."""
        ends = [*placeholders(self._eager_body), *self._eager_body.graph.output_node().all_input_nodes]
        reshapes = any(name_of(node) in RESHAPE_IN_PLACE for node in self._eager_body.graph.nodes)
        if not reshapes and any(order_of(traced(node)) for node in ends):
            copies = [x.clone() if index in written else x for index, x in enumerate(inputs)]
            gpus = {traced(node).device for node in ends if getattr(traced(node), "is_cuda", False)}
            # A bad index is for the engine's own call to report.
            with contextlib.suppress(IndexError, RuntimeError), modes_restored(), torch.random.fork_rng(gpus):
                self.tail = peel_aliases(self._whole, self._eager_body(*copies))[1]

    def set_modes(self) -> None:
        """Leaves PyTorch's switches, such as the one for gradients, as the graph would have."""
        for function, arguments in self._settings:
            function(*arguments)

    def export(self, inputs: Sequence[Any], frozen: Collection[int]) -> tuple[Any, Arguments]:
        """A program for all the sizes that Dynamo's guards allow, with the `frozen` inputs as weights."""
        automatic = torch.export.Dim.AUTO
        shapes: dict[int, Any] = {}
        shifts = {}
        for index, value in self._traced.items():
            if isinstance(inputs[index], torch.Tensor):
                if index not in frozen:
                    highs = {axis: _bounds(value.shape[axis])[1] for axis in _dynamic_axes(value)}
                    shapes[index] = {
                        axis: automatic(max=high and max(high, 3)) for axis, high in highs.items()
                    }
            elif _varies(value):
                if not isinstance(value, torch.SymInt):
                    raise UnsupportedError("the graph takes a float or a bool that may vary")
                shapes[index], (low, _) = automatic, _bounds(value)
                low = min(_LOWEST_INTEGER, inputs[index] * 1024) if low is None else low
                if (low := min(low, inputs[index])) < 2:
                    shifts[index] = 2 - low
        arguments = Arguments(list(shapes), shifts)
        fixed = {i: value if i in self.used else None for i, value in enumerate(inputs) if i not in shapes}
        examples = [_plain(x) if isinstance(x, torch.Tensor) else x for x in arguments.of(inputs)]
        with modes_restored():
            program = export(_bind(self._body, fixed, shifts), examples, None, tuple(shapes.values()) or None)
        return program, arguments
