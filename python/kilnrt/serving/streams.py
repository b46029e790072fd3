"""Serves a generator: a response for each token, and then an empty one that ends the request."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from ..generation.generator import Generator
from .messages import failure, success
from .tensors import array_of


class Streams:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        # Threads that wait for tokens share the generator's steps. More than a batch would only wait too.
        self._threads = ThreadPoolExecutor(generator.status()["max_batch"])

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            given = {tensor.name(): array_of(tensor).copy() for tensor in request.inputs()}
            self._threads.submit(self._serve, given, request.get_response_sender())

    def finish(self) -> None:
        self._threads.shutdown()

    def _serve(self, given: dict[str, Any], sender: Any) -> None:
        last = None
        try:
            self._stream(given, sender)
        except Exception as error:
            last = failure(error)
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _stream(self, given: dict[str, Any], sender: Any) -> None:
        prompt = given.pop("input_ids" if "input_ids" in given else "input_features")
        settings = {name: x if name == "stop_tokens" else x.item() for name, x in given.items()}
        tokens: Any = self._generator.stream(prompt, **settings)
        with contextlib.closing(tokens):
            while not sender.is_cancelled() and (token := next(tokens, None)) is not None:
                sender.send(success({"token": np.array([token], np.int64)}))
