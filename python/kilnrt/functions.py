"""Functions that an engine calls for custom operators and collectives. None of this needs torch to load."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from .core import native
from .core.native import library
from .errors import InputError

_COLLECTIVES = (
    "all_reduce",
    "all_reduce_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "all_to_all_single",
    "broadcast",
)

_C_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]  # the base of all of ctypes' functions
_registered: list[Any] = []  # never freed: another thread's call may be using one that was replaced


def register_function(op: Any, function: Any, device: str) -> None:
    """From now on, engines on `device` ("cpu" or "cuda") call `function` for a custom operator.

    `op` is the operator, or its name, such as "mylib::scale". `function` is a kilnrt_function of the C API,
    as a ctypes function or an address. Or else it is a Python callable, which takes the operator's arguments
    by position, with torch tensors, and returns its results. None takes a function away.
    """
    op = getattr(op, "_opoverload", op)
    name = op if isinstance(op, str) else op.name() if hasattr(op, "_schema") else None
    name = name or getattr(op, "_qualified_op_name", None)
    if name is None:
        raise InputError(f'expected an operator, or a name such as "mylib::scale", got {op!r}')
    user = None
    if callable(function) and not isinstance(function, _C_FUNCTION):
        user = functools.partial(_call_with_tensors, name, function)
        function = library.kilnrt_python_function
    elif not (function is None or type(function) is int or isinstance(function, _C_FUNCTION)):
        raise InputError(f"expected a C function, its address or a callable, got {type(function).__name__}")
    _registered.append((function, user))
    names = native.encode(name, "function"), native.encode(str(device), "device")
    native.check(library.kilnrt_register_function(*names, function, user and id(user)))


def _call_with_tensors(name: str, function: Callable[..., Any], invocation: int) -> None:
    from .pytorch.foreign.callables import invoke

    invoke(name, function, native.Invocation.from_address(invocation))


def _collective(name: str, *arguments: Any) -> Any:
    import torch

    operators = torch.ops._c10d_functional
    results = getattr(operators, name)(*arguments)
    return [operators.wait_tensor(x) for x in (results if isinstance(results, list) else [results])]


def register_collectives() -> None:
    """They go through torch.distributed, and so use the process groups and back ends that it has."""
    for name in _COLLECTIVES:
        for device in ("cpu", "cuda"):
            register_function(f"_c10d_functional::{name}", functools.partial(_collective, name), device)
