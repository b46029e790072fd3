"""Steps that one block of a GPU runs in turn: small ones, and large ones that come apart into slices."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import kilnrt
from harness import Call, Case, cases, torch_device

pytestmark = pytest.mark.emulated


@pytest.fixture(autouse=True)
def only_gpus(device):
    if device == "cpu":
        pytest.skip("the CPU has no launches to save")


def slices_of(fast):
    """Of the one chain that is the whole plan."""
    assert len(fast.steps) == 1
    return int(re.search(r"chain of (\d+)", fast.describe("plan"))[1])


def curved(x):
    return (x.sin() * x.cos()).tanh()


def joined_and_pooled(x, y):
    pooled = F.max_pool2d(torch.cat([curved(x), y.erf(), x.exp()], 1), 3, 2, ceil_mode=True)
    return F.adaptive_avg_pool2d(pooled, 5)


@cases(
    Case("joined", joined_and_pooled, randn(8, 12, 48, 47).half(), randn(8, 9, 48, 47).half()),
    Case("padded", lambda x: F.avg_pool2d(curved(x), 3, 1, 1), randn(4, 65, 45, 48)),
    Case("dilated", lambda x: F.max_pool2d(curved(x), 3, 1, 1, 2), randn(260, 1, 48, 48).bfloat16()),
    Case("rows", lambda x: F.max_pool2d(x.softmax(-1), 3, 2, 1), randn(2, 130, 9, 250)),
    Case("long_rows", lambda x: F.avg_pool1d(F.layer_norm(x, [2056]), 5, 3), randn(258, 1, 2056)),
)
def test_planes_stay_in_shared_memory(case, device):
    assert slices_of(case.check(device)) >= 256


@cases(
    Case("windows_cross_planes", lambda x: F.max_pool3d(curved(x), 3, 1, 1), randn(1, 1, 260, 48, 48)),
    Case("rows_overlap", lambda x: curved(x).flatten().unfold(0, 2050, 2048).amax(1), randn(257, 2048)),
    Case("also_an_output", lambda x: (y := curved(x), F.max_pool2d(y, 3, 1)), randn(260, 1, 48, 48)),
    Case("shifted", lambda x: F.max_pool2d(curved(x).roll(1, 0), 3, 1), randn(260, 1, 48, 48)),
    Case(
        "joined_within_planes",
        lambda x: F.max_pool2d(torch.cat([curved(x), x.erf()], 2), 3, 1),
        randn(260, 1, 24, 48),
    ),
    Case(
        "input_changes_meanwhile",
        lambda x: (y := curved(x), x.copy_(x.flip(0)), F.max_pool2d(y, 3, 1))[2],
        randn(260, 1, 48, 48),
    ),
)
def test_slices_that_need_each_other(case, device):
    case.check(device)


def routed(logits, x):
    weights, chosen = logits.softmax(-1).topk(6)
    experts, order = chosen.flatten().sort()
    counts = torch.zeros(100, dtype=torch.long, device=x.device).index_add(0, experts, order + 1)
    back = torch.empty_like(order).index_put((order,), torch.arange(6, device=x.device))
    return counts.cumsum(0), (x[order] * weights[0, :, None])[back]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(40))

    def forward(self, index):
        before = self.seen.flip(0) + 1
        self.seen.index_add_(0, index, before[: len(index)])
        return before, self.seen.cumsum(0)


@cases(
    Case("routing", routed, randn(1, 100), randn(6, 24)),
    Case("state", Counter(), torch.tensor([3, 39, 3, 0]), more=[(torch.tensor([1, 1, 36, 2]),)] * 2),
    Case("like_sorts", lambda x, y: (x.argsort(), y.argsort(), (x + y).argsort()), randn(256), randn(256)),
    Case("one_element", lambda x: (x.argsort() + 1).cumsum(0), randn(1)),
    Case("wide_folds", lambda x: x.softmax(1).flip(0).roll(1, 1).log_softmax(1), randn(3, 1100)),
    Case("many_rows", lambda x: x.softmax(1).roll(1, 0).amax(1).flip(0).softmax(0), randn(300, 7).half()),
)
def test_small_steps_share_a_launch(case, device):
    assert slices_of(case.check(device)) == 1


def masked_late(x, table, lengths, grows=False):
    scores = (table * x.softmax(0)).sum(1).cumsum(0)
    if grows:
        lengths.add_(scores[:1].isfinite())
    return scores.masked_fill(torch.arange(len(table), device=x.device) > lengths * 3 - 1, 0)


@pytest.mark.parametrize("grows", [False, True])
def test_what_needs_only_inputs_is_done_first(grows, device):
    inputs = randn(200), randn(1000, 200), torch.tensor([100])
    fast = Case("late", lambda *inputs: masked_late(*inputs, grows), *inputs).check(device)
    assert bool(re.search(r"segment\n.*\bsub\b.*\n  chain", fast.describe("plan"))) != grows


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_short_sorts_keep_ties_in_order(dtype, device):
    def ranks(*rows):
        return [x.argsort(stable=True, descending=i % 2 == 0) for i, x in enumerate(rows)]

    ends = [torch.nan, -torch.inf, -0.0] if dtype.is_floating_point else [2**63 - 1, -(2**63), 0]
    values = torch.tensor([*ends, 0, 1, -1], dtype=dtype)
    shapes = [2], [5], [31], [33], [100], [255], [3, 70], [2, 256]
    Case("ties", ranks, *(values[torch.randint(6, shape)] for shape in shapes)).check(device)


def test_a_link_reports_a_bad_index(device):
    x, index = randn(9).to(torch_device(device)), torch.tensor([1, 8]).to(torch_device(device))
    fast = kilnrt.compile(Call(lambda x, index: x.cumsum(0)[index].cumsum(0)), [x, index], device=device)
    assert slices_of(fast) == 1
    with pytest.raises(kilnrt.InputError, match="index"):
        fast(x, index + 1), fast.synchronize()


def test_chains_can_be_turned_off(device, monkeypatch):
    monkeypatch.setenv("KILNRT_DISABLE", "chain")
    assert "chain" not in Case("routing", routed, randn(1, 100), randn(6, 24)).check(device).describe("plan")


class Tallies(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.zeros(1000, 200))
        self.register_buffer("small", torch.zeros(3))

    def forward(self, x, y):
        return self.large.add_(x.softmax(0)).sum(1), self.small.add_(y).cumsum(0)


def test_state_is_listed_in_the_same_order_with_chains(device, monkeypatch):
    case = Case("tallies", Tallies(), randn(200), randn(3))
    chained = case.check(device).info["state"]
    monkeypatch.setenv("KILNRT_DISABLE", "chain")
    assert chained == case.check(device).info["state"]
