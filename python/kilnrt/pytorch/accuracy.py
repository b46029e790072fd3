"""Compares engines with eager PyTorch operator by operator, to find where accuracy is lost."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import InputError
from .coverage import Rules, lower, source_of, target_of
from .fallback import FallbackModule, on_device, signature_of
from .partition import is_view
from .split import Split

# Several times what rounding alone builds up to in a deep model. Float32 allows for TF32.
_TOLERANCES = {"float64": 1e-9, "float32": 2e-3, "float16": 2e-2, "bfloat16": 1e-1}


class Layer(NamedTuple):
    node: str
    target: str
    source: str
    error: float  # the relative L2 distance from eager; infinite where shapes, NaN or infinities differ
    differs: bool


@dataclass(repr=False)
class Comparison:
    """What kilnrt.compare gives. Print it, or read its fields."""

    layers: list[Layer]

    @property
    def first_difference(self) -> Layer | None:
        return next((layer for layer in self.layers if layer.differs), None)

    def __repr__(self) -> str:
        lines = [f"{'!' if x.differs else ' '} {x.error:8.1e}  {x.node} ({x.target})" for x in self.layers]
        if first := self.first_difference:
            lines.append(f"The first to differ is {first.target} at {first.source}, by {first.error:.1e}.")
        else:
            lines.append(f"All {len(self.layers)} results agree with eager PyTorch.")
        return "\n".join(lines)


def _distance(got: torch.Tensor, want: torch.Tensor) -> float:
    if got.shape != want.shape:
        return math.inf
    wide = torch.complex128 if want.is_complex() else torch.float64
    ours, theirs = got.cpu().to(wide), want.cpu().to(wide)
    same = (got.cpu() == want.cpu()) | (ours.isnan() & theirs.isnan())
    if same.all():
        return 0.0
    scale = theirs[theirs.isfinite()].norm().clamp(min=1e-30)
    # Wide integers may differ by less than a float64 can show.
    return float(((ours - theirs)[~same].norm() / scale).nan_to_num(math.inf, math.inf).clamp(min=1e-19))


@torch.no_grad()
def check_agreement(compiled: Any, program: Any, call: Any) -> None:
    """Raises unless the results are as near to the program's as any half precision would be."""
    got, want = (tree_leaves(module(*call[0], **call[1])) for module in (compiled, program.module()))
    tensors = [(x, y) for x, y in zip(got, want, strict=True) if isinstance(y, torch.Tensor)]
    if (error := max((_distance(x, y) for x, y in tensors), default=0)) > max(_TOLERANCES.values()):
        raise InputError(
            f"the refitted engine differs from the program by {error:.1e}: is it of the same model?"
        )


def _eager_values(program: Any, arguments: list[Any]) -> dict[Node, Any]:
    tensors, given = {**program.state_dict, **program.constants}, iter(arguments)

    def value(spec: Any) -> Any:
        if isinstance(spec.arg, ConstantArgument):
            return spec.arg.value
        return next(given) if spec.kind == InputKind.USER_INPUT else tensors[spec.target]

    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    interpreter.run(*map(value, program.graph_signature.input_specs))
    return dict(interpreter.env)


@torch.no_grad()
def compare_layers(
    program: Any,
    call: Any,
    rules: Rules,
    tolerance: float | None,
    device: Any,
    quantize: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Comparison:
    """`call` is the (args, kwargs) to try, and `options` are those of build_engine.

    `quantize` makes the program that the engines run from the one that PyTorch does.
    """
    placed = on_device(program, device)
    if placed is not program:
        call = tree_map_only(torch.Tensor, lambda x: x.to(device), call)
    program, reasons = lower(placed, rules, always_functional=True)
    originals = {node.name: node for node in program.graph.nodes}
    original = program
    if quantize:
        program, reasons = lower(quantize(program), rules)
    calls = [node for node in program.graph.nodes if node.op == "call_function" and not is_view(node)]
    watched = [
        node for node in calls if isinstance(node.meta.get("val"), torch.Tensor) and node.name in originals
    ]
    arguments = list(signature_of(program).flatten(*call))

    module = FallbackModule(Split(program, reasons, rules.min_block_size, watched), device, **options)
    outputs = module.run_flat(tree_map_only(torch.Tensor, torch.clone, arguments))
    eager = _eager_values(original, arguments)

    layers = []
    for node, got in zip(watched, outputs[len(outputs) - len(watched) :], strict=True):
        error = _distance(got, eager[originals[node.name]])
        types = [got.dtype, options["precision"]] if got.dtype == torch.float32 else [got.dtype]
        allowed = max(_TOLERANCES.get(str(dtype).removeprefix("torch."), 0) for dtype in types)
        producer = node.args[0] if node.target is operator.getitem else node
        differs = error > (allowed if tolerance is None else tolerance)
        layers.append(Layer(node.name, target_of(producer), source_of(producer), error, differs))
    return Comparison(layers)
