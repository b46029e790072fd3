"""The C API of capi/kilnrt.h through ctypes, which serves every Python version and releases the GIL."""

import ctypes
import numbers
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int,
    c_int16,
    c_int32,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
    py_object,
)
from pathlib import Path
from typing import Any

from ..errors import Error, FormatError, InputError, UnsupportedError

# By their numbers in the C API. NumPy and PyTorch have the same names for them.
DTYPES: tuple[str, ...] = (
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
)
DTYPES += ("float8_e4m3fn", "float8_e5m2", "uint16", "uint32", "uint64")
ITEM_SIZES = dict(zip(DTYPES, (1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1, 2, 4, 8), strict=True))
ON_HOST, ON_DEVICE = 0, 1
ARGUMENT_KINDS = "none", "tensor", "bool", "integer", "real", "text", "dtype", "list"


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_int32),
        ("dtype", c_int16),
        ("location", c_int16),
    ]


class Weight(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("tensor", Tensor), ("strides", POINTER(c_int64))]


class Argument(ctypes.Structure):
    pass


Argument._fields_ = [
    ("kind", c_int32),
    ("tensor", Tensor),
    ("integer", c_int64),
    ("real", ctypes.c_double),
    ("text", c_char_p),
    ("items", POINTER(Argument)),
]


class Invocation(ctypes.Structure):
    _fields_ = [
        ("arguments", POINTER(Argument)),
        ("argument_count", c_size_t),
        ("outputs", POINTER(Tensor)),
        ("output_count", c_size_t),
        ("stream", c_void_p),
        ("device", c_int32),
    ]


class Options(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("device", c_char_p),
        ("precision", c_char_p),
        ("tf32_matmul", c_int32),
        ("tf32_convolution", c_int32),
        ("thorough_tuning", c_int32),
        ("threads", c_int32),
        ("share_weights", c_int32),
        ("weight_budget", POINTER(c_size_t)),
    ]


class UnsupportedNode(ctypes.Structure):
    _fields_ = [
        *((name, c_char_p) for name in ("node", "target", "source", "reason")),
        ("position", c_int32),
        ("has_converter", c_int32),
    ]


class Call(ctypes.Structure):
    _fields_ = [
        ("inputs", c_void_p),
        ("input_count", c_size_t),
        ("outputs", c_void_p),
        ("output_count", c_size_t),
        ("allocate", c_void_p),
        ("user", c_void_p),
        ("stream", c_void_p),
        ("seed", c_uint64),
    ]


# Each returns a status, and takes the addresses of handles, structures and arrays. A callback is one of
# capi/python.cpp, followed by the Python callable that it is to call.
_FUNCTIONS: dict[str, list[Any]] = {
    "load": [c_char_p, c_void_p, c_void_p],
    "save": [c_void_p, c_char_p],
    "deserialize": [c_char_p, c_size_t, c_void_p, c_void_p],
    "serialize": [c_void_p, c_void_p, py_object],
    "describe": [c_void_p, c_char_p, c_void_p],
    "method": [c_void_p, c_char_p, c_void_p],
    "session": [c_void_p, c_void_p],
    "synchronize": [c_void_p, c_void_p],
    "prepare": [c_void_p, c_void_p, c_size_t],
    "refit": [c_void_p, c_void_p, c_size_t],
    "set_weight_budget": [c_void_p, c_void_p],
    "read_state": [c_void_p, c_void_p, py_object],
    "reset_state": [c_void_p],
    "generator_create": [c_void_p, c_void_p],
    "generator_status": [c_void_p, c_void_p],
    "generate": [c_void_p, c_void_p, c_void_p],
    "next_token": [c_void_p, c_void_p],
    "program_borrow": [c_char_p, c_size_t, c_void_p, c_size_t, c_void_p],
    "build_methods": [c_void_p, c_void_p, c_size_t, c_void_p, c_void_p],
    "write_onnx": [c_void_p, c_char_p, c_char_p, c_void_p],
    "write_triton": [c_void_p, c_char_p, c_void_p, c_void_p],
    "write_file": [c_char_p, c_void_p, c_size_t],
    "unsupported_nodes": [c_void_p, c_void_p, py_object],
    "input_layouts": [c_void_p, c_void_p],
    "supported_operators": [c_void_p],
    "register_function": [c_char_p, c_char_p, c_void_p, c_void_p],
}
_ERRORS = {1: Error, 2: UnsupportedError, 3: InputError, 4: FormatError}
# In the order of struct Python in capi/python.cpp.
_PYTHON_API = (
    "Py_IsInitialized PyGILState_Ensure PyGILState_Release PyEval_SaveThread PyEval_RestoreThread "
    "PyErr_CheckSignals PyObject_CallFunction PyLong_AsVoidPtr Py_DecRef PyErr_Fetch PyErr_Restore"
)


