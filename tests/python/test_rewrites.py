"""Each optional rewrite, on and off, against eager on seeded values that reach the types' limits."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kilnrt
from harness import Call, assert_close, copies_on, observe, torch_device

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
NOT_FINITE = [math.nan, math.inf, -math.inf]
DRAWS = 8

every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def whole(*shape, dtype, most=1):
    """Small whole numbers, whose sums are the same in any order and precision."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def spiked(x, values, count=2):
    """x with a few elements replaced by some of `values`."""
    x, values = x.clone(), torch.tensor(values, dtype=x.dtype)
    x.view(-1)[torch.randint(x.numel(), (count,))] = values[torch.randint(len(values), (count,))]
    return x


def limits(dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny / 4, info.tiny, info.eps, 1, info.max**0.5, info.max / 2, info.max]
    return sizes + [-size for size in sizes] + NOT_FINITE


@pytest.fixture
def on_and_off(device, monkeypatch):
    """Checks a model against eager with a rewrite and without it, and gives both compiled modules."""

    def check(rewrite, model, calls):
        model = Call(model)
        want = observe(model, calls, "cpu")
        program = torch.export.export(
            copy.deepcopy(model).to(torch_device(device)), copies_on(device, calls[0])
        )
        both = []
        for disabled in ("", rewrite):
            monkeypatch.setenv("KILNRT_DISABLE", disabled)
            both.append(kilnrt.compile(program, device=device, require_full_compilation=True))
            assert_close(observe(both[-1], calls, device), want)
        monkeypatch.delenv("KILNRT_DISABLE")
        return both

    return check


def count(compiled, kind):
    return sum(step[0] == kind for step in compiled.steps)


def test_an_unknown_rewrite_is_named(monkeypatch):
    monkeypatch.setenv("KILNRT_DISABLE", "fuse,fusion")
    with pytest.raises(kilnrt.Error, match="'fusion', which is none of simplify"):
        kilnrt.compile(Call(torch.neg), [torch.ones(2)])


@every_float
@pytest.mark.parametrize("rewrite", ["simplify", "fuse", "all"])
def test_elementwise_rewrites(rewrite, dtype, on_and_off):
    def model(x, y):
        wide = y[0].expand_as(x)
        identities = [x * 1, x / 1, 1 / (x + 0), x * 0, x - x, x / x, x**2, wide * wide / wide]
        casts = [x.half().to(dtype), x.bfloat16().to(dtype), x.float().half().double(), x.double().to(dtype)]
        picks = [x.float().abs().half().float(), torch.maximum(x, y).relu(), torch.where(x > y, x, y) * y]
        return identities, casts, picks, (x * y).amax(1, keepdim=True) - x

    x, y = torch.cartesian_prod(*[torch.tensor(limits(dtype), dtype=dtype)] * 2).T
    rows = [order.view(len(limits(dtype)), -1) for order in (torch.arange(len(x)), torch.randperm(len(x)))]
    on_and_off(rewrite, model, [(x[order], y[order]) for order in rows])


# --- Products


class Projections(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias, dtype=dtype) for bias in (True, False, True))
        for parameter in self.parameters():
            parameter.copy_(spiked(whole(*parameter.shape, dtype=dtype), NOT_FINITE, count=1))

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@pytest.mark.heavy
@every_float
def test_merged_products(dtype, on_and_off):
    extremes = [*NOT_FINITE, torch.finfo(dtype).max / 2]
    calls = [(spiked(whole(5, 8, dtype=dtype), extremes, count=1),) for _ in range(DRAWS)]
    on, off = on_and_off("merge_products", Projections(dtype), calls)
    assert (count(on, "matmul"), count(off, "matmul")) == (1, 3)


