"""kilnrt.compile: export the model, then build its engine."""

import contextlib
import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from .errors import InputError, UnsupportedError
from .inputs import arguments_of
from .progress import stage


def compile(
    model: Any,
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: Any = None,
    precision: Any = None,
    float32_ops: Collection[Any] = (),
    float32_nodes: Collection[str] = (),
    float32_above: float | None = None,
    quantize: str | None = None,
    calibration: Any = None,
    require_full_compilation: bool = False,
    torch_executed_ops: Collection[Any] = (),
    torch_executed_modules: Collection[Any] = (),
    min_block_size: int = 1,
    allow_tf32: bool = True,
    thorough_tuning: bool = False,
    share_weights: bool = False,
    weight_budget: int | str | None = None,
) -> Any:
    """Compiles an nn.Module, or an ExportedProgram, into a module that is called in the same way.

    `inputs` and `kwarg_inputs` hold example tensors or kilnrt.Input, and `dynamic_shapes` is as for
    torch.export. `device` is by default where the inputs are. `precision`, "float16" or "bfloat16",
    lowers the arithmetic of a float32 model. The engine has its own copy of the weights, unless
    `share_weights` lets it read the model's in place: they must then not change, but for a refit. With a
    `weight_budget`, in bytes or "auto", a GPU keeps only that much, and streams the rest from the host.

    Whatever the precision, these stay in float32: `float32_ops`; nodes whose name or module path matches a
    pattern in `float32_nodes`; and those that meet a number beyond `float32_above`, on the arguments that
    `calibration` lists or else on the example.

    `quantize`, "fp8", "int8" or "int4", quantises the large linear layers of a copy. With `calibration`, a
    list of arguments, "int8" covers activations and convolutions too, and "int4" loses less.

    A dict of models gives one engine with those `methods`, which hold weights and state of one name once.
    `inputs`, `kwarg_inputs` and `dynamic_shapes` are then dicts too, and no operator may need PyTorch.

    Operators with no converter, those in `torch_executed_ops` and those inside the module classes in
    `torch_executed_modules` run in PyTorch, as do fewer than `min_block_size` operators between them.
    `require_full_compilation` refuses that. `allow_tf32=False` overrules PyTorch's TF32 flags.
    """
    from .pytorch import fallback
    from .pytorch.build import build_engine, build_methods
    from .pytorch.coverage import Rules
    from .pytorch.float32 import kept_in_float32
    from .pytorch.quantization.schemes import quantized

    rules = Rules(torch_executed_ops, torch_executed_modules, min_block_size)
    options = {
        "precision": precision,
        "allow_tf32": allow_tf32,
        "thorough_tuning": thorough_tuning,
        "share_weights": share_weights,
        "weight_budget": weight_budget,
    }
    float32 = float32_ops, float32_nodes, float32_above
    with stage("compiling"), contextlib.ExitStack() as marks:
        if isinstance(model, Mapping):
            given = _by_method(model, inputs=inputs, kwarg_inputs=kwarg_inputs, dynamic_shapes=dynamic_shapes)
            (samples,) = _by_method(model, calibration=calibration)
            programs, examples = {}, {}
            for name, method in model.items():
                programs[name], examples[name] = _export(method, *(each.get(name) for each in given))
                rules.refuse_any(programs[name])
                marks.enter_context(
                    kept_in_float32(programs[name], examples[name], *float32, samples.get(name))
                )
            programs = quantized(programs, quantize, samples, device)
            return build_methods(programs, examples, device=device, **options)

        program, example = _export(model, inputs, kwarg_inputs, dynamic_shapes)
        real = example or (arguments_of(inputs, kwarg_inputs) if inputs is not None or kwarg_inputs else None)
        marks.enter_context(kept_in_float32(program, real, *float32, calibration))
        program = quantized({"": program}, quantize, {"": calibration}, device)[""]
        try:
            rules.refuse_any(program)
            module = build_engine(program, device=device, examples=example, **options)
        except UnsupportedError:
            if (
                require_full_compilation
                or (module := fallback.build(program, rules, device, **options)) is None
            ):
                raise
    if example is not None:
        module.stand_in_for(model, *example)
    return module


