"""A compiled language model, its cache and its scheduler."""

import ctypes
import json
import math
import operator
import os
from collections.abc import Iterable, Iterator
from ctypes import POINTER, c_double, c_int64, c_size_t, c_uint64
from typing import Any

import numpy as np

from ..core import native
from ..core.native import library
from ..errors import InputError

# An engine with this method is a generator's. src/kilnrt/generate/settings.cpp reads what it gives.
SETTINGS_METHOD = "generator_settings_1"


class _Request(ctypes.Structure):
    _fields_ = [
        ("size", c_size_t),
        ("prompt", POINTER(c_int64)),
        ("prompt_length", c_size_t),
        ("features", POINTER(native.Tensor)),
        ("max_new_tokens", c_int64),
        ("temperature", c_double),
        ("top_k", c_int64),
        ("top_p", c_double),
        ("seed", POINTER(c_uint64)),
        ("stop_tokens", POINTER(c_int64)),
        ("stop_token_count", c_size_t),
    ]


class Generator:
    """Continues lists of token ids. Any number of threads may use it at once, and they share its steps."""

    def __init__(self, engine: Any) -> None:
        """Use kilnrt.compile_generator or kilnrt.load."""
        self.engine = engine
        self._handle = native.Handle(
            library.kilnrt_generator_create,
            engine._handle,
            kept=engine._handle.kept,
            free=library.kilnrt_generator_free,
        )

    def generate(self, prompts: Iterable[Any], max_new_tokens: int = 64, **settings: Any) -> list[list[int]]:
        """The new tokens of each prompt. The settings are those of `stream`.

        If a prompt is bad, InputError says which, and none of these is run.
        """
        generations: list[native.Handle] = []
        try:
            for prompt in prompts:
                try:
                    generations.append(self._start(prompt, max_new_tokens, **settings))
                except InputError as error:
                    raise InputError(f"prompt {len(generations)}: {error}") from None
            return [list(_tokens_of(generation)) for generation in generations]
        finally:
            for generation in generations:
                generation.free()

    def stream(self, prompt: Any, max_new_tokens: int = 64, **settings: Any) -> Iterator[int]:
        """The new tokens, as they come. Closing or dropping the iterator ends the request.

        `temperature` 0 is greedy; above it, `top_k` and `top_p` narrow the draw, and `seed` repeats it.
        The tokens end with one of `stop_tokens`, by default the model's, or at the generator's max_length.
        """
        return _tokens_of(self._start(prompt, max_new_tokens, **settings))

    def _start(
        self,
        prompt: Any,
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> native.Handle:
        request = _Request(ctypes.sizeof(_Request))
        request.max_new_tokens = _integer(max_new_tokens, "max_new_tokens")
        request.temperature = _real(temperature, "temperature")
        request.top_k = _integer(top_k or 0, "top_k")
        # To C, 0 is the default. Here, as in transformers, it leaves the likeliest token.
        request.top_p = 1 if top_p is None else _real(top_p, "top_p") or math.ulp(0)
        if seed is not None:
            request.seed = ctypes.pointer(c_uint64(_integer(seed, "seed", wraps=True)))
        if stop_tokens is not None:
            request.stop_tokens, request.stop_token_count = _token_array(stop_tokens, "stop_tokens")
        if (features := _features(prompt)) is not None:
            request.features = ctypes.pointer(native.tensor(features.ctypes.data, "float32", features.shape))
        else:
            request.prompt, request.prompt_length = _token_array(prompt, "a prompt")
        return native.Handle(
            library.kilnrt_generate,
            self._handle,
            ctypes.byref(request),
            kept=self._handle,
            free=library.kilnrt_generation_free,
        )

    def status(self) -> dict[str, int]:
        """Its limits, the use of its cache, and counts of its work so far."""
        return dict(json.loads(native.text(library.kilnrt_generator_status, self._handle)))

    @property
    def device(self) -> str:
        return str(self.engine.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        self.engine.save(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.engine,)

    def __repr__(self) -> str:
        status = self.status()
        return (
            f"Generator(max_length={status['max_length']}, max_batch={status['max_batch']} on {self.device})"
        )


def _tokens_of(generation: native.Handle) -> Iterator[int]:
    token = c_int64()
    try:
        while True:
            native.check(library.kilnrt_next_token(generation, ctypes.byref(token)))
            if token.value < 0:
                return
            yield token.value
    finally:
        generation.free()


def _integer(value: Any, name: str, wraps: bool = False) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be an integer, got {value!r}") from None
    if not wraps and abs(number) >= 2**63:
        raise InputError(f"{name} is out of range: {number}")
    return number


def _real(value: Any, name: str) -> float:
    if not hasattr(value, "__float__"):
        raise InputError(f"{name} must be a number, got {value!r}")
    return float(value)


def _token_array(tokens: Any, name: str) -> tuple[Any, int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise InputError(f"{name} must be a list of token ids, got {tokens!r:.60}")
    ids = [_integer(token, f"each token of {name}") for token in tokens]
    return native.array(c_int64, ids), len(ids)


def _features(prompt: Any) -> Any:
    """A floating-point array or tensor as dense float32, and None for anything else."""
    if "float" not in str(getattr(prompt, "dtype", "")):
        return None
    return np.ascontiguousarray(
        prompt.detach().float().cpu() if hasattr(prompt, "cpu") else prompt, np.float32
    )
