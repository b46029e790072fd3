"""KilnRT, an inference compiler for PyTorch models. Importing it does not import torch."""

from . import program_loading
from .compat import Device, Input, compile, dtype, dynamo, explain, load, logging, runtime, save
from .compiler import compare, quantized_program
from .converters import converter
from .core import hooks
from .core.native import library
from .engine import Engine, refit
from .errors import Error, ExportError, FallbackWarning, FormatError, InputError, UnsupportedError
from .functions import register_collectives, register_function
from .generation.compiler import compile_generator
from .generation.generator import Generator
from .moved import module_named as __getattr__  # noqa: F401
from .mutable import MutableModule
from .serving.repository import save_triton
from .targets import save_onnx, save_tensorrt

hooks.install()
register_collectives()
program_loading.install()

MutableTorchTensorRTModule = MutableModule

__version__: str = library.kilnrt_version().decode()

__all__ = [
    "Device",
    "Engine",
    "Error",
    "ExportError",
    "FallbackWarning",
    "FormatError",
    "Generator",
    "Input",
    "InputError",
    "MutableModule",
    "MutableTorchTensorRTModule",
    "UnsupportedError",
    "compare",
    "compile",
    "compile_generator",
    "converter",
    "dtype",
    "dynamo",
    "explain",
    "load",
    "logging",
    "quantized_program",
    "refit",
    "register_function",
    "runtime",
    "save",
    "save_onnx",
    "save_tensorrt",
    "save_triton",
]
