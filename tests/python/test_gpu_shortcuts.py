"""The short forms of scalar code on a GPU, over every value of a half type."""

import operator

import pytest
import torch
import torch.ao.quantization.fx._decomposed

import kilnrt
from harness import Call, copies_on

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str),
]


@pytest.fixture(autouse=True)
def only_gpus(device):
    if device == "cpu":
        pytest.skip("the CPU has its own scalar code")


def every(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def run(function, *inputs, device):
    inputs = copies_on(device, list(inputs))
    fast = kilnrt.compile(Call(function), inputs, device=device, require_full_compilation=True)
    return copies_on("cpu", fast(*inputs))


def assert_same(got, want):
    got, want = got.float(), want.float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[got == 0].signbit(), want[want == 0].signbit())


@pytest.mark.parametrize("function", [torch.log1p, torch.expm1])
def test_few_digits_round_as_all_of_them_do(function, dtype, device):
    x = every(dtype)
    got, exact = run(function, x, device=device), function(x.double())
    # Only a result that is all but a tie may go either way.
    low, high = ((exact * (1 + error)).to(dtype) for error in (-2e-6, 2e-6))
    assert_same(got, torch.where(got == low, low, high))


def test_arithmetic_on_pairs_is_exact(dtype, device):
    x = every(dtype).repeat(4)
    y = torch.cat([x[:65536][torch.randperm(65536)], x[:65536].roll(3), -x[:65536], x[:65536] * 0])
    functions = operator.add, operator.sub, operator.mul
    results = run(lambda x, y: [f(x, y) for f in functions], x, y, device=device)
    for got, function in zip(results, functions, strict=True):
        assert_same(got, function(x, y))


def divisors(dtype):
    special = torch.tensor([0, -0.0, -3, 1, 1e-39, 1e-20, 1e20, 3e38, torch.inf, torch.nan])
    return torch.cat([special, torch.rand(7).to(dtype) / 16, 1 / torch.arange(3.0, 18, 2)])[:, None]


def test_a_shared_divisor_rounds_to_float8_as_a_division_does(dtype, device):
    def quantize(x, scale):
        return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    inputs = every(dtype), divisors(dtype)
    assert_same(run(quantize, *inputs, device=device), quantize(*inputs))


@pytest.mark.parametrize("scale", [1, 0.37, 1e-30])
def test_rounding_to_int8_saturates(scale, dtype, device):
    def quantize(x):
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, scale, 0, -128, 127, torch.int8)

    x = every(dtype)
    assert torch.equal(run(quantize, x, device=device), quantize(x.masked_fill(x.isnan(), 0)))