def normed_convolution(dtype, weight=1.0, gain=1.0, variance=1.0, mean=0.0, kind=nn.Conv2d):
    """Its weights are `weight` times a small whole number, and its norm's scale is near gain / deviation."""
    convolution, norm = kind(8, 8, 1, bias=False), nn.BatchNorm2d(8)
    convolution.weight.copy_(torch.randint(1, 4, convolution.weight.shape) * weight)
    norm.weight.uniform_(gain / 2, gain)
    norm.running_var.fill_(variance)
    norm.running_mean.fill_(mean)
    return nn.Sequential(convolution, norm).to(dtype)


def images(dtype, size=1.0):
    draws = (torch.randint(1, 4, (2, 8, 3, 3)) * size for _ in range(DRAWS))
    return [(spiked(x.to(dtype), NOT_FINITE),) for x in draws]


def is_folded(compiled):
    return "map mul" not in compiled.describe("optimized").rpartition("= convolution")[2]


@every_float
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_an_ordinary_norm_folds_on_a_gpu(kind, dtype, on_and_off, device):
    on, _ = on_and_off("fold_scales", normed_convolution(dtype, mean=1, kind=kind), images(dtype))
    assert is_folded(on) == (device != "cpu")


# The type, the options of the model, and the size of its inputs.
UNFOLDABLE = {
    "float16_overflow": (torch.float16, {"weight": 128, "gain": 16, "variance": 2e-4}, 2**-10),
    "float16_underflow": (torch.float16, {"weight": 2**-12, "gain": 2**-12}, 2**14),
    "float16_bias_overflow": (torch.float16, {"gain": 512, "mean": 256}, 8),
    "float16_bias_cancels": (torch.float16, {"mean": 1024}, 32),
    "bfloat16_bias_cancels": (torch.bfloat16, {"mean": 1024}, 32),
    "float32_overflow": (torch.float32, {"weight": 2.0**100, "gain": 2.0**40}, 2.0**-120),
    "float32_underflow": (torch.float32, {"weight": 2.0**-100, "gain": 2.0**-48}, 2.0**126 / 3),
    "infinite_scale": (torch.float32, {"variance": -1e-5}, 1),
}


@pytest.mark.parametrize("name", UNFOLDABLE)
def test_a_norm_that_would_spoil_the_weights_stays(name, on_and_off):
    dtype, options, size = UNFOLDABLE[name]
    assert not is_folded(
        on_and_off("fold_scales", normed_convolution(dtype, **options), images(dtype, size))[0]
    )


def test_refit_judges_a_fold_again(device):
    ordinary, extreme = (
        normed_convolution(torch.float16, **o) for o in ({}, UNFOLDABLE["float16_overflow"][1])
    )
    (x,) = images(torch.float16, 2**-10)[0]
    fast = kilnrt.compile(ordinary.eval().to(torch_device(device)), copies_on(device, [x]), device=device)
    kilnrt.refit(fast, extreme.state_dict())
    assert_close(fast(copies_on(device, x)), extreme.eval()(x))


class ScaledInFloat(nn.Module):
    def __init__(self, dtype, gain, rounds):
        super().__init__()
        self.convolution, self.rounds = normed_convolution(dtype)[0], rounds
        self.register_buffer("gain", torch.rand(8, 1, 1) * gain)

    def forward(self, x):
        y = self.convolution(x).float() * self.gain + self.gain / 7
        return y.to(x.dtype) if self.rounds else y


@pytest.mark.parametrize(
    ("dtype", "gain", "rounds"),
    [(torch.float16, 4099, False), (torch.bfloat16, 1, False), (torch.float16, 1, True)],
    ids=str,
)
def test_nothing_folds_across_the_models_cast(dtype, gain, rounds, on_and_off):
    assert not is_folded(on_and_off("fold_scales", ScaledInFloat(dtype, gain, rounds), images(dtype))[0])


# --- Attention

