"""The native `kilnrt` program."""

import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2

from bench import accuracy, zoo
from harness import PROGRAM, Call, assert_close


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(5, 3), nn.Linear(3, 2)

    def forward(self, x, ids):
        return self.linear(x + self.table(ids)[:, None]).relu(), ids > 1


def command(*arguments, status=0):
    done = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def answer(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model, batch = tmp_path_factory.mktemp("deux modèles"), Model(), Dim("batch", min=1, max=8)
    example = torch.randn(2, 4, 3), torch.tensor([0, 1])
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=({0: batch}, {0: batch})), folder / "model.pt2"
    )
    return folder / "model.pt2", model


def files(folder, *arrays):
    for index, array in enumerate(arrays):
        np.save(folder / f"in {index}.npy", array)
    return [folder / f"in {index}.npy" for index in range(len(arrays))]


def outputs(folder):
    return [np.load(path) for path in sorted(folder.glob("output_*.npy"))]


def test_build_then_run_in_any_layout(saved, device, tmp_path):
    source, model = saved
    built = answer("build", source, "-o", tmp_path / "model.kiln", "--device", device, "--shape", "x=3x4x3")
    assert built["bytes"] == (tmp_path / "model.kiln").stat().st_size
    x, ids = torch.randn(3, 4, 3), torch.tensor([4, 0, 2])
    for path, order, endian in [(source, "C", "<"), (built["file"], "F", ">")]:
        inputs = files(tmp_path, x.numpy().astype(endian + "f4", order), ids.numpy().astype(endian + "i8"))
        command("run", path, *inputs, "-o", tmp_path / order / "out", "--device", device)
        assert_close(outputs(tmp_path / order / "out"), model(x, ids))


class Tally(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        return self.work(self.total, x)


def package(path, **methods):
    programs = {name: torch.export.export(Tally(work), (torch.ones(2),)) for name, work in methods.items()}
    package_pt2(path, exported_programs=programs)
    return path


def test_methods_and_sessions(device, tmp_path):
    source = package(tmp_path / "both.pt2", times=torch.mul, add=lambda total, x: total.add_(x) + 1)
    first, second = tmp_path / "first.kiln", tmp_path / "second.kiln"
    command("build", source, "-o", first, "--device", device)
    shown = answer("inspect", first, "--method", "add")
    assert (shown["methods"], shown["method"], shown["memory"]["state"]) == (["times", "add"], "add", 8)

    x = files(tmp_path, np.float32([2, 3]))
    command("run", first, *x, "--method", "add", "-o", tmp_path / "out", "--save", second)
    command("run", second, *x, "-o", tmp_path / "out")
    assert_close(outputs(tmp_path / "out"), torch.tensor([6.0, 12]))

    timed = answer("bench", first, "--method", "add", "--sessions", 3, "--iterations", 6)["sessions"]
    assert timed["count"] == 3
    assert timed["us"] > 0
    assert "it has times, add" in command("inspect", first, "--method", "sub", status=4).stderr
    assert "would replace" in command("run", first, *x, "-o", tmp_path, "--save", first, status=1).stderr


def test_a_package_serves_for_its_model_whatever_else_it_holds(tmp_path):
    def spectrum(total, x):
        return torch.linalg.svdvals(x.reshape(1, -1))

    done = command("inspect", package(tmp_path / "a.pt2", other=spectrum, model=torch.mul), "--json")
    assert json.loads(done.stdout)["methods"] == ["forward"]
    assert "only the program 'model' was built" in done.stderr
    done = command("inspect", package(tmp_path / "b.pt2", other=spectrum, times=torch.mul), status=3)
    assert "method 'other'" in done.stderr


def test_numbers_bfloat16_and_changed_inputs(tmp_path):
    def function(x, n, flags):
        flags.logical_not_()
        return x * n, x.sum().half(), x[:0]

    x, flags = torch.tensor([1.5, -2]).bfloat16(), torch.tensor([True, False])
    shapes = ((None, Dim.DYNAMIC, None),)
    torch.export.save(
        torch.export.export(Call(function), (x, 3, flags), dynamic_shapes=shapes), tmp_path / "m.pt2"
    )
    command("run", tmp_path / "m.pt2", *files(tmp_path, x.float(), 4, [True, False]), "-o", tmp_path)
    assert_close(outputs(tmp_path), (4 * x.float(), x.sum().half(), torch.empty(0)))
    assert np.load(tmp_path / "updated_input_2.npy").tolist() == [False, True]


def test_bench(saved, device, tmp_path):
    options = "--device", device, "--iterations", 20, "--shape", "ids=5"
    report = answer("bench", saved[0], *options, "--trace", tmp_path / "trace.json")
    latency = report["latency_us"]
    assert report["calls"] == 20
    assert [port["shape"] for port in report["inputs"]] == [[5, 4, 3], [5]]
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events] == [step["us"] for step in report["steps"]] != []
    assert "p99" in command("bench", saved[0], *options).stdout


