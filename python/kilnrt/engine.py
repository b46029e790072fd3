"""A compiled model. Nothing here needs torch."""

import copy
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from .core import arrays, native
from .core.calls import Placement
from .core.marshalling import collect
from .core.native import library
from .core.session import Origin, Session, deserialize
from .errors import InputError
from .generation.generator import SETTINGS_METHOD, Generator


class Step(NamedTuple):
    """One launch, or a place where the host steps in."""

    kind: (
        str  # kernel, matmul, convolution, attention, scan, sort, call or fetch; bind, if, else, while or do
    )
    name: str  # of the model's nodes
    epilogue: bool  # whether elementwise work is fused onto a matmul or a convolution
    depth: int  # within branches and loops


class Engine:
    """One method of a compiled model, in one session. Any number of threads may call it, like the model."""

    def __init__(self, session: Session, method: str | None = None) -> None:
        """Use kilnrt.compile or kilnrt.load."""
        self._session, self._method = session, next(iter(session.methods)) if method is None else method
        self._runner, self._signature, _ = session.methods[self._method]
        self._handle = self._runner.handle
        self.info: dict[str, Any] = self._runner.info

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        inputs = args if len(args) == signature.flat_count and not kwargs else signature.flatten(args, kwargs)
        if not arrays.is_traced(inputs):
            return signature.nest(self._runner.run(inputs))
        from .pytorch import custom_op

        return signature.nest(custom_op.call(self._runner, inputs))

    @property
    def methods(self) -> dict[str, "Engine"]:
        """All the methods, by name. They share this one's weights and state."""
        return {name: Engine(self._session, name) for name in self._session.methods}

    def session(self) -> "Engine":
        """The same method on the same weights, with state of its own, as reset_state would leave it."""
        return Engine(self._session.another(), self._method)

    @property
    def device(self) -> str:
        return str(self.info["device"])

    @property
    def steps(self) -> list[Step]:
        # A new weight budget changes them.
        steps = json.loads(self.describe("json"))["steps"]
        return [Step(*(step[field] for field in Step._fields)) for step in steps]

    @property
    def weight_budget(self) -> int | None:
        return cast(int | None, json.loads(self.describe("json"))["memory"]["weight_budget"])

    def set_weight_budget(self, size: int | None) -> None:
        """Keeps at most this many bytes of weights on the GPU, and streams the others from the host."""
        native.check(library.kilnrt_set_weight_budget(self._handle, native.as_budget(size)))

    def module(self) -> Any:
        """The engine as an nn.Module."""
        from .pytorch.module import CompiledModule

        return CompiledModule(self)

    def describe(self, what: str = "plan") -> str:
        """The "network", the "optimized" network or the "plan" as text, or the plan as "dot" or "json"."""
        return native.text(library.kilnrt_describe, self._handle, what.encode())

    def prepare(self, *shapes: Sequence[int]) -> None:
        """Tunes for one shape of each input tensor now, rather than in the first call with them."""
        self._runner.prepare(shapes)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises the InputError of any bad index that a call met."""
        torch = sys.modules.get("torch")
        uses_torch = torch is not None and self._runner.device != "cpu" and torch.cuda.is_initialized()
        stream = arrays.TorchResults(self.device).stream if uses_torch else None
        native.check(library.kilnrt_synchronize(self._handle, stream))

    def state(self) -> dict[str, Any]:
        """Copies, on the host, of the buffers that the model changes from call to call."""
        results = (
            arrays.TorchResults("cpu", is_engines_device=False)
            if self._runner.placement.gives_torch
            else arrays.NumpyResults()
        )
        made = collect(results, lambda call: library.kilnrt_read_state(self._handle, native.ALLOCATE, call))
        return {self.info["state"][index]["name"]: value for index, value in made.items()}

    def reset_state(self) -> None:
        """Gives those buffers the values that they were built, loaded or refitted with."""
        native.check(library.kilnrt_reset_state(self._handle))

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        if any(map(arrays.is_torch, state_dict.values())):
            from .pytorch.quantization.subclasses import plain_weights

            state_dict = plain_weights(state_dict)
        weights, holders = [], []
        storages: dict[Any, Any] = {}
        for name, value in state_dict.items():
            if arrays.is_torch(value) and arrays.has_native_type(value) and arrays.has_data(value):
                weights.append(arrays.weight_in(value, name, storages))
                continue
            holders.append(weight := arrays.borrow(value, f"weight '{name}'"))
            if arrays.is_torch(value) or weight.device != "cpu" or weight.dtype not in native.DTYPES:
                raise InputError(f"weight '{name}': cannot take {weight.dtype} values on {weight.device}")
            weights.append(native.Weight(native.encode(name, "weight"), weight.as_native()))
        arrays.wait_for(storages)
        native.check(library.kilnrt_refit(self._handle, native.array(native.Weight, weights), len(weights)))

    def save(self, path: str | os.PathLike[str]) -> None:
        native.check(library.kilnrt_save(self._handle, _encode_path(path)))

    def __reduce__(self) -> tuple[Any, ...]:
        # Methods that are pickled together still share their session.
        return Engine, (self._session, self._method)

    def __copy__(self) -> "Engine":
        return Engine(copy.copy(self._session), self._method)

    def __repr__(self) -> str:
        def types(ports: list[dict[str, Any]]) -> str:
            return ", ".join(f"{port['dtype']}[{', '.join(map(str, port['shape']))}]" for port in ports)

        return f"Engine(({types(self.info['inputs'])}) -> ({types(self.info['outputs'])}) on {self.device})"


def _encode_path(path: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError("embedded null byte")
    return encoded


def _unpickle(
    contents: bytes, device: str | None, placement: Placement, specs: tuple[Any, Any] | None
) -> Engine:
    """The pickles of release 0.1.0 name it."""
    return Engine(deserialize(contents, device, lambda _: Origin(placement, specs)))


def load(
    path: str | os.PathLike[str],
    device: Any = None,
    *,
    threads: int = 0,
    weight_budget: int | None = None,
    allow_tf32: bool = True,
) -> Any:
    """Loads a .kiln file, or builds an engine from a .pt2 file. It needs no torch, and unpickles nothing.

    The default device is the one that a .kiln file was built for, if this machine has it; otherwise the
    first GPU, or else the CPU. An engine that chose its own device also takes torch tensors on the CPU.
    The file of a generator gives a Generator. `weight_budget` is as for Engine.set_weight_budget.
    `allow_tf32=False` overrules the TF32 flags that the file was built with.
    """
    tf32 = None if allow_tf32 else False
    options = native.options(
        arrays.device_named(device), None, tf32, tf32, threads=threads, weight_budget=weight_budget
    )
    handle = native.Handle(library.kilnrt_load, _encode_path(path), options)
    engine = Engine(Session.first(handle, lambda _: Origin(Placement(takes_host=device is None))))
    return Generator(engine) if SETTINGS_METHOD in engine.methods else engine


def _method(compiled: Any, name: str) -> Any:
    if not type(compiled).__module__.startswith(f"{__package__}."):
        raise TypeError(
            f"kilnrt.{name} takes what kilnrt.compile or kilnrt.load gave, not a {type(compiled).__name__}"
        )
    return getattr(compiled, name)


def save(compiled: Any, path: str | os.PathLike[str]) -> None:
    """Writes a .kiln file. The path holds the old file or all of the new one, whatever happens."""
    _method(compiled, "save")(path)


def refit(compiled: Any, state_dict: Mapping[str, Any]) -> None:
    """Replaces some or all weights, by name. On any error the engine stays as it was."""
    _method(compiled, "refit")(state_dict)