def _offer_cuda_libraries() -> None:
    """Tells the CUDA back end where pip put NVIDIA's libraries, after any folders that the user named."""
    folders = [folder for folder in os.environ.get("KILNRT_CUDA_PATH", "").split(":") if folder]
    for root in filter(None, sys.path):
        # CUDA 12's packages have other folders, but for cuDNN, of which a process can hold only one.
        places = (Path(root, "nvidia", package, "lib") for package in ("cu13", "cudnn"))
        folders += map(str, filter(os.path.isdir, places))
    if folders:
        os.environ["KILNRT_CUDA_PATH"] = ":".join(dict.fromkeys(folders))


def _open() -> ctypes.CDLL:
    _offer_cuda_libraries()
    opened = ctypes.CDLL(str(Path(__file__).parents[1] / "lib" / "libkilnrt.so"))
    reraise = PYFUNCTYPE(c_int, c_int, py_object, py_object)(("kilnrt_python_reraise", opened))
    frees = {f"{kind}_free": [c_void_p] for kind in ("engine", "program", "generator", "generation")}
    for name, arguments in {**_FUNCTIONS, **frees}.items():
        function = getattr(opened, f"kilnrt_{name}")
        function.argtypes, function.errcheck = arguments, reraise
    for function in (opened.kilnrt_last_error, opened.kilnrt_version, opened.kilnrt_method_name):
        function.restype = c_char_p
    opened.kilnrt_method_name.argtypes = [c_void_p, c_size_t]
    return opened


def _address_of(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


def _start(main_thread: int | None) -> None:
    functions = [_address_of(getattr(ctypes.pythonapi, name)) for name in _PYTHON_API.split()]
    library.kilnrt_python_start((c_void_p * len(functions))(*functions), ctypes.c_ulong(main_thread or 0))


library = _open()
run = PYFUNCTYPE(c_int, c_void_p, c_void_p)(("kilnrt_python_run", library))
ALLOCATE = _address_of(library.kilnrt_python_allocate)
_start(threading.main_thread().ident)
os.register_at_fork(after_in_child=lambda: _start(threading.get_ident()))


def decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, Error)(decode(library.kilnrt_last_error()))


class Handle:
    """Owns the engine, or what else `free` frees, that `function` puts in its last argument."""

    def __init__(self, function: Any, *arguments: Any, kept: Any = None, free: Any = None) -> None:
        """`kept` holds memory that the engine reads, and is let go only after it."""
        made = c_void_p()
        # Not at exit, when a daemon thread may still be running it.
        self.free = weakref.finalize(self, _free, free or library.kilnrt_engine_free, made, kept)
        self.free.atexit = False
        check(function(*arguments, ctypes.byref(made)))
        self._as_parameter_, self.kept = made.value, kept


def _free(function: Any, made: c_void_p, kept: Any) -> None:
    function(made)


def encode(name: Any, what: str) -> bytes:
    if not isinstance(name, str) or "\0" in name:
        raise InputError(f"the name of a {what} must be text with no null character, got {name!r}")
    return name.encode()


def has_function(name: str, device: str) -> bool:
    return bool(library.kilnrt_has_function(name.encode(), device.encode()))


def text(function: Any, *arguments: Any) -> str:
    """Calls a function whose last argument receives text."""
    result = c_char_p()
    check(function(*arguments, ctypes.byref(result)))
    return decode(result.value)


def array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def tensor(address: int, dtype: str, shape: Sequence[int], location: int = ON_HOST) -> Tensor:
    return Tensor(address, array(c_int64, shape), len(shape), DTYPES.index(dtype), location)


def as_budget(size: Any) -> Any:
    """A pointer to the number, or None for no limit."""
    if size is None:
        return None
    if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 0:
        raise InputError(f"a weight budget is a number of bytes, got {size!r}")
    return ctypes.pointer(c_size_t(min(int(size), sys.maxsize)))


def options(
    device: Any = None,
    precision: Any = None,
    tf32_matmul: bool | None = None,
    tf32_convolution: bool | None = None,
    thorough_tuning: bool = False,
    threads: int = 0,
    share_weights: bool = False,
    weight_budget: int | None = None,
) -> Any:
    """A reference to a kilnrt_options. The device and the precision may be torch's objects."""
    choices = {None: 0, True: 1, False: 2}
    names = [
        None if name is None else str(name).removeprefix("torch.").encode() for name in (device, precision)
    ]
    flags = [choices[flag] for flag in (tf32_matmul, tf32_convolution, thorough_tuning)]
    weights = choices[bool(share_weights)], as_budget(weight_budget)
    return ctypes.byref(Options(ctypes.sizeof(Options), *names, *flags, threads, *weights))
