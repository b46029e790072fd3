"""kilnrt.compile_generator."""

import gc
from typing import Any

from .. import compiler
from ..errors import ExportError, InputError
from .generator import Generator


def compile_generator(
    model: Any,
    *,
    max_length: int | None = None,
    max_batch: int = 32,
    cache_tokens: int | None = None,
    chunk_size: int = 512,
    device: Any = None,
    precision: Any = None,
    quantize: str | None = None,
    calibration: Any = None,
    **settings: Any,
) -> Generator:
    """Compiles a transformers language model, or the one in a folder or on the hub, for generation.

    A request's prompt and new tokens have at most `max_length` together: by default 4,096, or the model's
    limit. `max_batch` requests run at once, in a cache of `cache_tokens`, and others wait. A step takes at
    most `chunk_size` tokens. `device`, `precision`, `quantize` and other settings are compile's.
    `calibration` for `quantize` is a list of typical prompts, as token ids.
    """
    from ..pytorch.generation import decoder, loading, methods

    sizes = {"max_length": max_length, "max_batch": max_batch, "cache_tokens": cache_tokens}
    for name, size in {**sizes, "chunk_size": chunk_size}.items():
        is_default = size is None and name in ("max_length", "cache_tokens")
        if not is_default and not (isinstance(size, int) and 0 < size < 2**31):
            raise InputError(f"{name} must be a positive integer, got {size!r}")
    model, device = loading.model_and_device(model, device, precision)
    wishes = methods.Wishes(
        max_length, max_batch, cache_tokens, chunk_size, str(device), precision, quantize, calibration
    )
    try:
        programs = methods.export_all(model, wishes)
    except ExportError as error:
        # Its last line is advice for compile's arguments.
        decoder.refuse(model, str(error).rpartition("\n")[0])
    engine = compiler.compile(programs, device=device, precision=precision, **settings).engine
    # Tracing leaves so much garbage that collecting it later would stall the first streams for half a second.
    del programs
    gc.collect()
    return Generator(engine)