def test_inspect(saved, tmp_path):
    report = answer("inspect", saved[0], "--dot", tmp_path / "plan.dot")
    assert report["inputs"][0]["min_shape"] == [1, 4, 3] and report["inputs"][0]["max_shape"] == [8, 4, 3]
    assert report["memory"]["weights"] == sum(p.nbytes for p in saved[1].parameters())
    assert (tmp_path / "plan.dot").read_text().count("shape=") == 4 + len(report["steps"])
    assert "from [1, 4, 3] to [8, 4, 3]" in command("inspect", saved[0]).stdout
    assert "linear.weight" in command("inspect", saved[0], "--show", "network").stdout


def test_failures_give_a_status_and_one_line(saved, tmp_path):
    source, out = saved[0], tmp_path / "out"
    x, ids, bad_ids, objects, cut = files(tmp_path, np.ones((1, 4, 3), "f4"), [0], [5], [{}], np.ones(9))
    cut.write_bytes(cut.read_bytes()[:-1])
    torch.export.save(torch.export.export(Call(torch.linalg.eigvalsh), (torch.eye(2),)), tmp_path / "odd.pt2")
    for arguments, status, cause in [
        ([], 2, "expected build, run, bench, inspect or generate"),
        (["build", source], 2, "--output is required"),
        (["build", source, "-o", source], 1, "would replace the model"),
        (["build", source, "-o", out / "model.kiln"], 1, "cannot write"),
        (["inspect", tmp_path / "missing.pt2"], 1, "No such file"),
        (["inspect", source, "--device", "tpu"], 1, "unknown device 'tpu'"),
        (["inspect", tmp_path / "odd.pt2"], 3, "linalg_eigvalsh"),
        (["run", source, x, "-o", out], 4, "expected 2 .npy files (x, ids), got 1"),
        (["run", source, ids, x, "-o", out], 4, "input 'x': expected float32"),
        (["run", source, x, bad_ids, "-o", out], 4, "index"),
        (["bench", source, "--shape", "ids=9"], 4, "from 1 to 8"),
        (["bench", source, "--shape", "y=1"], 4, "the names are x, ids"),
        (["run", source, x, objects, "-o", out], 5, "'|O'"),
        (["run", source, x, cut, "-o", out], 5, "71 bytes"),
        (["inspect", x], 5, "in 0.npy"),
    ]:
        (line,) = command(*arguments, *["--quiet"] * bool(arguments), status=status).stderr.splitlines()
        assert cause in line
    assert not out.exists()
    assert json.loads(command("inspect", x, "--json", status=5).stdout)["error"]["kind"] == "FormatError"


@pytest.mark.heavy
def test_resnet50_from_a_plain_export(device, tmp_path, monkeypatch):
    model, inputs = zoo.load("resnet50")
    torch.export.save(torch.export.export(model, inputs), tmp_path / "resnet50.pt2")
    judge = accuracy.Judge(model, inputs)

    def natively(image, *options):
        inputs = files(tmp_path, image)
        command("run", tmp_path / "resnet50.pt2", *inputs, "-o", tmp_path, "--device", device, *options)
        return torch.from_numpy(*outputs(tmp_path))

    assert judge.error(lambda image: natively(image, "--tf32", "none")) < 1e-4
    if device == "cuda":
        # As in PyTorch, a GPU's convolutions use TF32 by default.
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
        eager_error = judge.error(lambda image: model.cuda()(image.cuda()).cpu())
        assert judge.error(natively) <= accuracy.allowed_error(eager_error, torch.float32)
