"""kilnrt.save_triton. The library writes the files, as it does for `kilnrt build --target triton`."""

import ctypes
import json
import operator
import os
from typing import Any

from ..core import native
from ..engine import Engine, _encode_path
from ..errors import UnsupportedError


def save_triton(
    compiled: Any, folder: str | os.PathLike[str], *, max_batch_size: int | None = None
) -> dict[str, Any]:
    """Writes an engine or a generator as a model of a Triton repository, such as "repository/name".

    Triton joins requests into batches if the model's rows are independent: up to `max_batch_size`, by default
    as exported, and never if that is 0. Gives the files, the tensors as clients see them, and that size.
    """
    engine = getattr(compiled, "engine", compiled)
    if not isinstance(engine, Engine):
        if report := getattr(compiled, "report", None):
            raise UnsupportedError(
                f"the server runs without PyTorch, but these operators need it:\n{report.list_fallbacks()}"
            )
        raise TypeError(
            f"save_triton takes what kilnrt.compile or kilnrt.load gave, not a {type(compiled).__name__}"
        )
    limit = None
    if max_batch_size is not None:
        limit = ctypes.byref(ctypes.c_int64(max(-1, min(operator.index(max_batch_size), 2**63 - 1))))
    summary = native.text(native.library.kilnrt_write_triton, engine._handle, _encode_path(folder), limit)
    return dict(json.loads(summary))
