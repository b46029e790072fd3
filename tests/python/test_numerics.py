"""Operators whose steps, in another order or type than eager's, would leave a type's range or move a NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn, tensor
from torch.export import Dim

import kilnrt
from harness import Call, Case, assert_close, assert_matches_eager, cases, copies_on, torch_device


def check_on_its_own_device(model, *inputs, device):
    """For what eager's CPU and CUDA kernels compute differently."""
    model, inputs = Call(model), copies_on(device, inputs)
    fast = kilnrt.compile(model, inputs, device=device, require_full_compilation=True)
    assert_close(fast(*inputs), model(*inputs))
    return fast


# --- alpha and beta

# Each takes an addend and two stacks of matrices.
ADDED_PRODUCTS = [
    lambda c, a, b, **factors: torch.addmm(c, a[0], b[0], **factors),
    lambda c, a, b, **factors: torch.addmm(c[0], a[0], b[0], **factors),
    lambda c, a, b, **factors: torch.baddbmm(c, a, b, **factors),
    lambda c, a, b, **factors: torch.addbmm(c, a[:1], b[:1], **factors),
    lambda c, a, b, **factors: torch.addmv(c[:, 0], a[0], b[0, :, 0], **factors),
]


def added_products(**factors):
    return lambda c, a, b: [product(c, a, b, **factors) for product in ADDED_PRODUCTS]


def filled(addend, a, b, dtype=torch.float16):
    """Operands whose product is a small multiple of a * b."""
    left, right = torch.randint(1, 3, (2, 6, 8)) * a, torch.randint(1, 3, (2, 8, 6)) * b
    return torch.full((6, 6), addend, dtype=dtype), left.to(dtype), right.to(dtype)


@cases(
    Case("scaled_down_into_range", added_products(alpha=1 / 64), *filled(1, 128, 128)),
    Case("scaled_up_into_range", added_products(alpha=2**15, beta=0), *filled(1, 2**-12, 2**-14)),
    Case("cancelled_into_range", added_products(), *filled(-61440, 64, 64)),
    Case("beta_0_drops_nan", added_products(beta=0), *filled(math.nan, 1, 1)),
    Case("beta_0_and_alpha", added_products(beta=0, alpha=3), *filled(math.inf, 1, 1, torch.float32)),
    Case("bfloat16", added_products(alpha=0.5, beta=-2), *filled(64, 4, 4, torch.bfloat16)),
)
def test_a_product_is_rounded_after_alpha_and_beta(case, device):
    case.check(device)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_widened_factors_are_read_in_their_own_type(dtype, device):
    def model(a, b):
        return a.float() @ b.float().mT, (a[0].float() @ b[1].float().T).relu()

    a, b = (randn(2, 2, 24, 40) * 300).round().to(dtype)
    fast = assert_matches_eager(model, a, b.abs(), device=device)
    assert [step[0] for step in fast.steps] == ["matmul", "matmul"]


def test_a_chain_of_products_takes_eagers_order(device):
    # From the left, the first product would be beyond float16.
    a, b, c = torch.full((8, 2), 256.0), torch.full((2, 8), 256.0), torch.full((8, 1), 2.0**-10)
    assert_matches_eager(lambda *x: torch.linalg.multi_dot(x), a.half(), b.half(), c.half(), device=device)


# --- Numbers and rank-0 tensors

HALVES = tensor([0, 1e-7, 1e-3, -0.02, 1, 3, -2048, 60000, -60000, math.inf, -math.inf, math.nan]).half()


@pytest.mark.parametrize("number", [2.5e5, 1e-8, 0.1, 2049])
@pytest.mark.parametrize("wrap", [lambda n: n, tensor], ids=["number", "tensor"])
def test_a_scalar_beside_a_half_tensor(wrap, number, device):
    def model(x):
        n = wrap(number)
        return x * n, n * x, x / n, x + n, n - x, x < n, x.clone().mul_(n)

    check_on_its_own_device(model, HALVES, device=device)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_division_by_a_number_has_eagers_last_bit(dtype, device):
    model = Call(lambda x: [x / n for n in (127.5, 3, 0.7, 1e-3, 0.113, x.size(0))])
    x = torch.randn(1001).to(torch_device(device), dtype)
    fast = kilnrt.compile(model, [x], device=device, dynamic_shapes=(({0: torch.export.Dim("n")},),))
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)


