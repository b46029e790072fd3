"""Runs the examples, each of which checks its own answers against PyTorch's."""

import runpy

import pytest

from harness import ROOT, torch_device


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def download(load):
    try:
        return load()
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")


def test_resnet50_demo(capsys):
    example("resnet50")["main"]()
    assert "The answer matches PyTorch's" in capsys.readouterr().out


@pytest.mark.network
def test_classify_images(device, capsys):
    script = example("classify_images")
    script["classify"](download(script["load_model"]), script["drawings"](), torch_device(device))
    assert capsys.readouterr().out.count("PyTorch says") == 3


@pytest.mark.network
def test_embed_sentences(device, capsys):
    script = example("embed_sentences")
    script["search"](download(script["load_model"]), torch_device(device))
    assert "kiln" in capsys.readouterr().out.splitlines()[1]
