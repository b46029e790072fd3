"""Times kilnrt beside eager PyTorch and its peers in one run, and checks its answers.

The peer "compile" is torch.compile with frozen weights and channels-last tensors. On a GPU it is replayed
as one CUDA graph, so it pays for no Python, while kilnrt gets the model and its inputs untouched and is
timed through an ordinary call. Each case has a process of its own and, unless --warm, empty caches.
"""

import argparse
import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import floor, large, peers, report, zoo
from bench.cases import DEFAULT_CASES, measure_all, parse_case
from bench.measure import measure


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    any_case = partial(parse_case, models=zoo.MODELS | large.MODELS)
    parser.add_argument("cases", nargs="*", type=any_case, metavar="MODEL:BATCH")
    parser.add_argument("--suite", choices=["small", "large"], default="small", help="if no case is named")
    parser.add_argument("--device", choices=DEFAULT_CASES, help="default: cuda where there is one")
    parser.add_argument(
        "--dtype", choices=["float32", "float16", "bfloat16"], help="default: float16 on cuda"
    )
    parser.add_argument("--peers", nargs="*", choices=["compile", *peers.FROM_ONNX], default=["compile"])
    parser.add_argument(
        "--dynamic", action="store_true", help="build the engine for any batch size and length"
    )
    parser.add_argument(
        "--precision", choices=["float16", "bfloat16"], help="also time an engine built with this precision"
    )
    parser.add_argument(
        "--quantize", choices=["fp8", "int8", "int4"], help="also time a quantised engine, and the peers' own"
    )
    parser.add_argument("--warm", action="store_true", help="use the compilers' usual disk caches")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    options = parser.parse_args()
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    options.dtype = options.dtype or ("float16" if options.device == "cuda" else "float32")
    options.cases = options.cases or (
        large.CASES if options.suite == "large" else DEFAULT_CASES[options.device]
    )
    if options.dynamic and any(case.partition(":")[0] in large.MODELS for case in options.cases):
        parser.error("the large models are timed at fixed sizes only")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if options.device == "cuda" and set(options.peers) & set(peers.FROM_ONNX):
        parser.error("ONNX Runtime and OpenVINO are timed on the CPU only")
    return options


def describe_machine(options: argparse.Namespace) -> dict[str, Any]:
    if options.device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{processor[0] if processor else os.uname().machine}, {torch.get_num_threads()} threads"
    rates = floor.peak_rates(options.device, getattr(torch, options.dtype))
    return {"name": name, "torch": torch.__version__, "dtype": options.dtype, **rates}


def main() -> int:
    options = parse_options()
    machine = describe_machine(options)
    rows = measure_all(measure, options)
    for row in rows:
        row["floor_us"] = floor.floor_us(row, machine)
    results = {"machine": machine, "cases": rows}
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    if rows:
        print(report.markdown(results))
    return 0 if sum(row["correct"] for row in rows) == len(options.cases) else 1


if __name__ == "__main__":
    sys.exit(main())
