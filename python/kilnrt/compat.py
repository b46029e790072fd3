"""Torch-TensorRT's spellings, so that its scripts run after `import kilnrt as torch_tensorrt`.

docs/migration.md says what each setting does. Nothing else in the package knows of them.
"""

import contextlib
import difflib
import functools
import inspect
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import compiler, engine, tracing
from .errors import InputError, UnsupportedError

# They tune TensorRT's builder or runtime, or ask for what is always so here.
IGNORED = frozenset(
    """assume_dynamic_shape_support autocast_calibration_dataloader autocast_max_depth_of_reduction
    autocast_max_output_threshold cache_built_engines cpu_memory_budget custom_engine_cache debug
    decompose_attention dla_global_dram_size dla_local_dram_size dla_sram_size
    dynamically_allocate_resources enable_experimental_decompositions enable_resource_partitioning
    enable_weight_streaming engine_cache_dir engine_cache_size engine_capability hardware_compatible
    immutable_weights l2_limit_for_tiling lazy_engine_init make_refittable max_aux_streams
    num_avg_timing_iters offload_module_to_cpu pass_through_build_failures refit_identical_engine_weights
    reuse_cached_engines sparse_weights strict strip_engine_weights tiling_optimization_level
    timing_cache_path truncate_double truncate_long_and_double use_distributed_mode_trace
    use_fast_partitioner use_fp32_acc use_python_runtime version_compatible workspace_size""".split()  # noqa: SIM905
)
TRANSLATED = frozenset(
    {
        "autocast_low_precision_type",
        "disable_tf32",
        "enable_autocast",
        "enabled_precisions",
        "optimization_level",
        "use_explicit_typing",
    }
)
_OWN = frozenset(inspect.signature(compiler.compile).parameters) - {"model", "inputs"}
_IRS = "default", "dynamo", "exported_program", "fx", "torchscript", "ts", "torch_compile"

dtype = SimpleNamespace(
    **dict.fromkeys(["f16", "fp16", "half", "float16"], "float16"),
    **dict.fromkeys(["bf16", "bfloat16"], "bfloat16"),
    **dict.fromkeys(["f32", "fp32", "float", "float32"], "float32"),
    **dict.fromkeys(["f64", "fp64", "double", "float64"], "float64"),
    **dict.fromkeys(["i8", "int8"], "int8"),
    **dict.fromkeys(["u8", "uint8"], "uint8"),
    **dict.fromkeys(["i32", "int", "int32"], "int32"),
    **dict.fromkeys(["i64", "long", "int64"], "int64"),
    **dict.fromkeys(["b", "bool"], "bool"),
)


def _check_names(given: Collection[str], known: Collection[str], what: str = "setting") -> None:
    for name in given:
        if name not in known:
            (nearest,) = difflib.get_close_matches(str(name), known, 1, cutoff=0)
            raise InputError(f"there is no {what} {name!r}; did you mean {nearest!r}?")


