"""Serves an engine with state: each of Triton's sequences is a session."""

import time
from typing import Any

import triton_python_backend_utils as triton

from ..core import arrays
from ..engine import Engine
from ..errors import InputError
from .messages import Methods, failure


class Sequences:
    def __init__(self, engine: Engine, idle_seconds: float) -> None:
        self._engine, self._methods = engine, Methods(engine)
        # Triton does not say when it gives up on a sequence. Twice its limit leaves time for its queue.
        self._lifetime = 2 * idle_seconds
        self._sessions: dict[int | str, tuple[dict[str, Engine], float]] = {}  # with the time of last use

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            try:
                responses.append(self._answer(request))
            except Exception as error:
                responses.append(failure(error))
            if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self._sessions.pop(request.correlation_id(), None)
        oldest = time.monotonic() - self._lifetime
        self._sessions = {key: kept for key, kept in self._sessions.items() if kept[1] >= oldest}
        return responses

    def _answer(self, request: Any) -> Any:
        key = request.correlation_id()
        session, _ = self._sessions.pop(key, (None, 0))
        if request.flags() & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            session = self._engine.session().methods
        if session is None:
            raise InputError(
                f"sequence {key!r} has lost its state, to a failed call or a long wait: start it again"
            )
        self._sessions[key] = session, time.monotonic()
        method = self._methods.asked_for(request)
        inputs = method.read(request)
        try:
            results = method.run(session[method.name], inputs)
        except Exception:
            del self._sessions[key]
            # Bad sizes are refused before anything runs. A bad index shows only once the state has changed.
            if not _takes_sizes(session[method.name], inputs):
                self._sessions[key] = session, time.monotonic()
            raise
        self._sessions[key] = session, time.monotonic()
        return method.response(results)


def _takes_sizes(engine: Engine, inputs: list[Any]) -> bool:
    shapes = [arrays.borrow(x, "an input").shape for x in inputs]
    try:
        engine.prepare(*shapes)
    except InputError:
        return False
    return True
