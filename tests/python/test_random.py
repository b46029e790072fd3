"""Random operators follow PyTorch's distributions, and draw new numbers on every call."""

import pytest
import torch

import kilnrt
from harness import Call, copies_on

COUNT = 20_000
# Two samples of this size from one distribution are further apart less than once in 10**12 tries.
LARGEST_GAP = 0.04

DRAWS = {
    "rand": torch.rand_like,
    "rand_bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape, device=x.device, dtype=torch.float64),
    "randint": lambda x: torch.randint(-3, 7, x.shape, device=x.device),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(x, 2.0),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.25),
    "exponential": lambda x: x.clone().exponential_(3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": torch.bernoulli,
    "bernoulli_in_place": lambda x: x.clone().bernoulli_(0.8),
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0), COUNT, replacement=True),
    "multinomial_without_replacement": lambda x: torch.multinomial(x.view(-1, 1) + torch.arange(4).to(x), 2)[
        :, 1
    ],
    "rrelu": lambda x: torch.rrelu(-x, training=True),
}


def compiled(function, x, device):
    fast = kilnrt.compile(
        Call(function), copies_on(device, (x,)), device=device, require_full_compilation=True
    )
    return lambda: copies_on("cpu", fast(*copies_on(device, (x,))))


def gap(a, b):
    """The Kolmogorov-Smirnov distance of two samples."""
    a, b = a.double().sort().values, b.double().sort().values
    points = torch.cat([a, b])
    return (torch.searchsorted(a, points) / len(a) - torch.searchsorted(b, points) / len(b)).abs().max()


@pytest.mark.parametrize("name", DRAWS)
def test_distribution(name, device):
    x = torch.full((COUNT,), 0.25)
    draw, expected = compiled(DRAWS[name], x, device), DRAWS[name](x)
    first, second = draw(), draw()
    assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
    assert gap(first, expected) < LARGEST_GAP
    assert not torch.equal(first, second)


def test_draws_are_independent(device):
    draw = compiled(
        lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), torch.zeros(COUNT), device
    )
    rows = torch.cat([draw(), draw()])
    rows = torch.cat([rows, rows.roll(1, 1)])
    assert (torch.corrcoef(rows) - torch.eye(8)).abs().max() < 0.06


def test_one_draw_has_one_value_wherever_it_is_used(device):
    def twice(x):
        noise = torch.randn_like(x)
        return noise, noise.flip(0).sort().values

    noise, ordered = compiled(twice, torch.zeros(100), device)()
    torch.testing.assert_close(noise.sort().values, ordered)


def test_randperm_gives_new_permutations(device):
    draw = compiled(lambda x: torch.randperm(len(x), device=x.device), torch.zeros(100), device)
    first, second = draw(), draw()
    assert torch.equal(first.sort().values, torch.arange(100))
    assert not torch.equal(first, second)
