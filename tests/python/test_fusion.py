"""What a call launches, for the main fusions. Each case is also compared with eager."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from harness import assert_matches_eager

# The emulated device spells products out as loops, so its steps are not the GPU's.
pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def without_chains(monkeypatch):
    """At these sizes a GPU's chains would hide what fusion leaves apart."""
    monkeypatch.setenv("KILNRT_DISABLE", "chain")


class Layers(nn.Module):
    """A function of some layers and then the inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def linears(count, width=16):
    return [nn.Linear(width, width) for _ in range(count)]


def rotary(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def add_and_norm(x, y):
    total = x + y
    return total, F.layer_norm(total, total.shape[-1:])


def self_attention(q, k, v, out, x):
    heads = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (q, k, v))
    return out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def bags(a, b, ids):
    return torch.stack([a(ids[0]), b(ids[1])], 1)


def attention_beside_perceptron(q, k, v, up, down, x):
    heads = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (q, k, v))
    attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    return down(torch.cat([attended, up(x.sin()).relu()], -1))


def attention_in_windows(q, k, v, out):
    """The heads come back by way of five axes."""
    attended = F.scaled_dot_product_attention((q * 0.3).transpose(1, 2), k, v, scale=1.0)
    return attended.unflatten(2, (2, 3)).permute(0, 2, 3, 1, 4).flatten(3) @ out


ROWS = randn(3, 5, 16)
IMAGE = randn(1, 8, 1, 1)  # one pixel lies alike in either layout, so nothing is transposed

# The name, the model, its inputs, and the kinds of its steps.
FUSIONS = [
    ("elementwise", lambda x: torch.where(x > 0, x.log1p(), x.expm1()).T[1:] * 2, [ROWS[0]], "kernel"),
    ("softmax", lambda x: (x * 2 + 1).softmax(-1).half(), [ROWS], "kernel"),
    ("residual_and_norm", add_and_norm, [ROWS, -ROWS], "kernel"),
    ("rotary", rotary, [ROWS, ROWS[0].cos(), ROWS[0].sin()], "kernel"),
    ("activation_into_pool", lambda x: F.max_pool2d(x.relu(), 2), [randn(1, 2, 6, 6)], "kernel"),
    ("matmul_epilogue", Layers(lambda f, x: F.gelu(f(x)) + x, *linears(1)), [ROWS], "matmul"),
    ("gate", Layers(lambda g, u, x: F.silu(g(x)) * u(x), *linears(2)), [ROWS], "matmul matmul"),
    (
        "convolution_norm_residual",
        Layers(lambda c, n, x: (n(c(x)) + x).relu(), nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)),
        [IMAGE],
        "convolution",
    ),
    (
        "cat_in_place",
        Layers(lambda a, b, x: torch.cat([a(x).relu(), b(x).relu()], 1), *(nn.Conv2d(8, 8, 1) for _ in "ab")),
        [IMAGE],
        "convolution convolution",
    ),
    (
        "many_projections",
        Layers(lambda *a: sum(f(a[-1])[:, :3] for f in a[:-1]), *linears(12)),
        [ROWS[0]],
        "matmul kernel",
    ),
    ("merged_qkv", Layers(self_attention, *linears(4)).half(), [ROWS.half()], "matmul attention matmul"),
    (
        "bags_in_place",
        Layers(bags, nn.EmbeddingBag(9, 16), nn.EmbeddingBag(9, 16, mode="max")),
        [torch.randint(9, (2, 5, 12))],
        "kernel kernel",
    ),
    (
        "attention_in_place",
        Layers(attention_beside_perceptron, *linears(4, 64), nn.Linear(128, 8)),
        [randn(3, 5, 64)],
        "matmul attention kernel matmul matmul",
    ),
    (
        "scaled_queries_and_regrouped_heads",
        attention_in_windows,
        [x.half() for x in (randn(2, 6, 2, 8), randn(2, 2, 6, 8), randn(2, 2, 6, 8), randn(16, 8) / 4)],
        "attention matmul",
    ),
    (
        "split_and_rejoined",
        Layers(lambda f, g, x: g(torch.cat(f(x).split([2, 3], 1), 1)), *linears(2)),
        [ROWS],
        "matmul matmul",
    ),
]


def kinds_of_steps(model, inputs, device):
    return " ".join(step[0] for step in assert_matches_eager(model, *inputs, device=device).steps)


@pytest.mark.parametrize(("model", "inputs", "steps"), [pytest.param(*row[1:], id=row[0]) for row in FUSIONS])
def test_steps(model, inputs, steps, device):
    assert kinds_of_steps(model, inputs, device) == steps


HIDDEN = torch.rand(5, 7) < 0.4
HIDDEN[2] = True  # a query that sees nothing gives NaN, where scaled_dot_product_attention gives zeros

# What a model does to the scores before its softmax.
SCORES = {
    "plain": lambda s, hidden, bias: s,
    "scaled": lambda s, hidden, bias: s / math.sqrt(8),
    "biased": lambda s, hidden, bias: bias + 0.3 * s,
    "filled": lambda s, hidden, bias: (s + bias).masked_fill(hidden, -math.inf),
    "lowest": lambda s, hidden, bias: torch.where(~hidden, s, torch.finfo(s.dtype).min),
    "regrouped": lambda s, hidden, bias: ((s + bias).view(1, 2, 3, 5, 7) + bias[0]).view(-1, 3, 5, 7),
}


def spelled_out(change, dtype, give_weights=False):
    def attend(q, k, v, hidden, bias):
        weights = change(q @ k.mT, hidden, bias).softmax(-1, dtype=torch.float32).to(dtype)
        return weights @ v, weights if give_weights else None

    # The scores are whole numbers, so that eager's rounding of them is no matter.
    q, k = (torch.randint(-1, 2, (2, 3, length, 8)) for length in (5, 7))
    v, bias = torch.rand(2, 3, 7, 16), torch.randint(-2, 3, (3, 5, 7))
    return attend, [q.to(dtype), k.to(dtype), v.to(dtype), HIDDEN, bias.to(dtype)]


@pytest.mark.emulated
@pytest.mark.parametrize("change", SCORES)
def test_attention_is_recognized_when_spelled_out(change, device):
    for dtype in [torch.float32, torch.bfloat16] if device == "cuda" else [torch.float32]:
        steps = kinds_of_steps(*spelled_out(SCORES[change], dtype), device)
        assert "attention" in steps and "matmul" not in steps


@pytest.mark.parametrize(
    ("change", "give_weights"),
    [
        (SCORES["plain"], True),
        (lambda s, hidden, bias: (s + bias) * 2, False),
        (lambda s, hidden, bias: s.masked_fill(hidden, -1), False),
        (lambda s, hidden, bias: s.tanh(), False),
    ],
)
def test_other_work_on_the_scores_is_attention_only_on_a_gpu(change, give_weights, device):
    steps = kinds_of_steps(*spelled_out(change, torch.bfloat16, give_weights), device)
    assert ("attention" in steps) == (device == "cuda" and not give_weights)


def test_a_half_mask_swamps_scores_as_in_eager(device):
    def pad(scores, hidden, bias):
        return scores + hidden.to(scores.dtype) * torch.finfo(scores.dtype).min

    model, inputs = spelled_out(pad, torch.float16)
    assert_matches_eager(model, *inputs, device=device)


def test_a_broadcast_table_is_stored_as_its_readers_walk_it():
    def rotate(x, angles):
        return x * angles.mT.cos()[:, None]

    fast = assert_matches_eager(rotate, torch.randn(2, 3, 5, 8), torch.randn(1, 8, 5), device="cpu")
    reader = fast.describe("plan").split("  kernel ")[-1]
    innermost = re.findall(r"(i\d+)<8\b", reader)[0]
    assert not re.search(rf"\*{innermost}\b", reader), reader


def test_a_large_product_keeps_its_epilogue_rather_than_join_its_siblings():
    model = Layers(lambda a, b, c, x: (a(x).relu(), b(x), c(x)), nn.Linear(8, 2048), *linears(2, 8))
    assert kinds_of_steps(model, [randn(2048, 8)], "cpu") == "matmul matmul kernel kernel"


@pytest.mark.parametrize(
    "finish", [lambda x: x.permute(0, 2, 3, 1), lambda x: x.amax(1)], ids=["output", "reduction"]
)
def test_an_enlarged_image_keeps_its_channels_innermost(finish):
    def enlarge(x):
        return finish(F.interpolate(x.permute(0, 3, 1, 2), (9, 10), mode="bilinear"))

    first_pass = (
        assert_matches_eager(enlarge, randn(2, 4, 5, 16), device="cpu").describe("plan").split("segment")[1]
    )
    assert re.search(r"kernel .*<16\n", first_pass.split("#")[1]), first_pass
