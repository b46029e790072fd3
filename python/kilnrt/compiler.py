"""kilnrt.compile: export the model, then build its engine."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from . import native
from .calls import Habits
from .engine import Engine
from .errors import InputError, UnsupportedError
from .tracing import Input, arguments_of, export


def compile(
    model: Any,
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: Any = None,
    precision: Any = None,
    require_full_compilation: bool = False,
    torch_executed_ops: Collection[Any] = (),
    torch_executed_modules: Collection[Any] = (),
    min_block_size: int = 1,
    allow_tf32: bool = True,
    thorough_tuning: bool = False,
) -> Any:
    """Compiles an nn.Module, or an ExportedProgram, into a module that is called in the same way.

    `inputs` and `kwarg_inputs` hold example tensors or kilnrt.Input, and `dynamic_shapes` is as for
    torch.export. `device` is by default where the inputs are. `precision`, "float16" or "bfloat16",
    lowers the arithmetic of a float32 model. The engine has its own copy of the weights.

    Operators with no converter, those in `torch_executed_ops` and those inside the module classes in
    `torch_executed_modules` run in PyTorch, as do fewer than `min_block_size` operators between them.
    `require_full_compilation` refuses that. `allow_tf32=False` overrules PyTorch's TF32 flags.
    """
    from . import fallback
    from .coverage import Rules

    rules = Rules(torch_executed_ops, torch_executed_modules, min_block_size)
    program = export(model, inputs, kwarg_inputs, dynamic_shapes)
    examples = None
    if program is not model:
        check_mode(model, program)
        examples = arguments_of(inputs, kwarg_inputs)
    options = {"precision": precision, "allow_tf32": allow_tf32, "thorough_tuning": thorough_tuning}
    try:
        rules.refuse_any(program)
        return build_engine(program, device=device, examples=examples, **options)
    except UnsupportedError as error:
        if require_full_compilation:
            raise
        refusal = error
    if (module := fallback.build(program, rules, device, **options)) is None:
        raise refusal
    return module


def check_mode(model: Any, program: Any) -> None:
    from .coverage import training_operators

    if not any(module.training for module in model.modules()):
        return
    advice = "the model is in training mode, but KilnRT only infers: call model.eval() first"
    if training := training_operators(program):
        raise UnsupportedError(f"{advice}. If {training} should act as in training, pass an ExportedProgram")
    warnings.warn(advice, stacklevel=4)


def _prepare(model: Any, inputs: Any, settings: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The program, the fallback rules and all of compile's arguments by name."""
    from .coverage import Rules

    bound = inspect.signature(compile).bind(model, inputs, **settings)
    bound.apply_defaults()
    given = bound.arguments
    rules = Rules(given["torch_executed_ops"], given["torch_executed_modules"], given["min_block_size"])
    return export(model, inputs, given["kwarg_inputs"], given["dynamic_shapes"]), rules, given


def explain(model: Any, inputs: Any = None, **settings: Any) -> Any:
    """A printable report of what compile would do with the same arguments. Nothing is built."""
    from . import fallback

    program, rules, given = _prepare(model, inputs, settings)
    return fallback.explain(program, rules, given["device"])


def compare(model: Any, inputs: Any = None, *, tolerance: float | None = None, **settings: Any) -> Any:
    """A printable comparison of each operator's result with eager PyTorch's, on the given inputs.

    `settings` are compile's. `tolerance` is a relative L2 distance; its default depends on the dtype.
    """
    from . import accuracy

    program, rules, given = _prepare(model, inputs, settings)
    call = arguments_of(inputs, given["kwarg_inputs"])
    if call == ((), {}):
        call = program.example_inputs or call
    options = {name: given[name] for name in ("precision", "allow_tf32", "thorough_tuning")}
    return accuracy.compare_layers(program, call, rules, tolerance, given["device"], **options)


def build_engine(
    program: Any,
    *,
    device: Any = None,
    precision: Any = None,
    allow_tf32: bool = True,
    thorough_tuning: bool = False,
    examples: Any = None,
) -> Any:
    """Compiles an ExportedProgram whole, or raises UnsupportedError.

    `examples` are the (args, kwargs) that it was exported from, with their kilnrt.Inputs.
    """
    import torch
    from torch.utils._pytree import tree_leaves

    from .module import CompiledModule

    leaves = tree_leaves(examples) if examples else []
    device, habits = _placement(program, device, leaves)
    options = native.options(
        device,
        None if precision in ("float32", torch.float32) else precision,
        tf32_matmul=allow_tf32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
        tf32_convolution=allow_tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32",
        thorough_tuning=thorough_tuning,
        threads=torch.get_num_threads(),
    )
    handle = with_native_program(
        program, lambda read: native.make(native.library.kilnrt_build, read, options)
    )
    engine = Engine(handle, habits, (program.call_spec.in_spec, program.call_spec.out_spec))
    _tune(engine, leaves or tree_leaves(program.example_inputs))
    return CompiledModule(engine)


def with_native_program(program: Any, work: Callable[[int], Any]) -> Any:
    """Calls `work` on the kilnrt_program, and once more after decomposing any operators with no converter."""
    from .program import decompose, read, refusal, unsupported_nodes

    def build(source: Any) -> Any:
        with read(source) as handle:
            return work(handle)

    try:
        return build(program)
    except UnsupportedError:
        refused = unsupported_nodes(program)
        if (decomposed := decompose(program, refused)) is None:
            raise
    if remaining := unsupported_nodes(decomposed):
        raise refusal(refused, decomposed, remaining)
    return build(decomposed)


def _placement(program: Any, device: Any, leaves: list[Any]) -> tuple[str | None, Habits]:
    """The device to build for, or None for the best one, and how the engine is to treat the CPU's tensors."""
    import torch

    def devices(nodes: Any) -> list[Any]:
        values = [node.meta.get("val") for node in nodes if isinstance(node, torch.fx.Node)]
        return [value.device if isinstance(value, torch.Tensor) else None for value in values]

    gpu = next((d for d in devices(program.graph.nodes) if d is not None and d.type == "cuda"), None)
    if isinstance(device, int):
        device = f"cuda:{device}"
    elif str(device) == "cuda" and torch.cuda.is_available():
        device = gpu or f"cuda:{torch.cuda.current_device()}"
    if gpu is not None:
        users = set(program.graph_signature.user_inputs)
        inputs = devices(node for node in program.graph.find_nodes(op="placeholder") if node.name in users)
        returned = zip(program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True)
        outputs = devices(node for node, spec in returned if spec.kind.name == "USER_OUTPUT")
        on_host = frozenset(index for index, d in enumerate(outputs) if d is not None and d.type == "cpu")
        return str(device or gpu), Habits(True, torch.device("cpu") in inputs, on_host)
    has_tensors = program.state_dict or any(isinstance(leaf, torch.Tensor) for leaf in leaves)
    if device is None and any(isinstance(leaf, Input) for leaf in leaves) and not has_tensors:
        return None, Habits(gives_torch=True, takes_host=True)
    return str(device or "cpu"), Habits(gives_torch=True)


def _tune(engine: Engine, leaves: list[Any]) -> None:
    """An engine with fixed shapes has tuned itself. Any other is tuned for its examples."""
    shapes = [leaf.opt_shape if isinstance(leaf, Input) else getattr(leaf, "shape", None) for leaf in leaves]
    if any(port["min_shape"] != port["max_shape"] for port in engine.info["inputs"]):
        # Without a full set of shapes that fits, the first call tunes.
        with contextlib.suppress(InputError):
            engine.prepare(*(shape for shape in shapes if shape is not None))
