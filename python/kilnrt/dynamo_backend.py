"""torch.compile(model, backend="kilnrt"). The package's entry point names `backend`.

A graph is built in its first call. Real tensors are at hand then, and a failure reaches the caller
whatever Dynamo's suppress_errors says. What no engine can do, the graph itself does in PyTorch.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from . import compiler
from .core.layouts import shared_memory
from .errors import Error, FallbackWarning, InputError, UnsupportedError
from .pytorch.coverage import source_of, training_operators
from .pytorch.dynamo_graph import (
    Arguments,
    DynamoGraph,
    is_weight,
    lift_tensors,
    placeholders,
    seems_written,
    weight_index,
)
from .pytorch.fallback import FallbackModule, takes
from .pytorch.frozen import FrozenWeights, watcher
from .pytorch.quantization.subclasses import is_quantized
from .settings import show, translate

# More than one is needed only where export assumes more about sizes than Dynamo did.
_MOST_ENGINES = 4

_warned: dict[int, set[str]] = {}  # by Dynamo's number for a frame, whose recompilations say nothing twice


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """`options` are kilnrt.compile's, and `freeze_weights`. A "max-autotune" mode tunes thoroughly."""
    given = {"thorough_tuning": mode.startswith("max-autotune"), **(options or {})}
    try:
        settings = translate(given, also=["freeze_weights", "dryrun"])
    except Error as error:
        return functools.partial(_fail, error)
    # All the graphs of a model then hold one copy of a weight between them, or none.
    settings.setdefault("share_weights", True)
    if settings.get("quantize"):
        if "calibration" in settings:
            return functools.partial(
                _fail, InputError("calibration= needs the whole model: use kilnrt.compile")
            )
        settings.setdefault("freeze_weights", True)
    graph, held = lift_tensors(graph)
    run = _prepare(graph, [*inputs, *held], settings)
    return (lambda *values: run(*values, *held)) if held else run


def _fail(error: Error, *inputs: Any) -> None:
    raise error


class _Fallback:
    """Says once why a graph runs in PyTorch, or raises that if the settings forbid it."""

    def __init__(self, graph: GraphModule, settings: dict[str, Any]) -> None:
        self._graph = graph
        self.is_allowed = not settings.get("require_full_compilation")
        self._has_warned = False
        self._said: set[str] = set()
        if (place := torch._guards.CompileContext.current_compile_id()) and place.frame_id is not None:
            if place.frame_compile_id == 0:
                _warned[place.frame_id] = self._said
            self._said = _warned.setdefault(place.frame_id, self._said)

    def warn(self, message: str) -> None:
        if not self._has_warned and message not in self._said:
            warnings.warn(message, FallbackWarning, stacklevel=1)
        self._has_warned = True
        self._said.add(message)

    def explain(self, cause: Exception) -> None:
        if not self.is_allowed:
            raise cause
        if not self._has_warned:
            first = next(filter(_is_from_source, self._graph.graph.nodes), self._graph.graph.output_node())
            self.warn(f"KilnRT leaves the graph that starts at {source_of(first)} to PyTorch: {cause}")

    def run(self, cause: Exception, *inputs: Any) -> Any:
        self.explain(cause)
        return self._graph(*inputs)


def _is_from_source(node: Node) -> bool:
    return node.op != "placeholder" and bool(node.stack_trace)


def _as_refusal(error: Exception) -> Error:
    """It has no traceback, which would keep a call's tensors alive."""
    if isinstance(error, Error):
        return type(error)(*error.args)
    first_line = str(error).strip().partition("\n")[0]
    return UnsupportedError(f"PyTorch cannot export the graph: {type(error).__name__}: {first_line}")


