"""Turns a failure of torch.export into a few lines: the model's own line, the cause and what to do."""

import contextlib
import logging
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from ..errors import Error, ExportError

_LIBRARIES = tuple(f"{path}/" for path in (torch.__path__[0], Path(__file__).parents[1]))
_STANDARD = str(Path(contextlib.__file__).parent)

# By a pattern of the exception's class and message: the cause, with {} for the pattern's group, and advice.
_ADVICE = {
    r"GuardOnDataDependentSymNode|DataDependentOutputException": (
        "Python needs a value here that depends on the contents of a tensor",
        "Write the choice with torch.where or torch.cond, the loop with torch.while_loop, and len(x) as "
        "x.shape[0], or state what holds with torch._check.",
    ),
    r"(?s)Constraints violated.*?\n\s*- ([^\n]*)": (
        "the model does not allow the sizes that were given as dynamic: {}",
        "Narrow that range, make that axis fixed, or mark it torch.export.Dim.AUTO.",
    ),
    r"Found <class '([\w.]*Cache)'> in output": (
        "the model returns a {}",
        "Pass use_cache=False, or generate with kilnrt.compile_generator.",
    ),
    r"(?:Found|Unsupported input type) <class '([\w.<>]*)'>": (
        "an argument or a result is a {}",
        "Pass and return tensors, numbers, and tuples, lists and dicts of them, or register the class with "
        "torch.utils._pytree.register_pytree_node.",
    ),
    r"\.numpy\(\) is not supported|Cannot access data pointer": (
        "it hands a tensor's memory to code outside PyTorch",
        "Use torch's own operators, or wrap that code in a torch.library.custom_op.",
    ),
}
_OTHERWISE = 'Check that the model runs on these inputs, or use torch.compile(model, backend="kilnrt").'


def _is_own(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "-packages/" not in file
    return not file.startswith(("<", *_LIBRARIES)) and not is_standard


def _first_line(text: str) -> str:
    line = text.strip().partition("\n")[0]
    return line if len(line) <= 300 else f"{line[:300]}..."


def _describe(error: Exception, frames: list[traceback.FrameSummary]) -> str:
    text = f"{type(error).__name__}: {error}"
    cause, advice = _first_line(text), _OTHERWISE
    for pattern, words in _ADVICE.items():
        if found := re.search(pattern, text):
            cause, advice = words[0].format(*map(_first_line, found.groups())), words[1]
            break
    places = [f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}' for f in frames[-1:]]
    return "\n".join([f"PyTorch cannot export the model: {cause}", *places, advice])


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    """PyTorch would also print the graph so far, and log the failure with its own traceback."""

    def is_news(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR and not str(record.msg).startswith("Unable to find user code")

    loggers = [
        logging.getLogger(f"torch.{name}")
        for name in (
            "_subclasses.fake_tensor",
            "fx.experimental.recording",
            "fx.experimental.symbolic_shapes",
        )
    ]
    try:
        for logger in loggers:
            logger.addFilter(is_news)
        with mock.patch("torch.export._trace.print", create=True):
            yield
    except (Error, Warning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        text = f"{type(error).__name__}: {error}"
        is_known = any(re.search(pattern, text) for pattern in _ADVICE)
        # What the model itself raises, or a call that does not fit it, is no matter of export.
        if not is_known and (_is_own(frames[-1].filename) or not isinstance(error, RuntimeError)):
            raise
        short = ExportError(_describe(error, [frame for frame in frames if _is_own(frame.filename)]))
        short.original = error
        raise short from None
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)
