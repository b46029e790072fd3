"""Timers that treat every contender alike."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

Call = Callable[[], object]
T = TypeVar("T")

ROUNDS = 7


def seconds(function: Callable[[], T]) -> tuple[T, float]:
    """What the function returns, and how long it took."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def microseconds_per_call(call: Call, device: str) -> float:
    def burst(count: int) -> None:
        for _ in range(count):
            call()
        if device == "cuda":
            torch.cuda.synchronize()

    if device == "cpu":
        time.sleep(0.1)  # the last contender's threads spin for a while before they sleep
    is_short = seconds(lambda: burst(1))[1] < 0.004
    count = 30 if device == "cuda" and is_short else 3
    return seconds(lambda: burst(count))[1] * 1e6 / count


def race(calls: dict[str, Call], device: str) -> dict[str, float]:
    """Each call's median microseconds. The rounds are interleaved, so that drift affects all alike."""
    rounds = [{name: microseconds_per_call(c, device) for name, c in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def as_cuda_graph(call: Call) -> Call:
    """The call's GPU work alone, with no Python left in it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        call()
    side.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay
