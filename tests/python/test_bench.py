"""The benchmark's arithmetic and reports. Nothing here judges a time."""

import json
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from bench import floor, large, report
from harness import ROOT, assert_matches_eager, run_python


def test_the_floor_counts_used_rows_of_a_table_and_all_of_a_matrix():
    model = nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 4, bias=False))
    work = floor.work_of(model, (torch.tensor([1, 5, 9]),))
    tokens, rows, matrix, output = 3 * 8, 3 * 8 * 4, 8 * 4 * 4, 3 * 4 * 4
    assert work == {"bytes": tokens + rows + matrix + output, "flops": 2 * 3 * 8 * 4}
    assert floor.floor_us(work, {"bytes_per_us": 1, "flops_per_us": 1}) == work["bytes"]
    assert floor.floor_us(work, {"bytes_per_us": 1e6, "flops_per_us": 1}) == work["flops"]


def test_the_floor_counts_every_row_of_a_bag():
    work = floor.work_of(nn.EmbeddingBag(1000, 8), (torch.randint(1000, (2, 5)),))
    assert work["bytes"] == 10 * 8 + 10 * 8 * 4 + 2 * 8 * 4


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (large.VolumeUNet((4, 8)), [torch.randn(1, 1, 6, 6, 6)]),
        (large.Dlrm(3, 10, 8), [torch.randn(4, 13), torch.randint(10, (3, 4, 20))]),
    ],
    ids=["unet3d", "dlrm"],
)
def test_the_large_suite_in_miniature(model, inputs):
    assert_matches_eager(model, *inputs, device="cpu")


def test_reports():
    def row(model, kilnrt_us, correct):
        times = {"us": {"eager": 900, "compile": 400, "kilnrt": kilnrt_us}, "floor_us": 50}
        builds = {"export_s": 1, "build_s": 2, "compile_s": 30}
        work = {"model": model, "batch": 1, "bytes": 1e6, "flops": 2.5e7}
        return work | times | builds | {"error": 1e-6, "correct": correct}

    machine = {"name": "<a> & b", "torch": "2", "dtype": "float32", "bytes_per_us": 1e3, "flops_per_us": 1e6}
    results = {"machine": machine, "cases": [row("a", 100, True), row("b", 400, False)]}
    results["cases"].append(row("c", 320, True) | {"large": True, "batch": 16})
    text = report.markdown(results)
    assert "Batch 1: 2.00x the speed of torch.compile, worst 1.00x" in text
    assert "Large models: 1.25x the speed" in text
    assert "10.0x as quick" in text
    assert "| a | 1 | 100 | 9.00x | 4.00x | 50 | 50% | 25% |" in text
    assert text.count("WRONG") == 1
    quantized = row("d", 100, True) | {"reduced_error": 0.01}
    quantized["us"] |= {"reduced": 40, "reduced_compile": 60}
    shown = report.cells(quantized, results)
    assert (shown["gain from precision"], shown["vs torch.compile, both narrow"]) == ("2.50x", "1.50x")
    words = list(ElementTree.fromstring(report.chart(results)).itertext())
    assert {"4.00x", "1.00x", "<a> & b, torch 2, float32"} <= set(words)


@pytest.mark.slow
def test_command(tmp_path):
    path = tmp_path / "results.json"
    options = "--json", path, "--dtype", "float32", "--precision", "bfloat16", "--peers"
    printed = run_python("-m", "bench", "core_ops:1", *options, cwd=ROOT)
    assert "gain from precision" in printed
    assert [row["correct"] for row in json.loads(path.read_text())["cases"]] == [True]
    assert run_python("-m", "bench.report", path, cwd=ROOT) == printed


@pytest.mark.slow
def test_generation_needs_only_a_config(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 300, **sizes}))
    path = tmp_path / "results.json"
    options = "--model", tmp_path, "--random-weights", "--requests", 4, "--at-once", 2, "--json", path
    run_python("-m", "bench.generation", *options, cwd=ROOT)
    results = json.loads(path.read_text())
    samplings = ["greedy", "temperature", "top_p", "top_k", "large_top_k"]
    assert list(results["kilnrt, microseconds a token"]) == samplings
    assert results["kilnrt"].keys() > results["transformers"].keys() == {"tokens_per_second"}
