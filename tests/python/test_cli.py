"""The native `kilnrt` program."""

import json
import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.export.pt2_archive._package import package_pt2

import kilnrt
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


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Linear(3, 5), nn.ReLU())
        self.eval()

    def forward(self, x, mask):
        return {"logits": self.head(x - mask), "none": None, "../a/b": [x * 2, mask + 1]}


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    path, model = tmp_path_factory.mktemp("named") / "model.kiln", Named()
    sizes = {0: Dim("batch", max=8), 1: 2 * Dim("pairs", max=9)}
    example = torch.randn(5, 4, 3), torch.randn(5, 4, 3)
    kilnrt.save(kilnrt.compile(model, example, dynamic_shapes=(sizes, sizes)), path)
    return path, model


def test_inputs_and_results_by_name(named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, mask = torch.randn(2, 2, 2, 3)
    want = named[1](x, mask)
    for name, array in {"x": x, "mask": mask, "mask=1": x}.items():
        np.save(name, array)
    np.savez("both", mask=mask, x=x)
    np.savez_compressed("one", mask=mask)
    ways = (
        "mask=mask.npy x=x.npy",
        "x.npy mask=mask.npy",
        "both.npz",
        "one.npz x=x.npy",
        "mask=1.npy mask.npy",
    )
    for index, way in enumerate(ways):
        assert command("run", named[0], *way.split(), "-o", index, "--quiet").stderr == ""
        assert_close(outputs(tmp_path / str(index)), want)
    assert "Write mask=mask.npy" in command("run", named[0], "mask.npy", "x.npy", "-o", "out").stderr
    assert answer("bench", named[0], "both.npz", "--iterations", 1)["inputs"][1]["shape"] == [2, 2, 3]

    written = answer("run", named[0], "both.npz", "-o", "own", "--own-names")["outputs"]
    assert [port["own_name"] for port in written] == ["logits", "../a/b.0", "../a/b.1"]
    names = ["logits.npy", "%2E.%2Fa%2Fb.0.npy", "%2E.%2Fa%2Fb.1.npy"]
    assert {path.name for path in (tmp_path / "own").iterdir()} == {*names}
    assert_close([np.load(tmp_path / "own" / name) for name in names], want)

    np.save("logits", x)
    done = command("run", named[0], "x=logits.npy", "one.npz", "-o", ".", "--own-names", status=1)
    assert "would replace the input" in done.stderr
    assert_close(np.load("logits.npy"), x)


def test_axes_have_names(named, saved):
    report = answer("inspect", named[0])
    assert report["inputs"][1]["shape"] == ["batch", "2*pairs", 3]
    assert report["outputs"][0]["shape"] == ["batch", "2*pairs", 5]
    # PyTorch leaves the names of Dims out of its files.
    assert answer("inspect", saved[0])["inputs"][1]["shape"] == ["x_axis0"]


@pytest.mark.parametrize("name", ["lambda", "u0", "größe"])
def test_an_axis_name_that_a_formula_cannot_hold_is_not_used(name):
    program = torch.export.export(Named(), tuple(torch.ones(2, 2, 3)), dynamic_shapes=[{0: Dim(name)}] * 2)
    assert kilnrt.compile(program).info["inputs"][0]["shape"] == ["x_axis0", 3]


def test_bench_takes_the_shape_that_was_tuned_for(named, saved, tmp_path):
    def shape(path, *options):
        return answer("bench", path, "--iterations", 1, *options)["inputs"][0]["shape"]

    assert shape(named[0]) == [5, 4, 3]
    assert shape(named[0], "--shape", "mask=2x6x3") == [2, 6, 3]
    command("build", saved[0], "-o", tmp_path / "first.kiln", "--shape", "ids=7")
    command("build", tmp_path / "first.kiln", "-o", tmp_path / "second.kiln")
    assert (shape(saved[0]), shape(tmp_path / "second.kiln")) == ([1, 4, 3], [7, 4, 3])
    assert "tuned for: [7, 4, 3] [7]" in command("inspect", tmp_path / "first.kiln").stdout


def test_steps_show_their_modules_and_shapes(named, saved):
    def gemm(*arguments):
        (step,) = (step for step in answer(*arguments)["steps"] if step["kind"] == "matmul")
        return step["modules"], step["inputs"][0]["shape"][-1], step["outputs"][0]["shape"]

    assert gemm("inspect", named[0]) == (["head.0", "head.1"], 3, ["batch", "2*pairs", 5])
    assert gemm("bench", saved[0], "--iterations", 1, "--shape", "ids=6") == (["linear"], 3, [6, 4, 2])
    assert (
        "in head.0, head.1: [20, 3] [5, 3] [5] -> [5, 4, 5]"
        in command("bench", named[0], "--iterations", 1).stdout
    )


def test_failures_give_a_status_and_one_line(saved, tmp_path):
    source, out = saved[0], tmp_path / "out"
    x, ids, bad_ids, objects, cut = files(tmp_path, np.ones((1, 4, 3), "f4"), [0], [5], [{}], np.ones(9))
    cut.write_bytes(cut.read_bytes()[:-1])
    np.savez(tmp_path / "unnamed.npz", [0])
    np.savez(tmp_path / "objects.npz", x=[{}])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "unnamed.npz").read_bytes()[:-30])
    torch.export.save(torch.export.export(Call(torch.linalg.eigvalsh), (torch.eye(2),)), tmp_path / "odd.pt2")
    for arguments, status, cause in [
        ([], 2, "expected build, run, bench, inspect or generate"),
        (["build", source], 2, "--output is required"),
        (["build", source, "-o", source], 1, "would replace the model"),
        (["build", source, "-o", out / "model.kiln"], 1, "cannot write"),
        (["inspect", tmp_path / "missing.pt2"], 1, "No such file"),
        (["inspect", source, "--device", "tpu"], 2, "unknown device 'tpu'"),
        (["inspect", source, "--precision", "int3"], 2, "unknown precision 'int3'"),
        (["bench", source, "--shape", "x=2xq"], 2, "expected sizes such as"),
        (["bench", source, "--seconds", "nan"], 2, "--seconds"),
        (["bench", source, x, "--shape", "ids=1"], 2, "--shape"),
        (["build", source, "-o", out, "--max-batch-size", "2"], 2, "does not apply to --target kilnrt"),
        (["build", source, "-o", out, "--target", "triton", "--max-batch-size", "-1"], 2, "from 0 to"),
        (["generate", source, "1", "--temperature", "-1"], 2, "--temperature"),
        (["generate", source, "1", "--top-p", "1.5"], 2, "from 0 to 1"),
        (["generate", source, "1", "--top-k", "-2"], 2, "--top-k"),
        (["generate", source, "1", "-n", "-2"], 2, "--max-new-tokens"),
        (["generate", source, "1", "--stop-tokens", "1,x"], 2, "expected token ids"),
        (["inspect", tmp_path / "odd.pt2"], 3, "linalg_eigvalsh"),
        (["run", source, x, "-o", out], 4, "expected 2 .npy files (x, ids), got 1"),
        (["run", source, ids, x, "-o", out], 4, "input 'x': expected float32"),
        (["run", source, f"x={x}", "-o", out], 4, "input 'ids' is missing"),
        (["run", source, x, f"id={ids}", "-o", out], 4, "no input 'id'; the names are x, ids"),
        (["run", source, x, f"x={x}", "-o", out], 4, "input 'x' is given twice"),
        (["run", source, tmp_path / "unnamed.npz", "-o", out], 4, "no input 'arr_0'"),
        (["run", source, tmp_path / "objects.npz", "-o", out], 5, "objects.npz/x.npy"),
        (["run", source, tmp_path / "cut.npz", "-o", out], 5, "cut short"),
        (["run", source, tmp_path / "missing.npz", "-o", out], 1, "No such file"),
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
def test_resnet50_from_a_plain_export(device, tmp_path):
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
        torch.backends.cudnn.allow_tf32 = True
        eager_error = judge.error(lambda image: model.cuda()(image.cuda()).cpu())
        assert judge.error(natively) <= accuracy.allowed_error(eager_error, torch.float32)