def _prepare(graph: GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    freeze = settings.pop("freeze_weights", None)
    fallback = _Fallback(graph, settings)
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    try:
        _check_tensors(tensors)
        if any(map(is_traceable_wrapper_subclass, tensors)):
            run = _unwrap_subclasses(graph, inputs, settings, freeze)
        else:
            nodes = enumerate(placeholders(graph))
            weights = [index for index, node in nodes if is_weight(node) and not seems_written(node)]
            watchers = {index: watch for index in weights if (watch := watcher(inputs[index], freeze))}
            run = _CompiledGraph(graph, settings, watchers, fallback).run
    except Exception as error:
        return functools.partial(fallback.run, _as_refusal(error))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        warnings.warn(
            "KilnRT only infers, so its results carry no gradient: use torch.no_grad()", stacklevel=1
        )
    return run


def _unwrap_subclasses(
    graph: GraphModule, inputs: Sequence[Any], settings: dict[str, Any], freeze: bool | None
) -> Any:
    """AOTAutograd spells out subclasses such as DTensor as plain tensors and collectives."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def build(plain: GraphModule, _: Any) -> Any:
        # A quantised weight is made of plain tensors, which the engine does best to know.
        known = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        weights = known if any(map(is_quantized, inputs)) else ()
        compiled: list[_CompiledGraph] = []

        def run(*values: Any) -> Any:
            if not compiled:
                watchers = {i: watch for i in weights if (watch := watcher(values[i], freeze))}
                compiled.append(_CompiledGraph(plain, settings, watchers, fallback))
            return compiled[0].run(*values)

        fallback = _Fallback(plain, settings)
        return make_boxed_func(run)

    with torch.no_grad():
        return aot_autograd(fw_compiler=build)(graph, inputs)


def _check_tensors(tensors: Sequence[torch.Tensor]) -> None:
    if torch.is_grad_enabled() and _gradient_was_asked_for(tensors):
        raise InputError(
            "an input needs a gradient, but KilnRT only infers: detach it, or use torch.no_grad()"
        )
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise UnsupportedError("it is called inside forward-mode differentiation or a torch.func transform")
    for x in tensors:
        if x.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"it takes a tensor on device {x.device}")
        is_opaque = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_opaque and not is_traceable_wrapper_subclass(x):
            raise UnsupportedError(f"it takes a {type(x).__name__}, which has operators of its own")


def _gradient_was_asked_for(tensors: Sequence[torch.Tensor]) -> bool:
    """Parameters need gradients by default. Any other leaf does because the program said so."""
    leaves = [x for x in tensors if x.requires_grad and x.is_leaf]
    pending: list[Any] = [x.grad_fn for x in tensors]
    seen = set()
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            leaves += [step.variable] if step.name() == "torch::autograd::AccumulateGrad" else []
    return not all(isinstance(x, torch.nn.Parameter) for x in leaves)


class _Variant:
    """What kilnrt.compile gave for a graph."""

    def __init__(self, module: Any, arguments: Arguments) -> None:
        self.module, self.arguments = module, arguments
        if isinstance(module, FallbackModule):
            written, state = module.written_arguments, module.written_weights
        else:
            written = [index for index, port in enumerate(module.info["inputs"]) if port["updated"]]
            state = [port["name"] for port in module.info["state"]]
        self.written = [arguments.taken[index] for index in written]
        self.state = [index for index in map(weight_index, state) if index is not None]

    def fits(self, inputs: Sequence[Any]) -> bool:
        """Whether the sizes and strides are ones that it was built for. A call checks that first."""
        return takes(self.module, self.arguments.of(inputs))


class _Declined(Exception):
    """The graph itself is to serve this call."""

    def __init__(self, cause: Exception | None, is_doubtful: bool = False) -> None:
        self.cause = cause  # none in a dry run
        self.is_doubtful = is_doubtful  # the call may be at fault, and fail in PyTorch too


class _CompiledGraph:
    """Dynamo's guards decide which calls come here. They do not cover values, or where memory lies."""

    def __init__(
        self, graph: GraphModule, settings: dict[str, Any], watchers: dict[int, Any], fallback: _Fallback
    ) -> None:
        self._original, self._graph = graph, DynamoGraph(graph)
        self._settings, self._fallback = dict(settings), fallback
        self._dryrun = self._settings.pop("dryrun", False)
        self._frozen = FrozenWeights({i: watch for i, watch in watchers.items() if i in self._graph.used})
        self._variants: list[_Variant] = []
        self._can_build = True
        self._refusal: Exception | None = None  # why not
        self._lock = threading.Lock()

    def run(self, *inputs: Any) -> Any:
        try:
            with torch.no_grad():
                body = self._run_body(inputs)  # a build may replace the tail
                results = self._graph.tail(*inputs, body)
        except _Declined as declined:
            cause, is_doubtful = declined.cause, declined.is_doubtful
        else:
            self._graph.set_modes()
            return results
        if cause is None:
            return self._original(*inputs)
        if not is_doubtful:
            return self._fallback.run(cause, *inputs)
        try:
            results = self._original(*inputs)
        except Exception as error:
            raise cause from error
        self._fallback.explain(cause)
        return results

    def _run_body(self, inputs: Sequence[Any]) -> Any:
        unfit: dict[_Variant, InputError] = {}
        while True:
            variant = self._next_variant(inputs, unfit)
            try:
                return variant.module(*variant.arguments.of(inputs))
            except InputError as error:
                self._check_sharing(variant, inputs)
                if not variant.fits(inputs):
                    unfit[variant] = error
                elif variant.written or not all(getattr(x, "is_cpu", True) for x in inputs):
                    raise  # it cannot be done twice, or may be an earlier call's
                else:
                    raise _Declined(error, is_doubtful=True) from None

    def _check_sharing(self, variant: _Variant, inputs: Sequence[Any]) -> None:
        used = [x if index in self._graph.used else None for index, x in enumerate(inputs)]
        if pair := shared_memory(used, variant.written):
            first, second = (placeholders(self._original)[index].name for index in pair)
            how = "has elements with one address" if first == second else f"shares memory with {second}"
            raise _Declined(InputError(f"it writes to input {first}, which {how}")) from None

    def _next_variant(self, inputs: Sequence[Any], unfit: dict[_Variant, InputError]) -> _Variant:
        with self._lock:
            while True:
                written = self._variants[0].written if self._variants else ()
                if stale := self._frozen.stale(inputs, written):
                    self._frozen.thaw(stale)
                    self._variants.clear()
                    self._can_build = True
                for variant in self._variants:
                    if variant not in unfit:
                        return variant
                if self._can_build and len(self._variants) == _MOST_ENGINES:
                    self._can_build, self._refusal = False, _as_refusal(list(unfit.values())[-1])
                if not self._can_build:
                    raise _Declined(self._refusal)
                self._add_variant(inputs)

    def _add_variant(self, inputs: Sequence[Any]) -> None:
        try:
            variant = self._build(inputs)
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not self._fallback.is_allowed:
                raise _as_refusal(error) from error
            _check_settings(self._settings, inputs)
            variant, self._refusal = None, _as_refusal(error)
        if variant is None:
            self._can_build = False
            if not self._variants:
                self._frozen = FrozenWeights({})
        elif variant.state:
            self._frozen.thaw(variant.state)
        else:
            self._frozen.record(inputs)
            self._variants.append(variant)

    def _build(self, inputs: Sequence[Any]) -> _Variant | None:
        """None if the graph itself serves as well."""
        program, arguments = self._graph.export(inputs, self._frozen.watchers)
        if self._dryrun:
            show(compiler.explain(program, **self._settings), self._dryrun)
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            module = compiler.compile(program, **self._settings)
        if isinstance(module, FallbackModule):
            self._fallback.warn(module.warning)
            if not module.engines:
                return None
        variant = _Variant(module, arguments)
        if not variant.state and not (isinstance(module, FallbackModule) and _may_have_effects(program)):
            self._graph.learn_layouts(inputs, variant.written)
        if not variant.state and (training := training_operators(program)):
            warnings.warn(f"the model is in training mode, for {training}: call model.eval()", stacklevel=1)
        return variant


def _may_have_effects(program: Any) -> bool:
    """Beyond its writes and its random numbers."""
    targets = [node.target for node in program.graph.nodes if hasattr(node.target, "namespace")]
    return any(target.namespace != "aten" or target is torch.ops.aten._print.default for target in targets)


def _check_settings(settings: dict[str, Any], inputs: Sequence[Any]) -> None:
    """Raises if they would fail for any graph, which is the caller's to mend."""
    device = next((x.device for x in inputs if isinstance(x, torch.Tensor)), None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        compiler.compile(torch.nn.Identity().eval(), [torch.zeros(1, device=device)], **settings)
