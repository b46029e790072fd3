"""Compares kilnrt with eager PyTorch. An operator's test is one row of a table:

@cases(
    Case("abs", torch.abs, torch.randn(3)),
    Case("sum_dynamic", torch.sum, torch.randn(3), dynamic=({0: Dim("n")},), more=[(torch.randn(9),)]),
)
def test_examples(case, device):
    case.check(device)
"""

import copy
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kilnrt

ROOT = Path(__file__).resolve().parents[2]
# It is built beside the library.
PROGRAM = (Path(kilnrt.__file__).parent / "lib" / "libkilnrt.so").resolve().with_name("kilnrt")

# Transcendental functions differ by a few units in the last place between libraries. Other types are exact.
RTOL = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
RTOL |= {torch.complex128: RTOL[torch.float64], torch.complex64: RTOL[torch.float32]}


def torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit


class Call(torch.nn.Module):
    """A function as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args):
        return self.function(*args)


def torch_device(device):
    """Where the tensors of an engine for `device` live."""
    return "cpu" if device == "cuda-emulated" else device


def copies_on(device, tree):
    """The tree with a fresh copy of each tensor, placed for `device`."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(torch_device(device), copy=True), tree)


def assert_close(got, want):
    """Compares two trees of tensors, wherever they are, in dtype, shape and values."""
    got, want = ([torch.as_tensor(x).cpu() for x in tree_leaves(t) if x is not None] for t in (got, want))
    assert len(got) == len(want), f"{len(got)} tensors, but eager gives {len(want)}"
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        rtol = RTOL.get(theirs.dtype, 0)
        torch.testing.assert_close(
            ours, theirs, rtol=rtol, atol=rtol / 4, equal_nan=True, msg=f"tensor {index}: {{}}".format
        )


def observe(function, argument_sets, device):
    """For each call, its results and its arguments as it left them."""
    seen = []
    for arguments in argument_sets:
        arguments = copies_on(device, arguments)
        seen.append(copies_on("cpu", (function(*arguments), arguments)))
    return seen


def assert_matches_eager(model, *example, device, dynamic=None, more=(), **options):
    """Compiles a function or module whole, checks it against eager on the CPU, and returns it.

    `dynamic` has torch.export's description of each argument, `more` has further argument tuples, and
    `options` go to kilnrt.compile. The model and the tensors are left untouched.
    """

    def fresh():
        return Call(copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model)

    want = observe(fresh(), [example, *more], "cpu")
    program = torch.export.export(
        fresh().to(torch_device(device)),
        copies_on(device, example),
        dynamic_shapes=dynamic and (tuple(dynamic),),
    )
    compiled = kilnrt.compile(program, device=device, **{"require_full_compilation": True, **options})
    assert_close(observe(compiled, [example, *more], device), want)
    return compiled


class Case:
    """A name, and the arguments of assert_matches_eager."""

    def __init__(self, name, model, *example, marks=(), **options):
        self.name, self.model, self.example, self.marks, self.options = name, model, example, marks, options

    def check(self, device):
        return assert_matches_eager(self.model, *self.example, device=device, **self.options)


def cases(*rows):
    """Runs a test once for each Case, passed as `case`."""
    return pytest.mark.parametrize("case", [pytest.param(row, id=row.name, marks=row.marks) for row in rows])


def download(load):
    try:
        return load()
    except OSError as error:
        pytest.skip(f"the model could not be downloaded: {error}")


def snippets(page, language="python"):
    """The fenced blocks of a page of the manual."""
    blocks = re.findall(rf"```(?:{language})\n(.*?) *```", (ROOT / page).read_text(), re.DOTALL)
    return [textwrap.dedent(block) for block in blocks]


def run_python(*arguments, **options):
    """Runs Python with the kilnrt under test in a new process, which must succeed, and returns its output."""
    paths = [str(Path(kilnrt.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
