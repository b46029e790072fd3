"""KilnRT, an inference compiler for PyTorch models. Importing it does not import torch."""

from .compiler import compile
from .engine import Engine, load, refit, save
from .errors import Error, FormatError, InputError, UnsupportedError
from .native import library
from .tracing import Input

__version__: str = library.kilnrt_version().decode()

__all__ = [
    "Engine",
    "Error",
    "FormatError",
    "Input",
    "InputError",
    "UnsupportedError",
    "compile",
    "load",
    "refit",
    "save",
]
