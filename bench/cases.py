"""The benchmark's cases, and a process for each."""

import argparse
import multiprocessing
import re
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from bench import zoo
from bench.report import Row

AT_BATCH_32 = "resnet50", "mobilenet_v3", "convnext_tiny", "vit_b16", "bert_base", "core_ops"
DEFAULT_CASES = {
    "cpu": [f"{name}:1" for name in zoo.MODELS],
    "cuda": [f"{name}:1" for name in zoo.MODELS if name != "core_ops"] + [f"{n}:32" for n in AT_BATCH_32],
}


def parse_case(text: str, models: Collection[str] = zoo.MODELS) -> str:
    name, _, batch = text.partition(":")
    if name not in models or not re.fullmatch(r"([1-9]\d*)?", batch):
        raise argparse.ArgumentTypeError(f"{text!r} is not MODEL:BATCH with one of {', '.join(models)}")
    return f"{name}:{batch or 1}"


def measure_all(measure: Callable[..., Row], options: argparse.Namespace) -> list[Row]:
    """The rows of the cases that ran. On a GPU they get ready side by side, which saves minutes."""
    width = len(options.cases) if options.device == "cuda" else 1
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        ready, turn = manager.Barrier(width), manager.Lock()

        def in_own_process(case: str) -> Row | None:
            with ProcessPoolExecutor(1, spawn) as process:
                try:
                    row = process.submit(measure, case, options, ready, turn).result()
                except Exception as error:
                    print(f"{case} failed: {type(error).__name__}: {error}", file=sys.stderr)
                    return None
            print(f"{case}: {row['us']['kilnrt']:.0f} us", file=sys.stderr)
            return row

        with ThreadPoolExecutor(width) as threads:
            return [row for row in threads.map(in_own_process, options.cases) if row]
