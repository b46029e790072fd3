"""Measures, on a GPU, what a dynamic size and bfloat16 cost, a build from a warm cache, and memory."""

import argparse
import copy
import os
import sys
import tempfile
from contextlib import AbstractContextManager
from functools import partial
from threading import Barrier
from typing import Any

import torch

import kilnrt
from bench import accuracy, report, timing, zoo
from bench.cases import DEFAULT_CASES, measure_all, parse_case
from bench.measure import export
from bench.report import Row


def built(program: torch.export.ExportedProgram, inputs: zoo.Inputs) -> torch.nn.Module:
    engine = kilnrt.compile(program, require_full_compilation=True)
    engine(*inputs).sum().item()
    return engine


def eager_peak(model: torch.nn.Module, inputs: zoo.Inputs) -> int:
    """The most bytes that a call adds. Those of a first call include the workspace that cuBLAS keeps."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(*inputs)
    return int(torch.cuda.max_memory_allocated() - before)


def outside_torch() -> int:
    """Bytes in use on the GPU, as the driver counts them, less those that PyTorch holds."""
    free, total = torch.cuda.mem_get_info()
    return int(total - free - torch.cuda.memory_reserved())


def measure(case: str, _: argparse.Namespace, ready: Barrier, turn: AbstractContextManager[Any]) -> Row:
    name, _colon, batch = case.partition(":")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    try:
        exact, example = zoo.load(name, int(batch), "cuda")
        model, inputs = copy.deepcopy(exact).half(), zoo.in_precision(example, torch.float16)
        wide, wide_inputs = copy.deepcopy(exact).bfloat16(), zoo.in_precision(example, torch.bfloat16)
        variants = {
            "kilnrt": (export(model, inputs, dynamic=False), inputs),
            "dynamic": (export(model, inputs, dynamic=True), inputs),
            "bfloat16": (export(wide, wide_inputs, dynamic=False), wide_inputs),
        }
        row: Row = {"model": name, "batch": int(batch), "eager_bytes": eager_peak(model, inputs)}
        row["eager_tensor_bytes"] = eager_peak(model, inputs)
    finally:
        ready.wait()
    try:
        with turn, tempfile.TemporaryDirectory() as os.environ["KILNRT_CACHE_DIR"]:
            engines = {key: built(*variant) for key, variant in variants.items()}
            before = outside_torch()
            again, row["warm_s"] = timing.seconds(lambda: built(*variants["kilnrt"]))
            row["bytes"] = outside_torch() - before + again(*inputs).nbytes - again.info["memory"]["weights"]
            row["correct"] = True
            for key, (_program, given) in variants.items():
                eager, dtype = (wide, torch.bfloat16) if key == "bfloat16" else (model, torch.float16)
                judge = accuracy.Judge(exact, given)
                row["correct"] &= judge.error(engines[key]) <= accuracy.allowed_error(
                    judge.error(eager), dtype
                )
            calls = {key: partial(engines[key], *given) for key, (_program, given) in variants.items()}
            row["us"] = timing.race(dict(calls), "cuda")
    finally:
        # A process that ended would free its memory while another counts its own.
        ready.wait()
    return row


def cells(row: Row) -> dict[str, str]:
    times = row["us"]
    return {
        "model": row["model"] + ("" if row["correct"] else " WRONG"),
        "batch": str(row["batch"]),
        "static float16 (µs)": f"{times['kilnrt']:,.0f}",
        "dynamic": f"{times['dynamic'] / times['kilnrt'] - 1:+.0%}",
        "bfloat16": f"{times['bfloat16'] / times['kilnrt'] - 1:+.0%}",
        "warm build (s)": f"{row['warm_s']:.2f}",
        "beyond the weights (MB)": f"{row['bytes'] / 1e6:,.1f}",
        "eager's peak (MB)": f"{row['eager_bytes'] / 1e6:,.1f}",
        "its tensors alone (MB)": f"{row['eager_tensor_bytes'] / 1e6:,.1f}",
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.variants", description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, metavar="MODEL:BATCH")
    options = parser.parse_args(namespace=argparse.Namespace(device="cuda"))
    options.cases = options.cases or DEFAULT_CASES["cuda"]
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if rows := measure_all(measure, options):
        print(report.table([cells(row) for row in rows]))
    return 0 if sum(row["correct"] for row in rows) == len(options.cases) else 1


if __name__ == "__main__":
    sys.exit(main())
