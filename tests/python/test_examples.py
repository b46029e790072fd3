"""Runs the examples, each of which checks its own answers against PyTorch's."""

import runpy
import socket

import pytest
import transformers

from harness import ROOT, download, run_python


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_resnet50_demo(capsys):
    example("resnet50")["main"]()
    assert "The answer matches PyTorch's" in capsys.readouterr().out


@pytest.mark.network
@pytest.mark.heavy
def test_classify_images(device, capsys):
    script = example("classify_images")
    script["classify"](download(script["load_model"]), script["drawings"](), device)
    assert capsys.readouterr().out.count("PyTorch says") == 3


@pytest.mark.network
@pytest.mark.heavy
def test_embed_sentences(device, capsys):
    script = example("embed_sentences")
    script["search"](download(script["load_model"]), device)
    assert "kiln" in capsys.readouterr().out.splitlines()[1]


def test_tensor_parallel(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    printed = run_python(
        "-m", "torch.distributed.run", *launch, ROOT / "examples/tensor_parallel.py", timeout=600
    )
    assert printed.count("matches the single-process model") == 4


@pytest.mark.heavy
@pytest.mark.network
@pytest.mark.slow
def test_generate_text(device, capsys):
    script = example("generate_text")
    script["generate"](*download(script["load_model"]), device)
    assert "The tokens match PyTorch's" in capsys.readouterr().out


@pytest.mark.network
@pytest.mark.slow
def test_chat():
    download(lambda: transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
    answer = run_python(ROOT / "examples/chat.py", input="What is the capital of France? Be brief.\n")
    assert "Paris" in answer
