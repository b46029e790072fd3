"""A call as a PyTorch operator, which is how tracers, dispatch modes and transforms get to see it.

An operator cannot both write to its arguments and keep its place in the order of effects, so there are three:

    kilnrt::call             has no effects
    kilnrt::call_in_place_N  writes to some inputs, and has N results
    kilnrt::call_in_order    uses state or draws random numbers, and gives the inputs' new values as results
"""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..core import arrays
from ..core.calls import Runner, runners
from ..errors import Error, InputError, UnsupportedError
from .sizes import output_shapes
from .split import hint_of

_library = torch.library.Library("kilnrt", "DEF")
_definition_lock = threading.Lock()


def _opaque_to_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo puts the function in its graph whole, and stays out of it if the graph ends there instead."""
    disabled = torch.compiler.disable(function)

    @functools.wraps(function)
    def whole(*arguments: Any) -> Any:
        return disabled(*arguments)

    torch.compiler.allow_in_graph(whole)
    return whole


def call(runner: Runner, inputs: Sequence[Any]) -> Sequence[Any]:
    """As runner.run. Dynamo traces this, so that a refusal here ends its graph and arrives as itself."""
    tensors = [x for x in inputs if not isinstance(x, arrays.Number)]
    is_torch = [isinstance(x, (torch.Tensor, torch.fx.Proxy)) for x in tensors]
    is_recordable = all(is_torch) and (len(tensors) > 0 or runner.placement.gives_torch)
    if torch.compiler.is_dynamo_compiling() and (runner.reshapes_inputs or not is_recordable):
        return torch.compiler.disable(runner.run)(inputs)
    if not is_recordable and not any(is_torch):
        return runner.run(inputs)  # NumPy's work is never traced
    if runner.reshapes_inputs:
        raise UnsupportedError("a call that changes the shape of an input cannot be traced")
    for port, x in zip(runner.info["inputs"], inputs, strict=True):
        if not isinstance(x, (arrays.Number, torch.fx.Proxy)):
            _check_type(runner, port, x)
    if not any(isinstance(x, torch.fx.Proxy) for x in inputs):
        arrays.refuse_gradients(inputs, runner.names)
    return _record(runner.name, *map(_as_tensor, inputs))


def _as_tensor(x: Any) -> Any:
    return torch.empty(x.shape, dtype=torch.uint8, device="cpu") if isinstance(x, arrays.Number) else x


def _check_type(runner: Runner, port: dict[str, Any], x: Any) -> None:
    """Sizes that are not yet known are left to the engine, which checks them in every call."""
    what = f"input '{port['name']}'"
    if not isinstance(x, torch.Tensor):
        raise InputError(f"{what}: expected a torch tensor, since the call is traced, got {type(x).__name__}")
    runner.check_device(what, str(x.device), x.ndim)
    fits = x.dtype == getattr(torch, port["dtype"]) and x.ndim == len(port["shape"])
    if fits and not torch.compiler.is_dynamo_compiling():
        bounds = zip(x.shape, port["min_shape"], port["max_shape"], strict=True)
        fits = all(low <= n and (high is None or n <= high) for n, low, high in bounds if type(n) is int)
    if not fits:
        raise InputError(f"{what}: expected {port['dtype']}{port['shape']}, got {x.dtype} in {x.shape}")


@_opaque_to_dynamo
def _record(name: str, *inputs: Any) -> list[Any]:
    runner = _runner_named(name)
    anchor, count = _anchor(runner, inputs), len(runner.info["outputs"])
    _refuse_overlap(runner, inputs, runner.updated)
    # TorchScript overlooks a write to an item of a list, and torch.func cannot rewrite one.
    hides_writes = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    if runner.is_random or runner.info["state"] or (runner.updated and hides_writes):
        results = _call_in_order(name, anchor, list(inputs))
        for at, index in enumerate(runner.updated):
            inputs[index].copy_(results[count + at])
    elif runner.updated:
        read = [x for index, x in enumerate(inputs) if index not in runner.updated]
        with _definition_lock:
            operator = _call_in_place(count)
        results = operator(name, anchor, read, [inputs[index] for index in runner.updated])
        results = [results] if count == 1 else results
    else:
        results = _call(name, anchor, list(inputs))
    return [results[index] for index in range(count)]


@_opaque_to_dynamo
def check_sizes(name: str, written: Sequence[int], *inputs: Any) -> None:
    """Has the graph refuse the sizes that a runner would. The inputs in `written` must overlap no other."""
    runner = _runner_named(name)
    _refuse_overlap(runner, inputs, written)
    tensors = [_as_tensor(x if isinstance(x, torch.Tensor) else arrays.Number(x)) for x in inputs]
    _check_sizes(name, _anchor(runner, inputs), tensors)


def _runner_named(name: str) -> Runner:
    if (runner := runners.get(name)) is None:
        raise Error("the graph calls a KilnRT engine that has been freed, or that was another process's")
    return runner


class _Keeper(bytearray):
    runner: Runner


def _anchor(runner: Runner, inputs: Sequence[Any]) -> Any:
    """A constant that keeps the engine alive as long as the graph. Dynamo's caller holds the engine."""
    has_proxies = any(isinstance(x, torch.fx.Proxy) for x in inputs)
    is_recorded = has_proxies or torch.jit.is_tracing() or get_proxy_mode() is not None
    if not is_recorded or (torch._guards.CompileContext.try_get() and not torch.compiler.is_exporting()):
        return None
    keeper = _Keeper(runner.name.encode())
    keeper.runner = runner
    return torch.ops.aten.lift_fresh.default(torch.frombuffer(keeper, dtype=torch.uint8))


