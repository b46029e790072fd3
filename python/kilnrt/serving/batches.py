"""Serves an engine with no state, and joins the requests that Triton has gathered."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine import Engine
from .messages import Method, Methods, failure


class Batches:
    def __init__(self, engine: Engine, is_batched: bool) -> None:
        self._engines, self._methods = engine.methods, Methods(engine, is_batched)
        self._is_batched = is_batched

    def execute(self, requests: list[Any]) -> list[Any]:
        responses: dict[int, Any] = {}
        groups: dict[tuple[Method, Any], dict[int, list[Any]]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                method = self._methods.asked_for(request)
                inputs = method.read(request)
            except Exception as error:
                responses[index] = failure(error)
                continue
            # Padding could change an answer, so only rows of one shape are joined.
            can_join = self._is_batched and all(isinstance(x, np.ndarray) for x in inputs)
            groups[method, tuple(x.shape[1:] for x in inputs) if can_join else index][index] = inputs
        for (method, _), calls in groups.items():
            responses |= zip(calls, self._answers(method, list(calls.values())), strict=True)
        return [responses[index] for index in range(len(requests))]

    def _answers(self, method: Method, calls: Sequence[list[Any]]) -> list[Any]:
        if len(calls) > 1:
            # If the batch fails, running each alone shows whose fault it was.
            with contextlib.suppress(Exception):
                return self._together(method, calls)
        return [self._alone(method, inputs) for inputs in calls]

    def _together(self, method: Method, calls: Sequence[list[Any]]) -> list[Any]:
        inputs = [np.concatenate(parts) for parts in zip(*calls, strict=True)]
        ends = np.cumsum([len(call[0]) for call in calls[:-1]])
        results = [np.split(x, ends) for x in method.run(self._engines[method.name], inputs)]
        return [method.response([parts[index] for parts in results]) for index in range(len(calls))]

    def _alone(self, method: Method, inputs: list[Any]) -> Any:
        try:
            return method.response(method.run(self._engines[method.name], inputs))
        except Exception as error:
            return failure(error)
