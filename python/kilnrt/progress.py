"""Tells what a build is doing: to the logger "kilnrt", and on a terminal once it has taken a while."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

logger = logging.getLogger("kilnrt")
GRAPHS = 5  # the level, below DEBUG, at which whole networks are logged
LEVELS = {
    "graphs": GRAPHS,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "internal_errors": logging.CRITICAL,
}
PATIENCE = 3.0  # the seconds before a terminal shows anything

_current = threading.local()


class _Ticker(threading.Thread):
    """Keeps one line of the terminal up to date, and wipes it at the end."""

    def __init__(self, stream: Any) -> None:
        super().__init__(daemon=True)
        self.stream, self.doing, self.done = stream, "", threading.Event()

    def run(self) -> None:
        start = time.monotonic()
        if self.done.wait(PATIENCE):
            return
        while not self.done.is_set():
            self._show(f"KilnRT: {self.doing}, {time.monotonic() - start:.0f} s")
            self.done.wait(0.5)
        self._show("")

    def _show(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone
            print(f"\r\x1b[K{line}", end="", file=self.stream, flush=True)


def _is_watched() -> bool:
    """Log lines already show progress, and would break the ticker's line."""
    is_terminal = getattr(sys.stderr, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    return is_terminal and logger.getEffectiveLevel() == logging.WARNING


@contextlib.contextmanager
def _ticking(doing: str) -> Iterator[None]:
    ticker = getattr(_current, "ticker", None)
    is_first = ticker is None
    if ticker is None:
        if not _is_watched():
            yield
            return
        ticker = _current.ticker = _Ticker(sys.stderr)
        ticker.start()
    before, ticker.doing = ticker.doing, doing
    try:
        yield
    finally:
        ticker.doing = before
        if is_first:
            _current.ticker = None
            ticker.done.set()
            ticker.join()


@contextlib.contextmanager
def stage(doing: str) -> Iterator[None]:
    """Stages may nest. The terminal shows the innermost, and the time since the outermost began."""
    logger.info("%s", doing)
    start = time.monotonic()
    with _ticking(doing):
        yield
    logger.info("%s took %.1f s", doing, time.monotonic() - start)


@contextlib.contextmanager
def logging_at(level: int, path: Path | None = None) -> Iterator[None]:
    """Shows the log from that level up, on the standard error stream if nothing else would, and in a file."""
    handlers: list[logging.Handler] = [] if logger.hasHandlers() else [logging.StreamHandler()]
    handlers += [logging.FileHandler(path)] if path else []
    before = logger.level
    logger.setLevel(level)
    for handler in handlers:
        handler.setFormatter(logging.Formatter("KilnRT: %(message)s"))
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(before)
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()
