"""Torch-TensorRT's spellings, so that its scripts run after `import kilnrt as torch_tensorrt`."""

import contextlib
import functools
from types import SimpleNamespace
from typing import Any

from . import compiler, engine
from .errors import InputError, UnsupportedError
from .inputs import Input as _Input
from .settings import IGNORED, TRANSLATED, check_names, show, translate  # noqa: F401

_IRS = "default", "dynamo", "exported_program", "fx", "torchscript", "ts", "torch_compile"

dtype = SimpleNamespace(
    **dict.fromkeys(["f16", "fp16", "half", "float16"], "float16"),
    **dict.fromkeys(["bf16", "bfloat16"], "bfloat16"),
    **dict.fromkeys(["f32", "fp32", "float", "float32"], "float32"),
    **dict.fromkeys(["f64", "fp64", "double", "float64"], "float64"),
    **dict.fromkeys(["f8", "fp8", "float8"], "float8_e4m3fn"),
    **dict.fromkeys(["i8", "int8"], "int8"),
    **dict.fromkeys(["u8", "uint8"], "uint8"),
    **dict.fromkeys(["i32", "int", "int32"], "int32"),
    **dict.fromkeys(["i64", "long", "int64"], "int64"),
    **dict.fromkeys(["b", "bool"], "bool"),
)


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
    check_names([ir or "default"], _IRS, "ir")

    if settings.get("enabled_precisions") and "quantize" not in own:
        from .pytorch.quantization.schemes import check_enabled_precisions

        check_enabled_precisions(model, settings["enabled_precisions"])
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
    check_names(settings, {*ignored, "module", "file_path", "output_format"})
    if (wanted := settings.get("output_format", "exported_program")) != "exported_program":
        raise UnsupportedError(f"cannot write output_format={wanted!r}: the one format is kilnrt.load's")
    compiled = _either(compiled, settings.get("module"), "compiled and module")
    engine.save(compiled, _either(path, settings.get("file_path"), "path and file_path"))


class Input(_Input):
    __doc__ = _Input.__doc__

    def __init__(self, shape: Any = None, **settings: Any) -> None:
        own = "min_shape", "opt_shape", "max_shape", "dtype"
        check_names(settings, {*own, "format", "name", "tensor_domain"})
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
    from .pytorch.tracing import export

    return export(module, _either(inputs, arg_inputs, "inputs and arg_inputs"), kwarg_inputs)


dynamo = SimpleNamespace(compile=compile, trace=_trace)

# Engines log nothing, and always run as CUDA graphs.
logging = SimpleNamespace(
    **dict.fromkeys(["debug", "errors", "graphs", "info", "warnings"], contextlib.nullcontext)
)
runtime = SimpleNamespace(enable_cudagraphs=contextlib.nullcontext, set_cudagraphs_mode=lambda enabled: None)
