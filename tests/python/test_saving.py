"""What saving takes and leaves behind, for every kind of output."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import kilnrt
from harness import PROGRAM, run_python

SAVERS = {
    "kilnrt": lambda program, path: kilnrt.save(kilnrt.compile(program), path),
    "onnx": lambda program, path: kilnrt.save_onnx(program, path, external_data=True),
    "tensorrt": kilnrt.save_tensorrt,
}


def linear(width):
    return torch.export.export(nn.Linear(width, width).eval(), (torch.ones(1, width),))


@pytest.mark.parametrize("target", SAVERS)
def test_a_private_file_stays_private_behind_its_link(target, tmp_path):
    path, link = tmp_path / "model", tmp_path / "latest"
    path.touch(0o600)
    link.symlink_to(path.name)
    SAVERS[target](linear(32), link)
    assert link.is_symlink() and path.stat().st_size > 0
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
    assert set(os.listdir(tmp_path)) == {"model", "latest"} | ({"model.data"} if target == "onnx" else set())
    if target == "onnx":
        assert onnx.load(link) == onnx.load(path)


def test_state_of_zeros_takes_no_space_until_it_is_written(tmp_path):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(1 << 15, 1024))

        def forward(self, x, at):
            return self.rows.index_copy_(0, at, x)[:2].sum(0)

    example = torch.ones(1, 1024), torch.tensor([0])
    kilnrt.save(kilnrt.compile(Cache().eval(), example, device="cpu"), tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < 4096
    script = """
import kilnrt, numpy
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
before = peak()
engine = kilnrt.load("model.kiln", "cpu")
kilnrt.save(engine, "again.kiln")
print(peak() - before, *(engine(numpy.ones((1, 1024), "f"), numpy.array([at]))[0] for at in (9, 0, 1)))
"""
    growth, *sums = map(float, run_python("-c", script, cwd=tmp_path).split())
    assert growth < 32 << 20 and sums == [0, 1, 2]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "model.pt2"
    torch.export.save(linear(4096), path)
    yield path
    path.unlink()


def bytes_written(process):
    return int(Path(f"/proc/{process.pid}/io").read_text().split()[3])


@pytest.mark.parametrize("target", SAVERS)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_build_leaves_nothing(target, stop, large, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    options = {"kilnrt": ["--device", "cpu"], "onnx": [], "tensorrt": ["--python", sys.executable]}[target]
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": str(Path(kilnrt.__file__).parents[1])}
    command = [PROGRAM, "build", large, "--target", target, "-o", path, *options]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as build:
        while build.poll() is None and bytes_written(build) < 1 << 20:
            time.sleep(0.0005)
        build.send_signal(stop)
        build.communicate()  # also waits for the builder of a plan, which shares the pipe
    assert os.listdir(tmp_path) == ["model"]
    # On a busy machine the signal may come too late.
    assert path.read_bytes() == b"old" or path.stat().st_size > 4 * 4096**2
    path.unlink()
