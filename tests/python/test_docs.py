"""Runs the manual's code, and follows its links."""

import re
import shlex
import subprocess

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import kilnrt
from harness import PROGRAM, ROOT, assert_close, download, snippets
from kilnrt.dynamo_backend import backend
from tiny_generators import tiny

PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted((ROOT / "docs").glob("*.md")))]
# Their code starts from the reader's own model. That of the other pages stands alone.
FRAGMENTS = "README.md", "docs/pt2-files.md", "docs/quantization.md"
# Their code needs a server, a compiler or a large library, and runs with the tests of its subject.
ELSEWHERE = {
    "docs/adding-a-converter.md": "test_docs",
    "docs/applications.md": "test_applications",
    "docs/c-and-cpp.md": "test_native_examples",
    "docs/custom-kernels.md": "test_functions",
    "docs/generation.md": "test_docs",
    "docs/serving.md": "test_triton",
    "docs/tensorrt.md": "test_targets",
    "docs/weights-methods-sessions.md": "test_docs",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_alone(blocks, **names):
    """A page's blocks go on from each other."""
    exec("\n".join(blocks), names)
    return names


def run(blocks, **given):
    """With what the page's text says that the reader has."""
    return run_alone(blocks, kilnrt=kilnrt, torch=torch, **given)


def perceptron():
    return nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).eval(), torch.randn(2, 128)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page) and page not in ELSEWHERE])
@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
def test_python(page):
    if "kilnrt" not in torch.compiler.list_backends():  # as pip would have
        torch._dynamo.register_backend(backend, "kilnrt")
    model, x = perceptron()
    given = {"model": model, "x": x, "inputs": (x,), "shapes": None, "batches": [x]}
    names = run(snippets(page), **given) if page in FRAGMENTS else run_alone(snippets(page))
    assert isinstance(names.get("fast", names.get("program")), nn.Module | torch.export.ExportedProgram)


def test_no_page_with_code_is_left_out():
    for page, tests in ELSEWHERE.items():
        assert f'snippets("{page}"' in (ROOT / f"tests/python/{tests}.py").read_text()
    assert {page for page in PAGES if snippets(page, "c|cpp|cmake")} <= ELSEWHERE.keys()


def test_the_example_converter_is_the_real_one():
    source = (ROOT / "src/kilnrt/convert/operators/activation.cpp").read_text()
    function, row = snippets("docs/adding-a-converter.md", "cpp")
    assert function in source and row.strip() in source
    (case,) = snippets("docs/adding-a-converter.md")
    assert case.strip() in (ROOT / "tests/python/test_composites.py").read_text()


@pytest.mark.network
def test_generation():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = download(lambda: transformers.AutoTokenizer.from_pretrained(name))
    ids = tokenizer("The capital of France is").input_ids
    llm = run(snippets("docs/generation.md"), ids=ids, other_ids=ids[:2])["llm"]
    assert "Paris" in tokenizer.decode(llm.generate([ids], 4)[0])


@pytest.mark.emulated
def test_streaming(device):
    model, x = perceptron()
    kilnrt.save(kilnrt.compile(model, [x], device=device), "model.kiln")
    code = snippets("docs/weights-methods-sessions.md")[0].replace('"cuda"', repr(device))
    assert_close(run([code], model_on_the_cpu=model, inputs=[x])["fast"](x.numpy()), model(x))


def test_methods_and_the_command_line():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            return self.total.add_(x.sum()).clone()

    prefill, decode = (torch.export.export(Total(), (torch.ones(count),)) for count in (3, 1))
    run(snippets("docs/weights-methods-sessions.md")[1:], prefill=prefill, decode=decode)
    for name, count in {"image": 3, "prompt": 3, "token": 1}.items():
        np.save(name, np.ones(count, "f4"))
    kilnrt.save(kilnrt.compile_generator(tiny("llama", vocab_size=16000), max_length=64), "llm.kiln")
    for line in re.findall(r"^    kilnrt (.*)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE):
        printed = subprocess.check_output([PROGRAM, *shlex.split(line)], text=True)
    assert [np.load(f"{folder}/output_0.npy") for folder in ("results", "first", "second")] == [3, 3, 4]
    assert [len(line.split(",")) for line in printed.splitlines()] == [32, 32]


def anchors_of(path):
    """As GitHub makes them of headings."""
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    plain = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{name}-{n}" if (n := plain[:i].count(name)) else name for i, name in enumerate(plain)}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", (ROOT / page).read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link
