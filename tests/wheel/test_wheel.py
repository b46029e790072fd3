"""The wheel in dist/, installed in a new environment outside the checkout. `make test-wheel` runs this."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

COMPILE = """
import sys, numpy, torch

model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()).eval(), torch.randn(2, 4)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="kilnrt")(x), model(x))
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    numpy.save("input.npy", x)
    numpy.save("want.npy", model(x))
print(sys.modules["kilnrt"].__file__)
"""

LOAD = """
import sys, numpy, kilnrt

for got in kilnrt.load("model.pt2", "cpu")(numpy.load("input.npy")), numpy.load("out/output_0.npy"):
    numpy.testing.assert_allclose(got, numpy.load("want.npy"), rtol=1e-4, atol=1e-5)
assert "torch" not in sys.modules
"""


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """An environment with the wheel, which borrows NumPy and PyTorch from this one."""
    (wheel,) = (ROOT / "dist").glob("kilnrt-*-py3-none-*linux_*.whl")
    home = tmp_path_factory.mktemp("home")
    run(home, sys.executable, "-m", "venv", home)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(home, home / "bin/pip", "install", "--no-index", wheel)
    return home


def test_torch_compile_the_program_and_the_loader(home):
    assert run(home, home / "bin/python", "-c", COMPILE).startswith(str(home))
    run(home, home / "bin/kilnrt", "run", "model.pt2", "input.npy", "-o", "out")
    run(home, home / "bin/python", "-c", LOAD)


def test_the_program_is_native_and_uses_the_bundled_libraries(home):
    linked = dict(re.findall(r"lib([a-z]+)\S* => (\S+)", run(home, "ldd", home / "bin/kilnrt")))
    for name in ("kilnrt", "sleef", "zip"):
        assert Path(linked[name]).resolve().is_relative_to(home)
    assert not [name for name in linked if re.match("python|torch|cuda|cudnn|cublas|nvrtc", name)]


def test_the_examples_link_against_the_package(home):
    (package,) = home.glob("lib/python*/site-packages/kilnrt")
    for language, target in ("cpp", "build_network"), ("c", "serve"):
        run(
            home,
            "cmake",
            "-S",
            ROOT / "examples" / language,
            "-B",
            language,
            f"-DCMAKE_PREFIX_PATH={package}",
        )
        run(home, "cmake", "--build", language, "--target", target)
    run(home, home / "cpp/build_network", "built.kiln")
    assert len(run(home, home / "c/serve", "built.kiln").split()) == 4
    assert "[libkilnrt.so.0]" in run(home, "readelf", "--dynamic", "c/serve")
    # A program that was linked against 0.1.0 asks for the name without a version.
    assert "kilnrt_run" in run(home, "nm", "--dynamic", "--defined-only", package / "lib/libkilnrt.so")