def translate(settings: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """The arguments of kilnrt.compile that the settings amount to. Those in `also` pass through."""
    _check_names(settings, {*_OWN, *TRANSLATED, *IGNORED, *also})
    own = {name: value for name, value in settings.items() if name in {*_OWN, *also} and value is not None}
    if settings.get("disable_tf32"):
        own["allow_tf32"] = False
    if (settings.get("optimization_level") or 0) >= 4:
        own["thorough_tuning"] = True

    allowed = () if settings.get("use_explicit_typing") else settings.get("enabled_precisions") or ()
    if settings.get("enable_autocast"):
        allowed = [settings.get("autocast_low_precision_type")]
    names = {
        str(one).removeprefix("torch.") for one in (allowed if isinstance(allowed, Collection) else [allowed])
    }
    for half in ("float16", "bfloat16"):
        if half in names:
            own.setdefault("precision", half)
    return own


def show(report: Any, dryrun: Any) -> None:
    """Prints a dry run's report, and writes it too if `dryrun` is a path."""
    print(report)
    if isinstance(dryrun, str | os.PathLike):
        Path(dryrun).write_text(f"{report}\n")


def _either(first: Any, second: Any, names: str) -> Any:
    if first is not None and second is not None:
        raise InputError(f"give one of {names}, not both")
    return second if first is None else first


@functools.wraps(compiler.compile)
def compile(model: Any = None, inputs: Any = None, **settings: Any) -> Any:
    spellings = "module", "exported_program", "arg_inputs", "ir", "dryrun"
    own = translate(settings, also=spellings)
    module, program, arg_inputs, ir, dryrun = (own.pop(name, None) for name in spellings)
    model = _either(model, _either(module, program, "module and exported_program"), "model and module")
    if isinstance(inputs, str):  # Torch-TensorRT's second argument
        ir, inputs = inputs, None
    inputs = _either(inputs, arg_inputs, "inputs and arg_inputs")
    _check_names([ir or "default"], _IRS, "ir")

    if ir == "torch_compile":
        own.pop("kwarg_inputs", None)
        return torch_compile(model, dryrun=dryrun, **own)
    if dryrun:
        show(compiler.explain(model, inputs, **own), dryrun)
        return model if callable(getattr(model, "forward", None)) else model.module()
    return compiler.compile(model, inputs, **own)


@functools.wraps(compiler.explain)
def explain(model: Any, inputs: Any = None, *, arg_inputs: Any = None, **settings: Any) -> Any:
    return compiler.explain(
        model, _either(inputs, arg_inputs, "inputs and arg_inputs"), **translate(settings)
    )


def torch_compile(module: Any, **settings: Any) -> Any:
    import torch

    from .dynamo_backend import backend

    return torch.compile(module, backend=backend, options=settings)


@functools.wraps(engine.save)
def save(compiled: Any = None, path: Any = None, **settings: Any) -> None:
    # An engine knows its own inputs, and is never traced again or pickled.
    ignored = "inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "retrace", "pickle_protocol"
    _check_names(settings, {*ignored, "module", "file_path", "output_format"})
    if (wanted := settings.get("output_format", "exported_program")) != "exported_program":
        raise UnsupportedError(f"cannot write output_format={wanted!r}: the one format is kilnrt.load's")
    compiled = _either(compiled, settings.get("module"), "compiled and module")
    engine.save(compiled, _either(path, settings.get("file_path"), "path and file_path"))


class Input(tracing.Input):
    __doc__ = tracing.Input.__doc__

    def __init__(self, shape: Any = None, **settings: Any) -> None:
        own = "min_shape", "opt_shape", "max_shape", "dtype"
        _check_names(settings, {*own, "format", "name", "tensor_domain"})
        super().__init__(shape, **{name: settings[name] for name in own if name in settings})

    @classmethod
    def from_tensor(cls, tensor: Any, disable_memory_format_check: bool = False) -> "Input":
        return cls(tensor.shape, dtype=tensor.dtype)

    def example_tensor(self, optimization_profile_field: str = "opt_shape") -> Any:
        import torch

        return torch.rand(getattr(self, optimization_profile_field)).to(self.example("meta").dtype)


def Device(name: str | None = None, *, gpu_id: int = 0) -> str:
    """Such as Device("cuda:1"), Device("gpu:1") or Device(gpu_id=1)."""
    return f"cuda:{gpu_id}" if name is None else name.replace("gpu", "cuda")


def _trace(module: Any, inputs: Any = None, *, arg_inputs: Any = None, kwarg_inputs: Any = None) -> Any:
    return tracing.export(module, _either(inputs, arg_inputs, "inputs and arg_inputs"), kwarg_inputs)


dynamo = SimpleNamespace(compile=compile, trace=_trace)

# Engines log nothing, and always run as CUDA graphs.
logging = SimpleNamespace(
    **dict.fromkeys(["debug", "errors", "graphs", "info", "warnings"], contextlib.nullcontext)
)
runtime = SimpleNamespace(enable_cudagraphs=contextlib.nullcontext, set_cudagraphs_mode=lambda enabled: None)