# What a model does to the scores before its softmax, and whether that can be part of one step.
SCORES = {
    "filled": (lambda s, hidden, bias: (s / 4).masked_fill(hidden, -math.inf), True),
    "lowest": (lambda s, hidden, bias: torch.where(~hidden, s / 4, torch.finfo(s.dtype).min), True),
    "added": (lambda s, hidden, bias: s / 4 + bias, True),
    "added_and_filled": (lambda s, hidden, bias: (s / -4 + bias).masked_fill(hidden, -1e4), True),
    "filled_twice": (lambda s, h, bias: (s / 4).masked_fill(h, -1e4).masked_fill(h.flip(0), -1e4), True),
    "two_fills": (lambda s, h, bias: (s / 4).masked_fill(h, -1e4).masked_fill(h.flip(0), -math.inf), False),
    "filled_and_added": (lambda s, hidden, bias: (s / 4).masked_fill(hidden, -math.inf) + bias, False),
    "rounded": (lambda s, hidden, bias: (s.float() / 7 + 200).bfloat16().to(s.dtype), False),
}


def attention_calls(dtype):
    for draw in range(2 * DRAWS):
        operands = [whole(1, 2, n, 8, dtype=dtype) for n in (5, 7, 7)] + [whole(5, 7, dtype=dtype)]
        operands[draw % 4] = spiked(operands[draw % 4], NOT_FINITE)
        operands[2] = operands[2].abs()  # so that no sum cancels
        hidden = torch.rand(5, 7) < 0.5
        hidden[draw % 5] = True
        yield *operands, hidden


def check_attention(name, dtype, on_and_off):
    def attend(q, k, v, bias, hidden):
        return SCORES[name][0](q @ k.mT, hidden, bias).softmax(-1) @ v

    on, off = on_and_off("recognize_attention", attend, list(attention_calls(dtype)))
    assert count(off, "attention") == 0
    return count(on, "attention") == 1


@pytest.mark.parametrize("name", SCORES)
def test_spelled_out_attention(name, on_and_off):
    assert check_attention(name, torch.float32, on_and_off) == SCORES[name][1]


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize("name", SCORES)
def test_spelled_out_attention_in_a_half_type(name, dtype, on_and_off, device):
    # The CPU's kernel does not round a score to the type of a mask that is added to it.
    # A GPU's takes any elementwise work.
    expected = device == "cuda" or (SCORES[name][1] and "added" not in name)
    assert check_attention(name, dtype, on_and_off) == expected


@pytest.mark.emulated
def test_masked_keys_may_hold_anything(on_and_off):
    def attend(q, k, v, unused):
        return (q @ k.mT / 4).masked_fill(unused, -math.inf).softmax(-1) @ v

    q, k, v = torch.randn(3, 2, 2, 8, 16)
    unused = torch.arange(8) >= 5
    calls = [(q, k.masked_fill(unused[:, None], rubbish), v, unused) for rubbish in limits(torch.float32)]
    on, _ = on_and_off("recognize_attention", attend, calls)
    assert count(on, "attention") == 1


@pytest.mark.heavy
def test_attention_whose_scores_fit_only_once_scaled(on_and_off):
    # As in BLOOM.
    def attend(slopes, q, k, v):
        return slopes.baddbmm(q, k.mT, alpha=2**-16).softmax(-1, dtype=torch.float32).half() @ v

    q, k = whole(2, 2, 6, 16, dtype=torch.float16) * 128
    on_and_off("recognize_attention", attend, [(whole(2, 1, 6, dtype=q.dtype), q, k, torch.rand_like(q))])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_attention_operator_adds_even_a_bool_mask(dtype, on_and_off):
    def attend(q, k, v, bias, hidden):
        return F.scaled_dot_product_attention(q, k, v, ~hidden)

    q, k, v, bias, hidden = next(attention_calls(dtype))
    hidden[:, 0], hidden[:, 6], k[0, 0, 6] = False, True, math.nan
    on_and_off("all", attend, [(q.nan_to_num(0, 0, 0), k, v, bias, hidden)])
