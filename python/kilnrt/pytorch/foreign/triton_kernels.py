"""Compiles one launch of a Triton kernel to a cubin, for all the sizes that the model may have."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from ...errors import UnsupportedError

_FLOATS: dict[str, Any] = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}


class Kernel(NamedTuple):
    description: dict[str, Any]  # arguments of a `kilnrt.foreign`
    grid: list[Any]
    arguments: list[Any]  # nodes, and the bits of numbers
    int32: list[Node]  # the sizes that must fit in 32 bits
    scratch_bytes: int  # for each block


def _gpu(device: str) -> tuple[int, int]:
    """Its architecture, and the most shared memory for a block. The emulator stands for an H100."""
    if device == "cuda-emulated" or not torch.cuda.is_available():
        return 90, 227 * 1024
    properties = torch.cuda.get_device_properties(device)
    return 10 * properties.major + properties.minor, properties.shared_memory_per_block_optin


def _stand_in(value: Any) -> Any:
    """Something for Triton to specialise on, which promises only what holds at every size."""
    if not isinstance(value, Node):
        return value
    traced = value.meta["val"]
    if isinstance(traced, torch.Tensor):
        is_aligned = statically_known_true(traced.storage_offset() * traced.itemsize % 16 == 0)
        return SimpleNamespace(dtype=traced.dtype, data_ptr=lambda: 0 if is_aligned else 1)
    if isinstance(traced, torch.SymInt):
        is_wide = not -(2**31) <= (traced.node.hint or 0) < 2**31
        return (2**32 if is_wide else 16) + (0 if statically_known_true(traced % 16 == 0) else 1)
    if isinstance(traced, torch.SymBool):
        return True
    raise UnsupportedError("its kernel takes a float that is known only at run time")


def _word(name: str, kind: Any, value: Any) -> Any:
    """A parameter as the engine passes it: a node, or an int64 whose low bytes it is."""
    is_plain = isinstance(value, int | float)
    if kind in _FLOATS and is_plain:
        with np.errstate(over="ignore"):
            return int.from_bytes(_FLOATS[kind](value).tobytes(), "little", signed=True)
    if isinstance(kind, str) and kind[0] in "iu" and isinstance(value, int):
        return (value + 2**63) % 2**64 - 2**63
    if isinstance(kind, str) and kind[0] in "*iu" and isinstance(value, Node):
        return value
    raise UnsupportedError(f"its kernel takes '{name}' as {kind}, which an engine cannot pass")


def _compile(function: Any, given: dict[str, Any], grid: Any, architecture: int) -> Kernel:
    constants = {parameter.name for parameter in function.params if parameter.is_constexpr}
    for name, value in given.items():
        is_symbolic = isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat)
        if is_symbolic or (name in constants and isinstance(value, Node)):
            raise UnsupportedError(f"its kernel's constant '{name}' depends on a dynamic size")
    # These are the steps of a launch from Python, which would need a GPU and real tensors.
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    named = {"debug": bool(function.debug)} | {name: _stand_in(value) for name, value in given.items()}
    bound, *rest = create_function_from_signature(function.signature, function.params, backend)(**named)
    options, signature, constexprs, attributes = function._pack_args(backend, named, bound, *rest)
    compiled = triton.compile(ASTSource(function, signature, constexprs, attributes), target, vars(options))

    facts = compiled.metadata
    if facts.num_ctas != 1 or facts.launch_cooperative_grid or facts.profile_scratch_size:
        raise UnsupportedError("its kernel needs clusters, a cooperative launch or the profiler")
    values = {name: (bound | given)[name] for name, kind in signature.items() if kind != "constexpr"}
    return Kernel(
        {
            "name": facts.name,
            "cubin": compiled.asm["cubin"].hex(),
            "architecture": architecture,
            "threads": 32 * facts.num_warps,
            "shared_bytes": facts.shared,
        },
        list(grid),
        [_word(name, signature[name], value) for name, value in values.items()],
        [value for name, value in values.items() if isinstance(value, Node) and signature[name] == "i32"],
        facts.global_scratch_size,
    )


def compile_launch(
    device: str, kernel_idx: int, constant_args_idx: int, grid: Any, kwargs: Any, **_: Any
) -> Kernel:
    """Takes the arguments of the launch's node.

    Of an autotuned kernel's configurations, it takes the one that Triton last chose, or else the first that
    fits the GPU. Timing them here would mean running the kernel on made-up data.
    """
    kernel: Any = kernel_side_table.get_kernel(kernel_idx)
    given = {**kwargs, **kernel_side_table.get_constant_args(constant_args_idx)}
    choices = [(kernel, given, grid[0])]
    if isinstance(kernel, triton.runtime.Autotuner):
        pairs = zip(kernel.configs, grid, strict=True)
        ranked = sorted(pairs, key=lambda pair: pair[0] is not getattr(kernel, "best_config", None))
        choices = [(kernel.fn, given | config.all_kwargs(), own_grid) for config, own_grid in ranked]
    architecture, shared_bytes = _gpu(device)
    for choice in choices:
        if (compiled := _compile(*choice, architecture)).description["shared_bytes"] <= shared_bytes:
            return compiled
    raise UnsupportedError(f"its kernel needs more than the GPU's {shared_bytes} bytes of shared memory")
