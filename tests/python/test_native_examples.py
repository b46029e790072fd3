"""Installs the C and C++ libraries, and builds the examples against them outside the tree."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import kilnrt
from harness import ROOT, Call, snippets

BUILD = (Path(kilnrt.__file__).parent / "lib" / "libkilnrt.so").resolve().parent


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    # An installation may be moved.
    prefix = (folder / "first").rename(folder / "second place")
    for language in ("c", "cpp"):
        source = shutil.copytree(ROOT / "examples" / language, folder / language)
        run("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", source / "build")
    return folder


def test_the_installed_examples(installed, tmp_path):
    weight = torch.tensor([[1, -1], [0, 2], [0.5, 0.5]])

    def check(printed, want):
        np.testing.assert_allclose(np.float32(printed.split()), want.flatten(), rtol=1e-5)

    printed = run(installed / "cpp/build/build_network", tmp_path / "built.kiln")
    check(printed, (torch.tensor([1.0, 2, 3]) @ weight).relu().softmax(-1))
    want = (torch.ones(2, 3) @ weight).relu().softmax(-1)
    check(run(installed / "c/build/serve", tmp_path / "built.kiln"), want)
    np.testing.assert_allclose(
        kilnrt.load(tmp_path / "built.kiln")(x=np.ones((2, 3), "f4"))[0], want, rtol=1e-5
    )

    @torch.library.custom_op("demo::scaled_square", mutates_args=())
    def scaled_square(x: torch.Tensor, scale: float) -> torch.Tensor:
        return x * x * scale

    scaled_square.register_fake(lambda x, scale: torch.empty_like(x))
    model, ones = Call(lambda x: scaled_square(x + 1, 2.5)), torch.ones(3)
    torch.export.save(torch.export.export(model, (ones,)), tmp_path / "custom.pt2")
    run(installed / "cpp/build/custom_operator", tmp_path / "custom.pt2", tmp_path / "custom.kiln")
    check(run(installed / "c/build/serve", tmp_path / "custom.kiln", "cpu"), model(ones))
    assert "float32[3]" in run(installed / "second place/bin/kilnrt", "inspect", tmp_path / "custom.kiln")


def test_the_code_in_the_docs(installed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (project,), (body,) = (snippets("docs/c-and-cpp.md", language) for language in ("cmake", "cpp"))
    Path("CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(app CXX)\nadd_executable(app app.cpp)\n"
        + project.replace("kilnrt::c)", "kilnrt::kilnrt)")
    )
    Path("app.cpp").write_text(f"""#include <kilnrt/kilnrt.h>
#include <iostream>
int main() {{
  const float values[] = {{1, 2}};
  const auto prompt = kilnrt::HostTensor::copy_of(kilnrt::DType::f32, {{2}}, values), token = prompt;
  {body}
  std::cout << logits[0].elements<float>()[1];
}}""")
    methods = {"prefill": Call(torch.neg), "decode": Call(torch.square)}
    kilnrt.save(kilnrt.compile(methods, {name: [torch.ones(2)] for name in methods}), "model.kiln")
    run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={installed / 'second place'}")
    run("cmake", "--build", "build")
    assert run("build/app") == "4"


def test_the_library_exports_its_public_names_alone():
    symbols = run(
        "nm", "--dynamic", "--defined-only", "--demangle", "-j", BUILD / "libkilnrt.so"
    ).splitlines()
    assert [name for name in symbols if not re.match(r"([\w ]+ for )?kilnrt(_|::)", name)] == []
    assert [name for name in symbols if re.match(r"kilnrt::(cpu|cuda|kernel)::", name)] == []
    declared = re.findall(r"\b(kilnrt_\w+)\(", (ROOT / "src/kilnrt/capi/kilnrt.h").read_text())
    assert set(declared) - set(symbols) == set()
    assert "[libkilnrt.so.0]" in run("readelf", "--dynamic", BUILD / "libkilnrt.so")
