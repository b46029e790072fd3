"""A model that runs partly in engines and partly in PyTorch."""

import copy
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.export.passes import move_to_device_pass

from ..core import arrays
from ..core.layouts import InputLayouts, shared_memory
from ..core.signature import Signature, as_shape
from ..errors import FallbackWarning, InputError, UnsupportedError
from ..streaming import shares_of
from . import report
from .attributes import StandsIn
from .build import build_engine
from .coverage import Rules, is_plain, leave_whole, lower, writes
from .program import input_layouts, unsupported_nodes
from .quantization.subclasses import plain_weights
from .split import Split

_CHECKED_SHAPES = 256


def on_device(program: Any, device: Any) -> Any:
    """The program, moved if need be so that PyTorch's part of it runs where the engines do."""
    values = [node.meta.get("val") for node in program.graph.nodes]
    places = {value.device for value in values if isinstance(value, torch.Tensor)}
    if device is None or device == "cuda-emulated":
        return program
    wanted = torch.device(device)
    if wanted.type == "cuda" and any(p.type == "cuda" and wanted.index in (None, p.index) for p in places):
        return program
    if wanted.type == "cuda" and wanted.index is None:
        wanted = torch.device("cuda", torch.cuda.current_device())
    if places <= {wanted}:
        return program
    moved = copy.deepcopy(program)
    for node, original in zip(moved.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # copying renames one that is called "input"
    return move_to_device_pass(moved, wanted)


def signature_of(program: Any) -> Signature:
    """Flattens calls to the values of the arguments that are not constants, and nests flat results."""

    def port(argument: Any) -> dict[str, Any]:
        if isinstance(argument, ConstantArgument):
            return {"name": argument.name, "kind": "constant", "value": argument.value}
        return {"name": argument.name, "kind": "tensor"}

    graph, call = program.graph_signature, program.module_call_graph[0].signature
    described = {
        "inputs": [port(spec.arg) for spec in graph.input_specs if spec.kind == InputKind.USER_INPUT],
        "outputs": [{"kind": "tensor"} for spec in graph.output_specs if spec.kind == OutputKind.USER_OUTPUT],
        "argument_names": call.forward_arg_names,
    }
    return Signature(described, (call.in_spec, call.out_spec))


class _ArgumentChecker:
    """Refuses a bad call before any piece has run, in the model's own terms."""

    _last: Any = None  # the types that passed last

    def __init__(self, split: Split, arguments: Sequence[Any]) -> None:
        self._shapes = build_engine(split.shape_checker(), device="cpu")
        values = [node.meta["val"] for node in arguments]
        self._names = [split.specs[node].arg.name for node in arguments]
        self._kinds = [(x.dtype, x.device) if isinstance(x, torch.Tensor) else None for x in values]
        self._passed: set[Any] = set()

    @property
    def names(self) -> list[str]:
        return self._names

    def check(self, values: Sequence[Any]) -> None:
        arrays.refuse_gradients(values, self._names)
        key = tuple(
            [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else repr(x) for x in values]
        )
        if key == self._last:
            return
        # As text, which does not count towards a pass of the garbage collector.
        if (text := repr(key)) not in self._passed:
            self._shapes.prepare(*map(self._shape_of, values, self._names, self._kinds))
            if len(self._passed) >= _CHECKED_SHAPES:
                self._passed.clear()
            self._passed.add(text)
        self._last = key

    def record(self, values: Sequence[Any], written: Sequence[int]) -> None:
        """Puts the check into the graph that is being traced."""
        from . import custom_op

        arrays.refuse_gradients(values, self._names)
        for value, name, kind in zip(values, self._names, self._kinds, strict=True):
            self._shape_of(value, name, kind)
        custom_op.check_sizes(self._shapes.engine._runner.name, tuple(written), *values)

    @staticmethod
    def _shape_of(value: Any, name: str, kind: Any) -> Sequence[int]:
        if kind is None:
            return as_shape(name, value).shape
        if not isinstance(value, torch.Tensor):
            raise InputError(f"input '{name}': expected a torch tensor, got {type(value).__name__}")
        if (value.dtype, value.device) != kind:
            raise InputError(
                f"input '{name}': expected {kind[0]} on {kind[1]}, got {value.dtype} on {value.device}"
            )
        return value.shape


class FallbackModule(StandsIn):
    """What kilnrt.compile gives when some operators run in PyTorch. `engines` holds the rest, in order."""

    # A pickle of release 0.1.0 has none of these.
    _layouts: InputLayouts | None = None
    _shared: Set[str] = frozenset()
    written_arguments: Sequence[int] = ()
    _initial: dict[str, tuple[int, torch.Tensor]] | None = (
        None  # the state on the host, by its place in inputs
    )
    _state: Mapping[str, tuple[int, torch.Tensor]] = {}  # in any session but the first

    def __init__(self, split: Split, device: Any, layouts: str = "", **options: Any) -> None:
        """The split program must be on_device already. `options` are build_engine's."""
        super().__init__()
        # Each engine goes where its own tensors are: a model on a GPU may do some work on the CPU.
        options["device"] = device if device == "cuda-emulated" else None
        self.report = report.of_split(split)
        pieces = split.partition.engines
        self._engine_weights = [
            {split.specs[n].target for n in p.inputs if n in split.frozen} for p in pieces
        ]
        budgets = [budget := options.pop("weight_budget", None)] * len(pieces)
        if budget not in (None, "auto"):
            sizes = [sum(split.tensors[name].nbytes for name in names) for names in self._engine_weights]
            budgets = shares_of(budget, sizes)
        self.engines = [
            build_engine(split.program_of(piece), weight_budget=share, **options)
            for piece, share in zip(pieces, budgets, strict=True)
        ]
        self.joined = split.join(self.engines)
        self._signature = signature_of(split.program)

        self._inputs: list[Any] = []  # of `joined`, with gaps for the caller's arguments
        self._gaps, arguments = [], []
        self._weights: dict[str, torch.Tensor] = {}  # those that PyTorch reads
        places = {}
        placeholders = self.joined.graph.find_nodes(op="placeholder")
        changed = {spec.target for spec in split.program.graph_signature.output_specs}
        copies: dict[Any, Any] = {}  # so that weights which share memory still do
        if options.get("share_weights") and not any(map(writes, split.program.graph.nodes)):
            self._shared = {name for name, x in split.tensors.items() if is_plain(x)} - changed

        def own(name: str) -> torch.Tensor:
            weight: torch.Tensor = split.tensors[name].detach()
            if name in self._shared:
                return weight
            return copy.deepcopy(weight, copies) if is_plain(weight) and not self.engines else weight.clone()

        for index, ((node, spec), placeholder) in enumerate(
            zip(split.specs.items(), placeholders, strict=True)
        ):
            value = spec.arg.value if isinstance(spec.arg, ConstantArgument) else None
            if spec.kind == InputKind.USER_INPUT and not isinstance(spec.arg, ConstantArgument):
                self._gaps.append(index)
                arguments.append(node)
            elif spec.target and (placeholder.users or spec.target in changed):
                value = self._weights[spec.target] = own(spec.target)
            self._inputs.append(value)
            places[spec.target or spec.arg.name] = index
        self._checker = _ArgumentChecker(split, arguments)

        outputs = list(enumerate(split.program.graph_signature.output_specs))
        self._results = [index for index, spec in outputs if spec.kind == OutputKind.USER_OUTPUT]
        self._updates = [(places[spec.target], index) for index, spec in outputs if spec.target]
        self.written_arguments = [self._gaps.index(at) for at, _ in self._updates if at in self._gaps]
        self.written_weights = [name for name in self._weights if name in changed]
        if not any(map(writes, split.program.graph.nodes)):
            self._initial = {
                name: (places[name], self._weights[name].to("cpu", copy=True))
                for name in self.written_weights
            }
        self._layouts = InputLayouts.of(layouts, self._checker.names)
        weights = {name: x for name, x in split.tensors.items() if isinstance(x, torch.Tensor)}
        self._types = {name: (x.dtype, x.shape) for name, x in weights.items()}
        self._ties = {name: (x.data_ptr(), x.shape, x.stride()) for name, x in weights.items() if is_plain(x)}
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.run_flat(self._signature.flatten(args, kwargs and self.without_defaults(kwargs)))
        return self._signature.nest([outputs[index] for index in self._results])

    @property
    def warning(self) -> str:
        if not self.engines and len({f.reason for f in self.report.fallbacks}) == 1:
            targets = ", ".join({f.target: None for f in self.report.fallbacks})
            first = self.report.fallbacks[0]
            return f"KilnRT leaves every operator to PyTorch:\n  {targets} at {first.source}: {first.reason}"
        return f"KilnRT leaves these operators to PyTorch:\n{self.report.list_fallbacks()}"

    def check(self, values: Sequence[Any]) -> None:
        """Raises InputError unless the arguments have types and strides that it was built for."""
        self._checker.check(values)
        if self._layouts:
            self._layouts.check(values)

    def _refuse_overlap(self, values: Sequence[Any]) -> None:
        if pair := shared_memory(values, self.written_arguments):
            first, second = (self._checker.names[index] for index in pair)
            how = (
                "has elements with one address" if first == second else f"shares memory with input '{second}'"
            )
            raise InputError(f"input '{first}', which the model changes, {how}: pass a copy")

    def run_flat(self, values: Sequence[Any]) -> Sequence[Any]:
        """All the outputs of the split graph, for the values of the arguments."""
        if arrays.is_traced(values):
            self._checker.record(values, self.written_arguments)
            if self._layouts:
                self._layouts.check(values)
        else:
            self.check(values)
            self._refuse_overlap(values)
        outputs = self.run_joined(self.joined, self.held_inputs(), values)
        if self._layouts:
            self._layouts.apply(values)
        return outputs

    def held_inputs(self) -> list[Any]:
        """The inputs of `joined` in this session, with gaps for the caller's arguments."""
        inputs = list(self._inputs)
        for index, state in self._state.values():
            inputs[index] = state
        return inputs

    def run_joined(self, joined: Any, inputs: list[Any], values: Sequence[Any]) -> Sequence[Any]:
        for index, value in zip(self._gaps, values, strict=True):
            inputs[index] = value
        with torch.no_grad():
            outputs: Sequence[Any] = joined(*inputs)
            for target, source in self._updates:
                inputs[target].copy_(outputs[source])
        return outputs

    @property
    def methods(self) -> dict[str, "FallbackModule"]:
        return {"forward": self}

    def session(self) -> "FallbackModule":
        """The same model on the same weights, with state of its own."""
        if self._initial is None:
            raise UnsupportedError("the model can have no sessions, since it is not known what it writes to")
        other = copy.copy(self)
        other._state = {
            name: (index, torch.empty_like(self._weights[name]).copy_(value))
            for name, (index, value) in self._initial.items()
        }
        return other

    def synchronize(self) -> None:
        for engine in self.engines:
            engine.synchronize()

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        fresh: dict[str, torch.Tensor] = {}
        for name, value in plain_weights(state_dict).items():
            if name not in self._types:
                raise InputError(f"the model has no weight '{name}'")
            value = torch.as_tensor(value)
            if (value.dtype, value.shape) != self._types[name]:
                dtype, shape = self._types[name]
                raise InputError(
                    f"weight '{name}': expected {dtype}{[*shape]}, got {value.dtype}{[*value.shape]}"
                )
            tied = [other for other, place in self._ties.items() if place == self._ties.get(name)]
            fresh |= dict.fromkeys([name, *tied], value)
        for engine, names in zip(self.engines, self._engine_weights, strict=True):
            if shared := names & fresh.keys():
                engine.refit({name: fresh[name] for name in shared})
        for name in self._weights.keys() & fresh.keys():
            self._replace(name, fresh[name].detach())

    def _replace(self, name: str, value: torch.Tensor) -> None:
        old = self._state[name][1] if name in self._state else self._weights[name]
        if self._initial and name in self._initial:
            self._initial[name][1].copy_(value)
        if name not in self._shared:
            old.copy_(value)
        elif value.data_ptr() != old.data_ptr():  # the model's own tensor is not ours to change
            self._weights[name] = torch.empty_like(old).copy_(value)
            self._inputs[:] = [self._weights[name] if x is old else x for x in self._inputs]

    def save(self, path: Any) -> None:
        raise UnsupportedError(
            "a .kiln file runs without PyTorch, but these operators need it:\n"
            f"{self.report.list_fallbacks()}\n"
            'For torch.export.load, save it with output_format="exported_program" and inputs='
        )


def takes(module: Any, values: Sequence[Any]) -> bool:
    """Whether what kilnrt.compile gave was built for the sizes and strides of these tensors and integers."""
    try:
        if isinstance(module, FallbackModule):
            module.check(values)
            return True
        values = [
            arrays.as_pairs(x, "") if isinstance(x, torch.Tensor) and x.is_complex() else x for x in values
        ]
        names = [port["name"] for port in module.info["inputs"]]
        if layouts := InputLayouts.of(module.info["signature"]["input_layouts"], names):
            layouts.check(values)
        module.prepare(*(getattr(x, "shape", (x, 0)) for x in values))
    except InputError:
        return False
    return True


def _lower(program: Any, rules: Rules, device: Any) -> tuple[Any, dict[Any, str], str]:
    """As `lower`, and the layouts that a call must then check."""
    program = on_device(program, device)
    try:
        layouts = input_layouts(program)
        return *lower(program, rules), layouts
    except UnsupportedError as why:
        is_whole = not unsupported_nodes(program) and not rules.reasons(program)
        return program, {} if is_whole else leave_whole(program, why), ""


def explain(program: Any, rules: Rules, device: Any) -> report.Report:
    program, reasons, _ = _lower(program, rules, device)
    return (
        report.of_split(Split(program, reasons, rules.min_block_size))
        if reasons
        else report.of_whole(program)
    )


def build(program: Any, rules: Rules, device: Any, **options: Any) -> FallbackModule | None:
    """The program in pieces, or None if no operator stands in the way."""
    program, reasons, layouts = _lower(program, rules, device)
    if not reasons:
        return None
    module = FallbackModule(Split(program, reasons, rules.min_block_size), device, layouts, **options)
    warnings.warn(module.warning, FallbackWarning, stacklevel=4)
    return module
