"""A model that partly falls back to PyTorch, saved as an exported program with its engines inside."""

import copy

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import kilnrt
from custom_ops import opaque
from harness import Call, Case, assert_close, cases, copies_on, observe, run_python, torch_device
from test_fallback import Counter, branches, flattens, mixed, selects, uses_item, writes_through_views

pytestmark = pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")


def reloaded(compiled, folder, *inputs, **settings):
    kilnrt.save(compiled, folder / "m.pt2", output_format="exported_program", inputs=inputs, **settings)
    return torch.export.load(folder / "m.pt2")


def scales(x, n):
    return opaque(x.sin() * n).cos() + n


@cases(
    Case("state", Counter(), randn(3), more=[(randn(3),), (randn(3),)]),
    Case("writes", writes_through_views, randn(2, 3), randn(3)),
    Case(
        "dynamic",
        flattens,
        randn(2, 3),
        dynamic=({0: Dim("a"), 1: Dim("b")},),
        more=[(randn(5, 7),), (randn(1, 4),)],
    ),
    Case("data_dependent", selects, randn(9), more=[(randn(9),), (-torch.ones(9),)]),
    Case("numbers", uses_item, randn(3), torch.tensor([-5, -2]), more=[(randn(3), torch.tensor([4, 1]))]),
    Case("integer", scales, randn(3), 4, dynamic=(None, Dim.DYNAMIC), more=[(randn(3), 7)]),
    Case("branches", branches, torch.ones(3), more=[(-torch.ones(3),)]),
    Case("no_engine", lambda x: opaque(x), randn(3)),
)
def test_a_saved_program_gives_eagers_answers(case, device, tmp_path):
    calls, dynamic = [case.example, *case.options.get("more", ())], case.options.get("dynamic")
    model, example = Call(copy.deepcopy(case.model)).to(torch_device(device)), copies_on(device, case.example)
    compiled = kilnrt.compile(model, example, dynamic_shapes=dynamic and (dynamic,), device=device)
    program = reloaded(compiled, tmp_path, *example)
    targets = [str(node.target) for node in program.graph.nodes]
    assert targets.count("kilnrt.run_engine.default") == len(compiled.engines)
    assert_close(observe(program.module(), calls, device), observe(model, calls, device))


def test_keywords_extra_files_and_rewriting(device, tmp_path):
    model, x, extras, compiled = mixed(device)
    reloaded(compiled, tmp_path, x, kwarg_inputs={"extras": extras}, extra_files={"note": "kept"})
    program = torch.export.load(tmp_path / "m.pt2", extra_files=(notes := {"note": ""}))
    assert program.graph_signature.user_inputs[0] == "x"
    assert notes == {"note": "kept"}
    assert [*map(torch.numel, program.state_dict.values())] == [3]  # the rest are in the engines alone
    for each in program, program.run_decompositions({}):
        assert_close(each.module()(x, extras=extras), model(x, extras=extras))


def test_conditions_that_tracing_assumed_still_hold(tmp_path):
    model, x = Call(lambda x: opaque(x.sin()) + (1 if x.shape[0] % 2 else 2)), randn(4)
    program = reloaded(kilnrt.compile(model, [x], dynamic_shapes=(({0: Dim.AUTO},),)), tmp_path, x)
    for loaded in program.module(), program.run_decompositions({}).module():
        assert_close(loaded(x.repeat(2)), model(x.repeat(2)))
        with pytest.raises(kilnrt.InputError, match="% 2"):
            loaded(randn(5))
        with pytest.raises(kilnrt.InputError, match="expected float32, got float64"):
            loaded(x.double())


LOAD = """
import kilnrt, sys, torch

x, want = torch.load("call.pt")
torch.testing.assert_close(torch.export.load("m.pt2").module()(x), want)
"""


def test_another_process_runs_it(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 2)).eval(), randn(7, 3)
    shapes = kilnrt.Input(min_shape=(1, 3), opt_shape=(1, 3), max_shape=(8, 3))
    reloaded(kilnrt.compile(model, [shapes], torch_executed_modules=[nn.GELU]), tmp_path, shapes)
    torch.save((x, model(x)), tmp_path / "call.pt")
    run_python("-c", LOAD, cwd=tmp_path)


def test_a_refusal_leaves_the_file(tmp_path):
    compiled = kilnrt.compile(Call(flattens), [randn(2, 3)], dynamic_shapes=(({0: Dim("a")},),))
    (tmp_path / "m.pt2").write_text("old")
    for inputs, cause in [
        ([], "give example inputs"),
        ([randn(1, 3)], "larger example"),
        ([randn(2, 4)], "axis 1"),
    ]:
        with pytest.raises(kilnrt.InputError, match=cause):
            reloaded(compiled, tmp_path, *inputs)
    assert (tmp_path / "m.pt2").read_text() == "old"


def test_a_whole_engine_is_still_an_engine_file(tmp_path):
    x = randn(3)
    kilnrt.save(
        kilnrt.compile(Call(torch.sin), [x]), tmp_path / "m.pt2", output_format="exported_program", inputs=[x]
    )
    assert (tmp_path / "m.pt2").read_bytes().startswith(b"\x89KILN")