@pytest.mark.emulated
def test_a_rank_0_factor_keeps_its_float32_value(device):
    assert_matches_eager(lambda x: x * tensor(2.5e5), (randn(3, 7) / 50).half(), device=device)


def test_roots_of_halves(device):
    check_on_its_own_device(lambda x: (x**0.5, x**-0.5), HALVES, device=device)


# --- Ranges within composites


def test_ldexp_by_a_power_beyond_the_type():
    x, powers = tensor([0, 1e-40, 3e38, 1, -1, 3]), tensor([1000, 200, -250, 128, -1000, 5])
    fast = kilnrt.compile(Call(torch.ldexp), [x, powers], device="cpu", require_full_compilation=True)
    assert fast(x, powers).tolist() == tensor(list(map(math.ldexp, x.tolist(), powers.tolist()))).tolist()


def test_a_deviation_whose_square_is_beyond_float32(device):
    x = randn(5, 12) * tensor([1e-30, 1e-15, 1, 1e18, 1e36])[:, None]
    place = x.to(torch_device(device))
    if device == "cuda":
        place = place[1:4]  # a GPU's eager works in float32
    check_on_its_own_device(lambda x: (x.std(1).log(), x.var(1).log()), place, device=device)


def test_soft_margin_loss_is_closer_to_float64_than_eager(device):
    # Eager rounds the exponential to float16, which overflows from 11.1 on.
    x, target = copies_on(device, (rand(2, 40, 40) * 18 - 9).half().unbind())
    model = Call(lambda x, target: [F.soft_margin_loss(x, target, reduction=r) for r in ("none", "mean")])
    fast = kilnrt.compile(model, [x, target], device=device, require_full_compilation=True)
    exact = model(x.double(), target.double())
    assert_close(fast(x, target), [loss.half() for loss in exact])
    assert model(x, target)[1].isinf() and exact[1].isfinite()


def test_multihead_attention_replaces_masked_scores(device):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, x, padding):
            m = self.layer
            weights = m.in_proj_weight, m.in_proj_bias, m.out_proj.weight, m.out_proj.bias
            return torch._native_multi_head_attention(x, x, x, 16, 2, *weights, padding, False, True, 1)[0]

    padding = torch.arange(6) >= tensor([[6], [3], [0]])
    assert_matches_eager(Attend(), randn(3, 6, 16), padding, device=device)


# --- Positions worked out in floating point


@pytest.mark.emulated
def test_an_axis_that_keeps_its_size_is_copied(device):
    assert_matches_eager(
        lambda x: F.interpolate(x, scale_factor=(1.2, 1.7)), randn(1, 2, 4, 5), device=device
    )


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "cubic"])
def test_factors_that_the_sizes_round_away(mode, device):
    def model(line, image, wide, last, volume):
        planes = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
        factors = [1.1, (1.2, 2.1), (2.2, 0.7)]
        results = [F.interpolate(x, None, f, planes) for x in (image, wide, last) for f in factors]
        if mode != "cubic":
            results += [F.interpolate(line, None, f, mode) for f in (1.1, 2.1)]
            results.append(F.interpolate(volume, None, (1.2, 2.1, 1.7), mode.replace("lin", "trilin")))
        return results

    last = randn(1, 4, 4, 130).contiguous(memory_format=torch.channels_last)
    inputs = randn(1, 2, 7), randn(1, 2, 4, 5), randn(1, 1, 4, 130), last, randn(1, 2, 4, 4, 3)
    check_on_its_own_device(model, *inputs, device=device)


def test_a_dynamic_axis_keeps_its_size_only_when_short(device):
    rows, more = {2: Dim("rows", min=2, max=32)}, [(randn(1, 2, n, 5),) for n in (4, 7, 8, 30)]

    def model(x):
        return F.interpolate(x, scale_factor=(1.125, 1.7))

    assert_matches_eager(model, randn(1, 2, 16, 5), dynamic=(rows,), more=more, device=device)
