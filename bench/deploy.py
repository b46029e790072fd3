"""Measures what deploying costs: the time to a first result, a build's memory, and how builds scale.

    python -m bench.deploy [MODEL ...] [--device cuda] [--blocks 50]

Each figure comes from a new process, which has no torch and an empty kernel cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from . import zoo

# With a .npz file it times a load and the first call; otherwise a build, which it then saves.
CHILD = """
import ctypes, json, sys, time
import kilnrt, numpy

source, other, device = sys.argv[1:]
if device == "cuda":
    driver = ctypes.CDLL("libcuda.so.1")
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
inputs = list(numpy.load(other).values()) if other.endswith(".npz") else None
start = time.perf_counter()
engine = kilnrt.load(source, device)
if inputs:
    engine(*inputs)
seconds = time.perf_counter() - start
if not inputs:
    kilnrt.save(engine, other)
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
weights = engine.info["memory"]["weights"]
print(json.dumps({"seconds": seconds, "peak_mb": peak * 1024 / 1e6, "weights_mb": weights / 1e6}))
"""


def in_new_process(source: Path, other: Path, device: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-c", CHILD, str(source), str(other), device]
        return dict(
            json.loads(subprocess.check_output(command, env=os.environ | {"KILNRT_CACHE_DIR": cache}))
        )


def deploy(name: str, device: str, folder: Path) -> str:
    model, inputs = zoo.load(name)
    if device == "cuda":
        model, inputs = model.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)
    torch.export.save(torch.export.export(model, inputs), folder / "model.pt2")
    np.savez(folder / "inputs.npz", *inputs)
    build = in_new_process(folder / "model.pt2", folder / "model.kiln", device)
    first = in_new_process(folder / "model.kiln", folder / "inputs.npz", device)
    return (
        f"{name}: {build['weights_mb']:.0f} MB of weights, built in {build['seconds']:.2f} s with a peak of "
        f"{build['peak_mb']:.0f} MB; first result {first['seconds']:.2f} s after load"
    )


class Block(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.layer_norm(x + super().forward(x).sigmoid() * x, x.shape[-1:])


def scaling(blocks: int, device: str, folder: Path) -> str:
    figures = []
    for count in (blocks, 10 * blocks):
        model = torch.nn.Sequential(*(Block(16, 16) for _ in range(count)))
        program = torch.export.export(model, (torch.randn(4, 16),))
        torch.export.save(program, folder / "model.pt2")
        seconds = min(
            in_new_process(folder / "model.pt2", folder / "model.kiln", device)["seconds"] for _ in range(3)
        )
        figures.append(f"{len(program.graph.nodes)} nodes build in {seconds:.3f} s")
    return ", ".join(figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["resnet50", "bert_base"])
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--blocks", type=int, default=50, help="in the smaller of the two graphs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in options.models:
            print(deploy(name, options.device, Path(folder)), flush=True)
        print(scaling(options.blocks, options.device, Path(folder)))


if __name__ == "__main__":
    main()
