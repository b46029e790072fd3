"""`kilnrt build --target`, kilnrt.save_onnx and kilnrt.save_tensorrt: files, profiles, names and errors."""

import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from torch import nn, randn
from torch.export import Dim

import kilnrt
from harness import Call, assert_close, snippets
from kilnrt.tensorrt import build_plan
from onnx_harness import Session, assert_documented
from test_cli import Model, answer, command

X, IDS = randn(5, 4, 3), torch.tensor([0, 1, 4, 2, 2])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, model, batch = tmp_path_factory.mktemp("deux modèles") / "model.pt2", Model(), Dim("n", max=8)
    torch.export.save(torch.export.export(model, (X, IDS), dynamic_shapes=({0: batch}, {0: batch})), path)
    return path, model


@pytest.fixture
def python(monkeypatch):
    """The option that gives the program the kilnrt under test."""
    monkeypatch.setenv("PYTHONPATH", str(Path(kilnrt.__file__).parents[1]), prepend=os.pathsep)
    return "--python", sys.executable


def test_ranges_become_trtexec_flags(saved, tmp_path):
    build = "build", saved[0], "--target", "onnx", "-o", tmp_path / "model.onnx"
    flags = "--minShapes=x:1x4x3,ids:1 --optShapes=x:1x4x3,ids:1 --maxShapes=x:8x4x3,ids:8"
    assert flags in command(*build).stdout
    summary = answer(*build, "--min-shape", "ids=2", "--shape", "x=5x4x3", "--max-shape", "ids=6")
    assert summary["trtexec_shapes"] == [
        f"--{end}Shapes=x:{n}x4x3,ids:{n}" for end, n in [("min", 2), ("opt", 5), ("max", 6)]
    ]
    assert_close(Session(summary)(X, IDS), saved[1](X, IDS))


def test_an_engine_file_can_be_the_source(saved, tmp_path):
    command("build", saved[0], "--device", "cpu", "-o", tmp_path / "model.kiln")
    summary = answer("build", tmp_path / "model.kiln", "--target", "onnx", "-o", tmp_path / "model.onnx")
    assert_close(Session(summary)(X, IDS), saved[1](X, IDS))


def test_the_program_builds_a_plan(saved, python, tmp_path):
    plan = tmp_path / "it's a $plan"
    summary = answer("build", saved[0], "--target", "tensorrt", "-o", plan, *python)
    assert summary["builder"].startswith("TensorRT-RTX") and summary["inputs"][1]["max_shape"] == [8]
    assert list(tmp_path.iterdir()) == [plan]
    # Its layers are named after the model's nodes.
    assert b"linear.MatMul" in plan.read_bytes()


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("onnx --max-shape ids=9", 4, "outside the range that axis 0 was exported with"),
        ("onnx --min-shape ids=4 --max-shape ids=3", 4, "minimum <= optimal <= maximum"),
        ("onnx --shape x=2x4x9", 4, "must have size 3 on axis 2"),
        ("onnx --shape x=2x4", 4, "does not fit"),
        ("onnx --shape y=2", 4, "the names are x, ids"),
        ("onnx --device cpu", 2, "--device does not apply to --target onnx"),
        ("kilnrt --max-shape ids=3", 2, "--max-shape does not apply"),
        ("tensorrt --python ./absent", 1, "cannot run ./absent"),
        ("openvino", 2, "openvino"),
    ],
)
def test_bad_options(options, status, message, saved, tmp_path):
    done = command("build", saved[0], "-o", tmp_path / "out", "--target", *options.split(), status=status)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_python_without_tensorrt_is_told_how_to_get_it(saved, python, tmp_path):
    """The environment has NumPy, which kilnrt needs, and nothing else."""
    import numpy

    bare = tmp_path / "bare"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", bare], check=True)
    for part in Path(numpy.__file__).parents[1].glob("numpy*"):
        (next(bare.glob("lib/*/site-packages")) / part.name).symlink_to(part)
    build = "build", saved[0], "--target", "tensorrt", "-o", tmp_path / "out", "--python", bare / "bin/python"
    assert "pip install 'kilnrt[tensorrt]'" in command(*build, status=1).stderr


