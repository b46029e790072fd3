"""Torch-TensorRT's spellings, so that its scripts run after `import kilnrt as torch_tensorrt`."""

import contextlib
import copy
import functools
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from . import compiler, engine, progress
from .errors import FormatError, InputError, UnsupportedError
from .inputs import Input as _Input
from .inputs import arguments_of
from .settings import IGNORED, TRANSLATED, check_names, show, translate  # noqa: F401
from .streaming import WeightStreaming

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
def compile(model: Any = None, *positional: Any, **settings: Any) -> Any:
    # Torch-TensorRT's second argument is the name of a front end.
    has_ir = bool(positional) and isinstance(positional[0], str)
    names = ("ir", "inputs", "arg_inputs", "kwarg_inputs", "enabled_precisions") if has_ir else ("inputs",)
    if len(positional) > len(names) or settings.keys() & names[: len(positional)]:
        raise TypeError(
            f"after the model, kilnrt.compile takes {', '.join(names)} once each, and the rest by name"
        )
    settings |= dict(zip(names, positional, strict=False))
    inputs = settings.pop("inputs", None)
    spellings = "module", "exported_program", "arg_inputs", "ir", "dryrun"
    own = translate(settings, also=spellings)
    module, program, arg_inputs, ir, dryrun = (own.pop(name, None) for name in spellings)
    model = _either(model, _either(module, program, "module and exported_program"), "model and module")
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


def _extras_of(path: Any) -> Path:
    return Path(f"{os.fsdecode(path)}.extra.zip")


def _split_model(compiled: Any) -> Any:
    """The model if part of it runs in PyTorch, or else None."""
    fallback = sys.modules.get(f"{__package__}.pytorch.fallback")
    return compiled if fallback and isinstance(compiled, fallback.FallbackModule) else None


@functools.wraps(engine.save)
def save(compiled: Any = None, path: Any = None, **settings: Any) -> None:
    # A whole engine knows its own inputs, and is never traced again or pickled.
    ignored = "inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "retrace", "pickle_protocol"
    check_names(settings, {*ignored, "module", "file_path", "output_format", "extra_files"})
    if (wanted := settings.get("output_format", "exported_program")) != "exported_program":
        raise UnsupportedError(f"cannot write output_format={wanted!r}: the one format is kilnrt.load's")
    compiled = _either(compiled, settings.get("module"), "compiled and module")
    path = _either(path, settings.get("file_path"), "path and file_path")
    extras = settings.get("extra_files") or {}
    if not all(isinstance(name, str) and isinstance(x, str | bytes) for name, x in extras.items()):
        raise InputError("extra_files must map names to text or bytes")
    if "output_format" in settings and (split := _split_model(compiled)) is not None:
        from .pytorch.saved_program import save_program

        inputs = _either(settings.get("inputs"), settings.get("arg_inputs"), "inputs and arg_inputs")
        save_program(split, path, arguments_of(inputs, settings.get("kwarg_inputs")), extras)
        return
    engine.save(compiled, path)
    if extras:
        with zipfile.ZipFile(_extras_of(path), "w") as archive:
            for name, contents in extras.items():
                archive.writestr(name, contents)


@functools.wraps(engine.load)
def load(
    path: Any = None, device: Any = None, *, file_path: Any = None, extra_files: Any = None, **settings: Any
) -> Any:
    path = _either(path, file_path, "path and file_path")
    if isinstance(device, dict):  # Torch-TensorRT's second argument
        device, extra_files = None, device
    loaded = engine.load(path, device, **settings)
    if extra_files is not None and _extras_of(path).exists():
        try:
            with zipfile.ZipFile(_extras_of(path)) as archive:
                for name in archive.namelist():
                    is_binary = isinstance(extra_files.get(name), bytes)
                    extra_files[name] = (
                        archive.read(name)
                        if is_binary
                        else archive.read(name).decode(errors="surrogateescape")
                    )
        except zipfile.BadZipFile as error:
            raise FormatError(f"{_extras_of(path)} is damaged: {error}") from None
    return loaded


