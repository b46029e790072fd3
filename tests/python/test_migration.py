"""Scripts written for Torch-TensorRT, and the code in the pages that describe the switch."""

import re

import pytest
import torch
from torch import nn, randn

import kilnrt as torch_tensorrt
from harness import ROOT, assert_close
from kilnrt import compat, dynamo_backend


@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
@pytest.mark.parametrize("page", ["migration", "torch-compile", "fallback", "python-converters"])
def test_the_code_in_the_docs(page, tmp_path, monkeypatch):
    if "kilnrt" not in torch.compiler.list_backends():  # as in a checkout that pip has not installed
        torch._dynamo.register_backend(dynamo_backend.backend, "kilnrt")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": page})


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