def test_a_plan_needs_a_maximum(python, tmp_path):
    program = torch.export.export(nn.Tanh(), (randn(3),), dynamic_shapes=({0: Dim.DYNAMIC},))
    assert kilnrt.save_onnx(program, tmp_path / "model.onnx")["trtexec_shapes"] is None
    with pytest.raises(kilnrt.InputError, match="a maximum for axis 0 of input 'input'"):
        kilnrt.save_tensorrt(program, tmp_path / "model.plan")
    sizes = kilnrt.Input(min_shape=[2], opt_shape=[3], max_shape=[70])
    assert kilnrt.save_tensorrt(program, tmp_path / "model.plan", [sizes])["inputs"][0]["max_shape"] == [70]

    torch.export.save(program, tmp_path / "model.pt2")
    build = "build", tmp_path / "model.pt2", "--target", "tensorrt", "-o", tmp_path / "out", *python
    assert "--max-shape" in command(*build, status=4).stderr


def test_names_are_safe_in_a_shell(tmp_path):
    model, example = Call(torch.outer), (randn(3), randn(2))
    shapes = (({0: Dim("m", max=4)}, {0: Dim("n", max=4)}),)
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "plain.pt2")
    with zipfile.ZipFile(tmp_path / "plain.pt2") as plain, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as odd:
        for name in plain.namelist():
            contents = plain.read(name)
            if name.endswith("models/model.json"):
                contents = contents.replace(b"args_0", b"$(x) 'y';").replace(b"args_1", b"`(x),:y:|")
            odd.writestr(name, contents)
    summary = answer("build", tmp_path / "odd.pt2", "--target", "onnx", "-o", tmp_path / "model.onnx")
    assert [port["name"] for port in summary["inputs"]] == ["__x___y__", "__x___y__.1"]
    assert all(shlex.quote(flag) == flag for flag in summary["trtexec_shapes"])
    assert_close(Session(summary)(*example), model(*example))


def test_sizes_that_the_export_rules_out_fail_in_the_file(tmp_path):
    even = Call(lambda x: x + (1 if x.shape[0] % 2 == 0 else 2))
    sizes = kilnrt.Input(min_shape=[2], opt_shape=[4], max_shape=[8])
    branched = kilnrt.save_onnx(even, tmp_path / "branched.onnx", [sizes])
    shapes = (({0: 2 * Dim("half", max=4)},),)
    derived = kilnrt.save_onnx(even, tmp_path / "derived.onnx", [randn(4)], dynamic_shapes=shapes)
    for summary in branched, derived:
        assert_close(Session(summary)(X[:2, :, 0].flatten()), even(X[:2, :, 0].flatten()))
        with pytest.raises(Fail, match="sizes_must_suit_the_model"):
            Session(summary)(randn(5))
    kilnrt.save_tensorrt(even, tmp_path / "model.plan", [sizes])


def test_the_default_minimum_suits_the_model(tmp_path):
    """Sizes of 1 would leave nothing to convolve, and the first size alone could make up for that."""
    model = Call(lambda x, y: torch.conv1d(torch.cat([x, y], 2), torch.ones(1, 1, 7)))
    example, shapes = [randn(1, 1, 3), randn(1, 1, 6)], (({2: Dim.AUTO}, {2: Dim.AUTO}),)
    summary = kilnrt.save_onnx(model, tmp_path / "model.onnx", example, dynamic_shapes=shapes)
    smallest = [randn(port["min_shape"]) for port in summary["inputs"]]
    assert sum(x.numel() for x in smallest) < 9
    assert_close(Session(summary)(*smallest), model(*smallest))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return self.total.add_(x) * 2