def _by_method(methods: Mapping[str, Any], **arguments: Any) -> list[Mapping[str, Any]]:
    if not methods:
        raise InputError("an engine needs one method at least, but the dict is empty")
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, Mapping) and value.keys() <= methods.keys()):
            raise InputError(f"{name} must be a dict whose keys are among the methods {list(methods)}")
    return [value or {} for value in arguments.values()]


def _export(model: Any, inputs: Any, kwarg_inputs: Any, dynamic_shapes: Any) -> tuple[Any, Any]:
    """The program, and the (args, kwargs) that it was exported from here, if it was."""
    from .pytorch.tracing import export

    program = export(model, inputs, kwarg_inputs, dynamic_shapes)
    if program is model:
        return program, None
    check_mode(model, program, stacklevel=5)
    return program, arguments_of(inputs, kwarg_inputs)


def check_mode(model: Any, program: Any, stacklevel: int = 4) -> None:
    from .pytorch.coverage import training_operators

    if not any(module.training for module in model.modules()):
        return
    advice = "the model is in training mode, but KilnRT only infers: call model.eval() first"
    if training := training_operators(program):
        raise UnsupportedError(f"{advice}. If {training} should act as in training, pass an ExportedProgram")
    warnings.warn(advice, stacklevel=stacklevel)


def _prepare(model: Any, inputs: Any, settings: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The program, the fallback rules and all of compile's arguments by name."""
    from .pytorch.coverage import Rules
    from .pytorch.quantization.subclasses import with_plain_weights
    from .pytorch.tracing import export

    bound = inspect.signature(compile).bind(model, inputs, **settings)
    bound.apply_defaults()
    given = bound.arguments
    rules = Rules(given["torch_executed_ops"], given["torch_executed_modules"], given["min_block_size"])
    program = export(model, inputs, given["kwarg_inputs"], given["dynamic_shapes"])
    return with_plain_weights(program), rules, given


def quantized_program(model: Any, inputs: Any = None, **settings: Any) -> Any:
    """The ExportedProgram that compile builds with the same `quantize` and `calibration`."""
    program, _, given = _prepare(model, inputs, settings)
    return _quantized(program, given)


def _quantized(program: Any, given: dict[str, Any]) -> Any:
    from .pytorch.quantization.schemes import quantized

    return quantized({"": program}, given["quantize"], {"": given["calibration"]}, given["device"])[""]


def explain(model: Any, inputs: Any = None, **settings: Any) -> Any:
    """A printable report of what compile would do with the same arguments. Nothing is built."""
    from .pytorch import fallback

    program, rules, given = _prepare(model, inputs, settings)
    return fallback.explain(_quantized(program, given), rules, given["device"])


def compare(model: Any, inputs: Any = None, *, tolerance: float | None = None, **settings: Any) -> Any:
    """A printable comparison of each operator's result with eager PyTorch's, on the given inputs.

    `settings` are compile's. `tolerance` is a relative L2 distance; its default depends on the dtype.
    With `quantize`, PyTorch runs the original model, so this shows where quantising loses accuracy.
    """
    from .pytorch import accuracy
    from .pytorch.float32 import kept_in_float32
    from .pytorch.quantization.schemes import TOLERANCES

    program, rules, given = _prepare(model, inputs, settings)
    call = arguments_of(inputs, given["kwarg_inputs"])
    if call == ((), {}):
        call = program.example_inputs or call
    options = {name: given[name] for name in ("precision", "allow_tf32", "thorough_tuning")}
    if given["quantize"] is not None:
        options["quantize"] = lambda pure: _quantized(pure, given)
        tolerance = TOLERANCES.get(given["quantize"]) if tolerance is None else tolerance
    float32 = (given[name] for name in ("float32_ops", "float32_nodes", "float32_above", "calibration"))
    with kept_in_float32(program, call, *float32):
        return accuracy.compare_layers(program, call, rules, tolerance, given["device"], **options)