class Input(_Input):
    __doc__ = _Input.__doc__
    _tensor: Any = None

    def __init__(self, shape: Any = None, **settings: Any) -> None:
        own = "min_shape", "opt_shape", "max_shape", "dtype"
        # Tracing finds out by itself which axes are shared.
        check_names(
            settings, {*own, "format", "name", "profiles", "shared_dims", "tensor_domain", "torch_tensor"}
        )
        self.profiles = [_Input(**profile) for profile in settings.get("profiles") or ()]
        if self.profiles:
            if shape is not None or settings.keys() & own[:3]:
                raise InputError("an Input takes either profiles or shapes, not both")
            settings |= self._union(self.profiles)
        self._tensor = settings.get("torch_tensor")
        if self._tensor is not None:
            settings.setdefault("dtype", self._tensor.dtype)
        super().__init__(shape, **{name: settings[name] for name in own if name in settings})
        self.opt_shapes = [profile.opt_shape for profile in self.profiles] or self.opt_shapes

    @staticmethod
    def _union(profiles: Sequence[_Input]) -> dict[str, Any]:
        if len({len(profile.min_shape) for profile in profiles}) > 1:
            raise InputError("the profiles of an Input must have one rank")
        return {
            "min_shape": [*map(min, zip(*(profile.min_shape for profile in profiles), strict=True))],
            "opt_shape": max((profile.opt_shape for profile in profiles), key=sum),
            "max_shape": [*map(max, zip(*(profile.max_shape for profile in profiles), strict=True))],
        }

    @property
    def shape(self) -> Any:
        """A tuple, or a dict of all three if they differ."""
        names = "min_shape", "opt_shape", "max_shape"
        return {name: getattr(self, name) for name in names} if self.dynamic_axes() else self.opt_shape

    @property
    def torch_tensor(self) -> Any:
        if self._tensor is None:
            self._tensor = self.example_tensor()
        return self._tensor

    @torch_tensor.setter
    def torch_tensor(self, tensor: Any) -> None:
        self._tensor = tensor

    @classmethod
    def from_tensor(cls, tensor: Any, disable_memory_format_check: bool = False) -> "Input":
        return cls(tensor.shape, dtype=tensor.dtype)

    def example_tensor(self, optimization_profile_field: str = "opt_shape") -> Any:
        import torch

        return torch.rand(getattr(self, optimization_profile_field)).to(self.example("meta").dtype)


def Device(
    name: str | None = None, *, gpu_id: int = 0, dla_core: int | None = None, allow_gpu_fallback: bool = False
) -> str:
    """Such as Device("cuda:1"), Device("gpu:1") or Device(gpu_id=1). A GPU may stand in for a DLA."""
    if (name or "").startswith("dla") or (dla_core is not None and dla_core >= 0):
        if not allow_gpu_fallback:
            raise UnsupportedError(
                "KilnRT does not run on a DLA: pass allow_gpu_fallback=True to use the GPU"
            )
        name = None
    return f"cuda:{gpu_id}" if name is None else name.replace("gpu", "cuda")


def _trace(
    mod: Any = None, inputs: Any = None, *, arg_inputs: Any = None, kwarg_inputs: Any = None, **settings: Any
) -> Any:
    """Takes compile's settings, of which only dynamic_shapes bears on it. Tracing is never strict."""
    from .pytorch.tracing import export

    own = translate(settings, also=["module"])
    model = _either(mod, own.get("module"), "mod and module")
    inputs = _either(inputs, arg_inputs, "inputs and arg_inputs")
    return export(model, inputs, kwarg_inputs, own.get("dynamic_shapes"))


def _refit_module_weights(
    compiled_module: Any,
    new_weight_module: Any,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,
    use_weight_map_cache: bool = True,
    in_place: bool = False,
    *,
    inputs: Any = None,
) -> Any:
    """A copy of the compiled module, or else the module itself, with the weights of an ExportedProgram."""
    from .pytorch.accuracy import check_agreement

    module = compiled_module if in_place else copy.deepcopy(compiled_module)
    engine.refit(module, {**new_weight_module.state_dict, **new_weight_module.constants})
    if verify_output:
        call = arguments_of(_either(inputs, arg_inputs, "inputs and arg_inputs"), kwarg_inputs)
        check_agreement(
            module, new_weight_module, new_weight_module.example_inputs if call == ((), {}) else call
        )
    return module


@contextlib.contextmanager
def _debugger(log_level: str = "debug", *, logging_dir: Any = None, **settings: Any) -> Iterator[None]:
    """Logs to a file too. Asked for graphs or layers, it logs each network and plan."""
    shown = "capture_fx_graph_before", "capture_fx_graph_after", "save_layer_info"
    unused = (
        "capture_tensorrt_api_recording",
        "engine_builder_monitor",
        "profile_format",
        "save_engine_profile",
    )
    check_names(settings, {*shown, *unused})
    check_names([log_level], progress.LEVELS, "log_level")
    folder = Path(logging_dir or tempfile.mkdtemp(prefix="kilnrt-"))
    folder.mkdir(parents=True, exist_ok=True)
    level = progress.GRAPHS if any(map(settings.get, shown)) else progress.LEVELS[log_level]
    with progress.logging_at(level, folder / "kilnrt.log"):
        progress.logger.info("logging to %s", folder / "kilnrt.log")
        yield


dynamo = SimpleNamespace(
    compile=compile, trace=_trace, refit_module_weights=_refit_module_weights, Debugger=_debugger
)

logging = SimpleNamespace(
    set_level=progress.logger.setLevel,
    **{
        f"{name}s" if name in ("warning", "error") else name: functools.partial(progress.logging_at, level)
        for name, level in progress.LEVELS.items()
    },
)
# Engines always run as CUDA graphs, and choose their tactics by the sizes of each call.
runtime = SimpleNamespace(
    enable_cudagraphs=contextlib.nullcontext,
    set_cudagraphs_mode=lambda enabled: None,
    optimization_profile=lambda module, profile: contextlib.nullcontext(module),
    weight_streaming=WeightStreaming,
)
