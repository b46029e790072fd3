"""One session of an engine: a runner for each method, all on the same state."""

import ctypes
import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from . import native
from .calls import Placement, Runner
from .native import library
from .signature import Signature


class Origin(NamedTuple):
    """What only Python knows of a method, and an engine file lacks."""

    placement: Placement
    specs: tuple[Any, Any] | None = None  # the program's own TreeSpecs


class Method(NamedTuple):
    runner: Runner
    signature: Signature
    origin: Origin


class Session:
    def __init__(self, methods: dict[str, Method]) -> None:
        self.methods = methods

    @classmethod
    def first(cls, handle: native.Handle, origin_of: Callable[[str], Origin]) -> "Session":
        """That of a new engine."""
        methods: dict[str, Method] = {}
        while (name := library.kilnrt_method_name(handle, len(methods))) is not None:
            own, origin = _method_of(handle, name), origin_of(_text_of(name))
            info = json.loads(native.text(library.kilnrt_describe, own, b"json"))
            signature = Signature(info["signature"], origin.specs)
            methods[_text_of(name)] = Method(Runner(own, info, origin.placement), signature, origin)
        return cls(methods)

    def another(self) -> "Session":
        runner = self._runner()
        handle = native.Handle(library.kilnrt_session, runner.handle, kept=runner.handle.kept)
        methods = {}
        for name, method in self.methods.items():
            own = _method_of(handle, name.encode(errors="surrogateescape"))
            methods[name] = method._replace(runner=Runner(own, method.runner.info, method.origin.placement))
        return Session(methods)

    def _runner(self) -> Runner:
        return next(iter(self.methods.values())).runner

    def serialized(self) -> io.BytesIO:
        """Its .kiln file."""
        contents = io.BytesIO()

        def write(address: int, size: int) -> None:
            contents.write((ctypes.c_char * size).from_address(address))

        native.check(library.kilnrt_serialize(self._runner().handle, library.kilnrt_python_write, write))
        return contents

    def __reduce__(self) -> tuple[Any, ...]:
        runner = self._runner()
        device = runner.info["device"] if runner.info["device"] == "cuda-emulated" else None
        origins = {name: method.origin for name, method in self.methods.items()}
        return _unpickle, (self.serialized().getvalue(), device, origins)


def _text_of(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _method_of(handle: native.Handle, name: bytes) -> native.Handle:
    return native.Handle(library.kilnrt_method, handle, name, kept=handle.kept)


def deserialize(contents: bytes, device: str | None, origin_of: Callable[[str], Origin]) -> Session:
    handle = native.Handle(library.kilnrt_deserialize, contents, len(contents), native.options(device))
    return Session.first(handle, origin_of)


def _unpickle(contents: bytes, device: str | None, origins: dict[str, Origin]) -> Session:
    return deserialize(contents, device, origins.__getitem__)
