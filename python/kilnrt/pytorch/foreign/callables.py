"""Runs a Python callable as an engine's function, on torch tensors over the engine's own memory."""

import contextlib
import ctypes
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...core import native
from ...errors import Error


def _tensor(described: native.Tensor, device: torch.device) -> torch.Tensor:
    shape, dtype = described.shape[: described.rank], getattr(torch, native.DTYPES[described.dtype])
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype, device=device)
    if device.type == "cpu":
        flat = torch.frombuffer((ctypes.c_char * size).from_address(described.data), dtype=torch.uint8)
    else:
        layout = {"version": 2, "typestr": "|u1", "shape": (size,), "data": (described.data, False)}
        flat = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=device)
    return flat.view(dtype).view(shape)


def _value(argument: native.Argument, device: torch.device) -> Any:
    match native.ARGUMENT_KINDS[argument.kind]:
        case "tensor":
            return _tensor(argument.tensor, device)
        case "bool":
            return bool(argument.integer)
        case "integer":
            return argument.integer
        case "real":
            return argument.real
        case "text":
            return native.decode(argument.text)
        case "dtype":
            return getattr(torch, native.DTYPES[argument.integer])
        case "list":
            return [_value(item, device) for item in argument.items[: argument.integer]]
    return None


def _on_stream(stream: int | None, device: torch.device) -> Any:
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.cuda.stream(
        torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
    )


def invoke(name: str, function: Callable[..., Any], call: native.Invocation) -> None:
    device = torch.device("cpu") if call.device < 0 else torch.device("cuda", call.device)
    with _on_stream(call.stream, device), torch.no_grad():
        returned = function(*(_value(argument, device) for argument in call.arguments[: call.argument_count]))
        results = [] if returned is None else tree_leaves(returned)
        outputs = [_tensor(output, device) for output in call.outputs[: call.output_count]]
        got, wanted = (
            [(x.dtype, [*x.shape]) if isinstance(x, torch.Tensor) else type(x) for x in side]
            for side in (results, outputs)
        )
        if got != wanted:
            raise Error(f"the function for {name} gave {got}, but its fake kernel gives {wanted}")
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)
