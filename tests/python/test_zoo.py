"""The benchmark's models compile whole and give PyTorch's answers."""

import copy

import pytest
import torch

import kilnrt
from bench import accuracy, zoo
from harness import torch_device


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [name if name == "core_ops" else pytest.param(name, marks=pytest.mark.slow) for name in zoo.MODELS],
)
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu)], ids=str
)
def test_model(name, dtype, device):
    exact, inputs = zoo.load(name, device=torch_device(device))
    model, inputs = copy.deepcopy(exact).to(dtype), zoo.in_precision(inputs, dtype)
    engine = kilnrt.compile(model, inputs, device=device, require_full_compilation=True)
    judge = accuracy.Judge(exact, inputs)
    assert judge.error(engine) <= accuracy.allowed_error(judge.error(model), dtype)