def test_state_passes_through_and_assertions_are_listed(tmp_path):
    model = Counter().eval()
    summary = kilnrt.save_onnx(model, tmp_path / "model.onnx", [torch.ones(3)])
    names = [port["name"] for port in summary["inputs"] + summary["outputs"]]
    assert names == ["x", "total", "output_0", "updated_total"]
    assert summary["unchecked"] == ["x must be positive"]
    session = Session(summary, [torch.ones(3)])
    model.total.fill_(1)
    for x in torch.rand(3, 3):
        assert_close(session(x), model(x))


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (lambda x: x.double().exp().float(), randn(3), r"aten.exp.default at .*\.py:\d+.*no float64"),
        (lambda x: x.lgamma() + torch.rand(3), randn(3), "(?s)no lgamma.*aten.rand.*random operators"),
        (lambda x: x.view(torch.int32), randn(3), "aten.view.dtype .*no bitcast"),
        (lambda x: x + 1, torch.ones(3).short(), "input 'args_0': TensorRT has no int16 inputs"),
        (torch.sort, randn(4000), "sorts at most 3840 elements, not 4000"),
        (lambda x: x[(None,) * 8] + 1, randn(3), "at most 8 axes"),
        (lambda x: torch.conv1d(x, x), torch.ones(1, 1, 3).long(), "no convolution of int64"),
        (lambda i: i.index_add(0, i, i), torch.zeros(2**15).long(), "no scatter that accumulates"),
        (lambda x: x if math.trunc(x.shape[0] * 0.7) == 6 else -x, randn(9), "exported for inputs where"),
        (lambda n: torch.ones(2) * n, 5, "a dynamic integer must be a tensor"),
        (torch.linalg.eigvalsh, randn(3, 3), "linalg_eigvalsh"),
    ],
)
def test_refusals(model, example, message, tmp_path):
    shape = Dim.DYNAMIC if isinstance(example, int) else {0: Dim.AUTO} if len(example) == 9 else None
    with pytest.raises(kilnrt.UnsupportedError, match=message):
        kilnrt.save_onnx(Call(model), tmp_path / "model.onnx", [example], dynamic_shapes=((shape,),))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("save", [kilnrt.save_onnx, kilnrt.save_tensorrt])
def test_a_path_that_cannot_be_written(save, tmp_path):
    for path in tmp_path / "absent" / "model", tmp_path:
        with pytest.raises(kilnrt.Error, match=re.escape(str(path))):
            save(Call(torch.sin), path, [X])


def test_tied_weights_are_stored_once_and_files_can_move(tmp_path):
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)).eval()
    model[1].weight = model[0].weight
    (tmp_path / "here").mkdir()
    kilnrt.save_onnx(model, tmp_path / "here/model.onnx", [IDS], external_data=True)
    (tmp_path / "here").rename(tmp_path / "there")
    assert (tmp_path / "there/model.onnx.data").stat().st_size < 1.1 * model[0].weight.nbytes
    tensors = onnx.load(tmp_path / "there/model.onnx").graph.initializer
    assert {t.name: t.raw_data for t in tensors if len(t.dims) == 2}.popitem()[1] == (
        model[0].weight.numpy().tobytes()
    )


@pytest.mark.slow
def test_weights_above_2_gb_go_to_a_second_file(tmp_path):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(nn.Embedding(2**20, 140) for _ in range(5))

        def forward(self, ids):
            return torch.stack([table(ids) for table in self.tables])

    model, ids = Tables().eval(), torch.tensor([0, 2**20 - 1])
    summary = kilnrt.save_onnx(model, tmp_path / "model.onnx", [ids])
    graph, data = map(Path, summary["files"])
    try:
        assert graph.stat().st_size < 10_000 and data.stat().st_size > 2**31
        assert_documented(str(graph))
        assert_close(Session(summary)(ids), model(ids))
        build_plan(summary, tmp_path / "model.plan", allow_tf32=False)
        assert (tmp_path / "model.plan").stat().st_size > 2**31
    finally:
        shutil.rmtree(tmp_path)


def test_the_code_in_the_docs(tmp_path, monkeypatch):
    (block,) = snippets("docs/tensorrt.md")
    monkeypatch.chdir(tmp_path)
    exec(block, {})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.plan"]


def test_a_norm_over_an_empty_axis_and_a_dynamic_one(tmp_path):
    model, shapes = Call(lambda x: torch.group_norm(x, 1)), (({3: Dim.AUTO},),)
    summary = kilnrt.save_onnx(model, tmp_path / "model.onnx", [randn(2, 3, 0, 5)], dynamic_shapes=shapes)
    x = randn(2, 3, 0, 7)
    assert_close(Session(summary)(x), model(x))
