"""From an ExportedProgram to an engine."""

import contextlib
import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ..core import arrays, native
from ..core.calls import Placement
from ..core.session import Origin, Session
from ..engine import Engine
from ..errors import InputError, UnsupportedError
from ..inputs import Input
from ..progress import GRAPHS, logger, stage
from ..streaming import automatic_budget
from .foreign.nodes import building_for
from .module import CompiledModule
from .program import NativeProgram, decompose, read, refusal, unsupported_nodes


def build_engine(program: Any, *, examples: Any = None, **options: Any) -> Any:
    """Compiles an ExportedProgram whole, or raises UnsupportedError.

    `examples` are the (args, kwargs) that it was exported from, with their kilnrt.Inputs.
    """
    return build_methods({"forward": program}, {"forward": examples}, **options)


def build_methods(
    programs: Mapping[str, Any],
    examples: Mapping[str, Any],
    *,
    device: Any = None,
    precision: Any = None,
    allow_tf32: bool = True,
    thorough_tuning: bool = False,
    share_weights: bool = False,
    weight_budget: Any = None,
) -> Any:
    """As build_engine, with a method for each program."""
    names = native.array(ctypes.c_char_p, [native.encode(name, "method") for name in programs])
    leaves = {name: tree_leaves(examples[name] or ()) for name in programs}
    devices, origins = {}, {}
    for name, program in programs.items():
        devices[name], placement = _placement(program, device, leaves[name])
        origins[name] = Origin(placement, (program.call_spec.in_spec, program.call_spec.out_spec))
    named = set(devices.values()) - {None}
    if len(named) > 1:
        raise InputError(f"the methods must be on one device, but they are on these: {devices}")
    device = next(iter(named), None)
    if weight_budget == "auto":
        weight_budget = None if share_weights else automatic_budget(device)
    options = native.options(
        device,
        None if precision in ("float32", torch.float32) else precision,
        tf32_matmul=allow_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        tf32_convolution=allow_tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32",
        thorough_tuning=thorough_tuning,
        threads=torch.get_num_threads(),
        share_weights=share_weights,
        weight_budget=weight_budget,
    )

    def build(*read: NativeProgram) -> native.Handle:
        kept = [each.storages for each in read] if share_weights else None
        handles = native.array(ctypes.c_void_p, [each.value for each in read])
        return native.Handle(
            native.library.kilnrt_build_methods, names, handles, len(read), options, kept=kept
        )

    with stage("building the engine"), building_for(device):
        engine = Engine(Session.first(_with_native([*programs.values()], build), origins.__getitem__))
        for name, method in engine.methods.items():
            _tune(method, leaves[name] or tree_leaves(programs[name].example_inputs))
            _log(name, method)
    return CompiledModule(engine)


def _log(name: str, method: Engine) -> None:
    logger.debug("%s is %s, with %d steps", name, method, len(method.info["steps"]))
    for what in ("network", "optimized", "plan") if logger.isEnabledFor(GRAPHS) else ():
        logger.log(GRAPHS, "%s of %s:\n%s", what, name, method.describe(what))


def with_native_program(program: Any, work: Callable[[Any], Any]) -> Any:
    """Calls `work` on the kilnrt_program, and once more after decomposing any operators with no converter."""
    return _with_native([program], work)


def _with_native(programs: Sequence[Any], work: Callable[..., Any]) -> Any:
    def build(sources: Sequence[Any]) -> Any:
        with contextlib.ExitStack() as stack:
            return work(*[stack.enter_context(read(source)) for source in sources])

    try:
        return build(programs)
    except UnsupportedError:
        decomposed = [_decomposed(program) for program in programs]
        if not any(decomposed):
            raise
    return build([new or old for new, old in zip(decomposed, programs, strict=True)])


def _decomposed(program: Any) -> Any:
    """None if there is no need, or no hope."""
    refused = unsupported_nodes(program)
    if (decomposed := decompose(program, refused)) and (remaining := unsupported_nodes(decomposed)):
        raise refusal(refused, decomposed, remaining) from None
    return decomposed


def _placement(program: Any, device: Any, leaves: list[Any]) -> tuple[str | None, Placement]:
    """The device to build for, or None for the best one, and how the engine is to treat the CPU's tensors."""

    def devices(nodes: Any) -> list[Any]:
        values = [node.meta.get("val") for node in nodes if isinstance(node, torch.fx.Node)]
        return [value.device if isinstance(value, torch.Tensor) else None for value in values]

    gpu = next((d for d in devices(program.graph.nodes) if d is not None and d.type == "cuda"), None)
    device = gpu if gpu and str(device) == "cuda" else arrays.device_named(device)
    if gpu is not None:
        users = set(program.graph_signature.user_inputs)
        inputs = devices(node for node in program.graph.find_nodes(op="placeholder") if node.name in users)
        returned = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
        outputs = devices(node for node, spec in returned if spec.kind.name == "USER_OUTPUT")
        on_host = frozenset(index for index, d in enumerate(outputs) if d is not None and d.type == "cpu")
        return str(device or gpu), Placement(True, torch.device("cpu") in inputs, on_host)
    has_tensors = program.state_dict or any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    if device is None and any(isinstance(leaf, Input) for leaf in leaves) and not has_tensors:
        return None, Placement(gives_torch=True, takes_host=True)
    return str(device or "cpu"), Placement(gives_torch=True)


def _tune(engine: Engine, leaves: list[Any]) -> None:
    """An engine with fixed shapes has tuned itself. Any other is tuned for its examples, and each profile."""
    choices = [
        leaf.opt_shapes if isinstance(leaf, Input) else [leaf.shape]
        for leaf in leaves
        if hasattr(leaf, "shape") or isinstance(leaf, Input)
    ]
    if any(port["min_shape"] != port["max_shape"] for port in engine.info["inputs"]):
        for index in range(max(map(len, choices), default=0)):
            # Without a full set of shapes that fits, the first call tunes.
            with contextlib.suppress(InputError):
                engine.prepare(*(shapes[index % len(shapes)] for shapes in choices))