def _hint(number: Any, unknown: int) -> int:
    """Its value in the example, without a guard. Sizes that depend on data count as `unknown`."""
    if (hint := hint_of(number)) is not None:
        return hint
    known = number.node.expr.xreplace(number.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, unknown)))


def _footprint(x: Any) -> Any:
    sizes, strides = ([_hint(n, 2) for n in each] for each in (x.shape, x.stride()))
    start = (_hint(x.storage_offset(), 0) + 1) * x.element_size()
    return arrays.footprint(start, x.element_size(), sizes, strides)


def _refuse_overlap(runner: Runner, inputs: Sequence[Any], written: Sequence[int]) -> None:
    """As an ordinary call does. Once a graph has been rewritten, the engine may see only copies."""
    tensors = {index: x for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    for first, second in itertools.product(tensors.keys() & written, tensors):
        pair = tensors[first], tensors[second]
        if first != second and torch._C._is_alias_of(*pair) and np.shares_memory(*map(_footprint, pair)):
            raise runner.overlap_error(first, second)


# --- Kernels. Each operator has one that runs the engine, and one that only makes results of the right types.

Kernel = Callable[[Runner, list[Any]], list[Any]]


def _with_numbers(runner: Runner, inputs: list[Any]) -> list[Any]:
    ports = [port for port in runner.info["signature"]["inputs"] if port["kind"] != "constant"]
    pairs = zip(inputs, ports, strict=True)
    return [arrays.Number(x.shape[0]) if port["kind"] == "number" else x for x, port in pairs]


def _real(runner: Runner, inputs: list[Any]) -> list[Any]:
    return runner.run(_with_numbers(runner, inputs))


def _fake(runner: Runner, inputs: list[Any]) -> list[Any]:
    shapes = output_shapes(runner.info, [x.shape for x in inputs], torch.library.get_ctx().new_dynamic_size)
    results = runner.torch_results([str(x.device) for x in _with_numbers(runner, inputs) if x.device])
    return [
        torch.empty(shape, dtype=getattr(torch, port["dtype"]), device=results.device_of(index))
        for index, (port, shape) in enumerate(zip(runner.info["outputs"], shapes, strict=True))
    ]


def _merged(runner: Runner, read: list[Any], written: Sequence[Any]) -> list[Any]:
    inputs = list(read)
    for index, x in zip(runner.updated, written, strict=False):
        inputs.insert(index, x)
    return inputs


def _define(name: str, rest: str, body: Callable[..., Any], **traits: Any) -> Any:
    """`rest` ends the schema. `body` takes a Kernel, the runner and all the inputs."""
    # A graph of Inductor's that was captured whole would skip the engine's checks, and repeat its seed.
    tags = torch.Tag.cudagraph_unsafe, torch.Tag.pt2_compliant_tag, *traits.pop("tags", ())
    _library.define(f"{name}(str engine, Tensor? anchor, Tensor[] inputs{rest}", tags=tags, **traits)
    operator = getattr(torch.ops.kilnrt, name).default

    def run(kernel: Kernel, engine: str, _: Any, inputs: list[Any], written: Sequence[Any] = ()) -> Any:
        runner = _runner_named(engine)
        return body(kernel, runner, _merged(runner, inputs, written))

    def refuse_gradients(keys: Any, engine: str, anchor: Any, inputs: list[Any], *written: Any) -> Any:
        runner = _runner_named(engine)
        arrays.refuse_gradients(_merged(runner, inputs, written[0] if written else ()), runner.names)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(
                keys & torch._C._after_autograd_keyset, engine, anchor, inputs, *written
            )

    _library.impl(name, torch.compiler.disable(functools.partial(run, _real)), "CompositeExplicitAutograd")
    _library.impl(name, refuse_gradients, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, lambda *arguments: run(_fake, *arguments), lib=_library)
    torch.library.register_vmap(operator, _each_in_turn if name == "call" else _refuse_vmap, lib=_library)
    return operator


def _each_in_turn(batch: Any, axes: Any, name: str, anchor: Any, inputs: list[Any]) -> Any:
    if batch.batch_size == 0:
        raise UnsupportedError("vmap cannot call an engine on an empty batch")
    calls = [
        _call(
            name,
            anchor,
            [x if at is None else x.select(at, index) for x, at in zip(inputs, axes[2], strict=True)],
        )
        for index in range(batch.batch_size)
    ]
    results = [torch.stack(column) for column in zip(*calls, strict=True)]
    return results, [0] * len(results)


def _refuse_vmap(*_: Any) -> None:
    raise UnsupportedError(
        "vmap cannot call an engine that has state, changes an input or draws random numbers"
    )


def _on_copies(kernel: Kernel, runner: Runner, inputs: list[Any]) -> list[Any]:
    inputs = [x.clone() if index in runner.updated else x for index, x in enumerate(inputs)]
    return kernel(runner, inputs) + [inputs[index] for index in runner.updated]


@functools.cache
def _call_in_place(count: int) -> Any:
    """PyTorch cannot rewrite an operator that both writes and gives a list."""

    def body(kernel: Kernel, runner: Runner, inputs: list[Any]) -> Any:
        results = kernel(runner, inputs)
        return results[0] if count == 1 else tuple(results) or None

    return _define(
        f"call_in_place_{count}", f", Tensor(a!)[] written) -> ({', '.join(['Tensor'] * count)})", body
    )


def _prepare(kernel: Kernel, runner: Runner, inputs: list[Any]) -> None:
    if kernel is _real:
        runner.prepare([x.shape for x in inputs])


def _define_in_order(name: str, rest: str, body: Callable[..., Any]) -> Any:
    # The tag stops tracers from running it on constants, and TorchScript keeps what it cannot analyse.
    tags = [torch.Tag.nondeterministic_seeded]
    operator = _define(name, rest, body, tags=tags, alias_analysis="CONSERVATIVE")
    _register_effectful_op(operator, _EffectType.ORDERED)
    return operator


_call = _define("call", ") -> Tensor[]", lambda kernel, runner, inputs: kernel(runner, inputs))
_call_in_order = _define_in_order("call_in_order", ") -> Tensor[]", _on_copies)
_check_sizes = _define_in_order("check_sizes", ") -> ()", _prepare)
