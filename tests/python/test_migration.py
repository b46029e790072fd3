"""Scripts written for Torch-TensorRT, and the code in the pages that describe the switch."""

import contextlib
import re

import pytest
import torch
from torch import nn, randn

import kilnrt as torch_tensorrt
from harness import ROOT, assert_close
from kilnrt import compat


def test_the_docs_list_every_setting():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "migration.md").read_text()))
    assert not (compat.IGNORED | compat.TRANSLATED) - listed


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU()).eval()


@pytest.mark.parametrize(
    "compile",
    [
        lambda m, x: torch_tensorrt.compile(module=m, ir="dynamo", arg_inputs=[x], workspace_size=1 << 30),
        lambda m, x: torch_tensorrt.compile(
            m, "dynamo", arg_inputs=[x], device=None, torch_executed_ops=None
        ),
        lambda m, x: torch_tensorrt.compile(m, ir="torch_compile", inputs=[x], min_block_size=1, debug=True),
        lambda m, x: torch_tensorrt.compile(m, inputs=[], kwarg_inputs={"input": x}, use_python_runtime=True),
        lambda m, x: torch_tensorrt.compile(
            m, inputs=[torch_tensorrt.Input.from_tensor(x)], disable_tf32=True
        ),
        lambda m, x: torch_tensorrt.dynamo.compile(torch_tensorrt.dynamo.trace(m, [x]), inputs=[x]),
        lambda m, x: torch_tensorrt.dynamo.compile(
            exported_program=torch.export.export(m, (x,)), arg_inputs=[x]
        ),
    ],
)
def test_ways_to_compile(compile):
    model, x = small(), randn(2, 4)
    assert_close(compile(model, x)(input=x), model(x))


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({"enabled_precisions": {torch.float32}}, {}),
        ({"enabled_precisions": {torch.float32, torch.half}}, {"precision": "float16"}),
        ({"enabled_precisions": [torch_tensorrt.dtype.bf16]}, {"precision": "bfloat16"}),
        ({"enabled_precisions": torch.half}, {"precision": "float16"}),
        ({"enabled_precisions": {torch.half}, "use_explicit_typing": True}, {}),
        ({"enable_autocast": True, "autocast_low_precision_type": torch.half}, {"precision": "float16"}),
        ({"disable_tf32": True, "optimization_level": 5}, {"allow_tf32": False, "thorough_tuning": True}),
        ({"device": torch_tensorrt.Device(gpu_id=1), "truncate_double": True}, {"device": "cuda:1"}),
    ],
)
def test_what_settings_mean(settings, want):
    assert compat.translate(settings) == want


def test_a_dry_run_reports_and_builds_nothing(tmp_path, capsys):
    model, path = small(), tmp_path / "report.txt"
    assert torch_tensorrt.compile(model, inputs=[randn(2, 4)], dryrun=str(path)) is model
    assert "2 of 2 operators convert" in path.read_text()
    assert capsys.readouterr().out == path.read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_tensorrt.compile(small(), min_blocksize=3), "did you mean 'min_block_size'"),
        (lambda: torch_tensorrt.compile(small(), ir="dynamic"), "did you mean 'dynamo'"),
        (lambda: torch_tensorrt.compile(small(), inputs=[], arg_inputs=[]), "not both"),
        (lambda: torch_tensorrt.Input((1,), dtyp=torch.half), "did you mean 'dtype'"),
        (lambda: torch_tensorrt.save(small(), "model.ts", output_format="torchscript"), "torchscript"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(torch_tensorrt.Error, match=message):
        call()


def test_positional_arguments_and_profiles():
    model, x = small(), randn(2, 4)
    assert_close(torch_tensorrt.compile(model, "dynamo", None, [x], None, {torch.float32})(x), model(x))
    profiles = [{"min_shape": (n, 4), "opt_shape": (n, 4), "max_shape": (2 * n, 4)} for n in (1, 5)]
    rows = torch_tensorrt.Input(profiles=profiles, shared_dims={0: "rows"})
    assert rows.shape == {"min_shape": (1, 4), "opt_shape": (5, 4), "max_shape": (10, 4)}
    assert torch_tensorrt.Input((2, 4), torch_tensor=x).torch_tensor is x
    fast = torch_tensorrt.compile(model, "dynamo", inputs=[rows], use_complex_decomposition=True)
    with torch_tensorrt.runtime.optimization_profile(fast, 1):
        assert_close(fast(rows.torch_tensor), model(rows.torch_tensor))
    assert torch_tensorrt.Device(gpu_id=1, dla_core=0, allow_gpu_fallback=True) == "cuda:1"


def test_extra_files_and_refit_module_weights(tmp_path):
    model, other, x = small(), small(), randn(2, 4)
    torch_tensorrt.save(
        torch_tensorrt.compile(model, [x]), tmp_path / "m.ep", extra_files={"note": "é", "raw": b"\xff"}
    )
    extras = {"note": "", "raw": b""}
    loaded = torch_tensorrt.load(file_path=tmp_path / "m.ep", extra_files=extras).module()
    assert extras == {"note": "é", "raw": b"\xff"}

    refit, trace = torch_tensorrt.dynamo.refit_module_weights, torch_tensorrt.dynamo.trace
    refitted = refit(loaded, trace(other, [x], strict=True), arg_inputs=[x], verify_output=True)
    assert_close([refitted(x), loaded(x)], [other(x), model(x)])
    other[1] = nn.Sigmoid()
    with pytest.raises(torch_tensorrt.InputError, match="differs"):
        refit(loaded, trace(other, [x]), verify_output=True, in_place=True)


class Overflows(nn.Module):
    def __init__(self, protected=False):
        super().__init__()
        self.first, self.large, self.protected = nn.Linear(4, 4), nn.Linear(4, 4), protected
        self.large.weight.data *= 1e4

    def forward(self, x):
        y = self.first(x)
        with torch.autocast("cpu", enabled=False) if self.protected else contextlib.nullcontext():
            return self.large(y), y


@pytest.mark.parametrize(
    ("settings", "first_is_exact"),
    [
        ({"autocast_excluded_nodes": {"^large$"}}, False),
        ({"autocast_excluded_nodes": {"linear_1"}}, False),
        ({"autocast_excluded_ops": {torch.ops.aten.linear.default}}, True),
        ({"autocast_max_output_threshold": 1000}, False),
        ({"autocast_calibration_dataloader": [[torch.full((2, 4), 1e3), "label"]]}, True),
        ({}, False),
    ],
)
def test_what_stays_in_float32(settings, first_is_exact):
    model, x = Overflows(protected=not settings).eval(), randn(2, 4) * 100
    program, half = (
        torch.export.export(model, (x,)),
        {"enable_autocast": True, "autocast_low_precision_type": torch.half},
    )
    large, first = torch_tensorrt.dynamo.compile(program, **half, **settings)(x)
    assert_close(large, model.large(first))
    assert torch.equal(first, first.half().float()) != first_is_exact
    assert torch_tensorrt.dynamo.compile(program, **half)(x)[0].isinf().any() == bool(settings)
