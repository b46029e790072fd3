"""Groups of rows, each times its own matrix. Small whole numbers make every sum exact."""

import itertools
import random

import pytest
import torch
import transformers.integrations.moe  # noqa: F401  Its operator takes every float type and size.
from torch import nn
from torch.export import Dim

import kilnrt
from harness import Call, assert_close, assert_matches_eager, copies_on, torch_device

grouped = torch.ops.transformers.grouped_mm_fallback


def numbers(dtype, *shape):
    return torch.randint(-1, 2, shape).to(dtype)


class Experts(nn.Module):
    def __init__(self, matrices):
        super().__init__()
        self.matrices = nn.Parameter(matrices)
        self.eval()

    def forward(self, x, ends):
        return grouped(x, self.matrices, ends).relu() + 1


def cuts(draw, rows, groups):
    """Some groups are empty, and in half the draws some rows are in none."""
    places = [draw.randint(0, rows) for _ in range(draw.randint(1, groups))]
    ends = sorted(draw.choices(places, k=groups))
    return torch.tensor([*ends[:-1], draw.choice([ends[-1], rows])], dtype=torch.int32)


@pytest.mark.parametrize(
    ("seed", "dtype"),
    itertools.product(range(4), [torch.float32, torch.bfloat16, torch.float16]),
    ids=str,
)
def test_any_groups(seed, dtype, device):
    draw = random.Random(f"{seed}{dtype}")
    groups, depth, columns = draw.choice([1, 3, 9]), draw.choice([5, 64, 601]), draw.choice([7, 64, 130])
    matrices = numbers(dtype, groups, depth, columns)
    model = Experts(matrices.mT.contiguous().mT if seed % 2 else matrices)
    calls = [(numbers(dtype, rows, depth), cuts(draw, rows, groups)) for rows in (6, 2, 31, 700)]
    want = [model(*call) for call in calls]
    weights = {"matrices": model.matrices} if seed >= 2 else {}  # as an input, they are not packed ahead
    subject = Call(lambda *call: torch.func.functional_call(model, call[2], call[:2])) if weights else model
    extra = [weights] if weights else []
    shapes = ({0: Dim.DYNAMIC(max=700)}, None, *({"matrices": None} for _ in extra))
    fast = kilnrt.compile(
        subject.to(torch_device(device)),
        copies_on(device, [*calls[0], *extra]),
        dynamic_shapes=(shapes,) if weights else shapes,
        device=device,
        require_full_compilation=True,
    )
    for call, right in zip(calls, want, strict=True):
        torch.testing.assert_close(fast(*copies_on(device, [*call, *extra])).cpu(), right, rtol=0, atol=0)


@pytest.mark.emulated
@pytest.mark.parametrize(("groups", "depth", "columns", "most"), [(70, 72, 18, 9), (3, 520, 33, 100)])
def test_a_gpu_reads_half_experts_in_place(groups, depth, columns, most, device):
    draw = random.Random(groups)
    model = Experts(numbers(torch.bfloat16, groups, columns, depth).mT)
    calls = [(numbers(torch.bfloat16, n, depth), cuts(draw, n, groups)) for n in (most, 2, most, most - 1)]
    want = [model(*call) for call in calls]
    shapes = {0: Dim.DYNAMIC(max=most)}, None
    fast = kilnrt.compile(
        model.to(torch_device(device)), copies_on(device, calls[0]), dynamic_shapes=shapes, device=device
    )
    assert [step.kind for step in fast.steps].count("matmul") == 1
    assert fast.info["memory"]["arena"] < model.matrices.nbytes / 8
    for call, right in zip(calls, want, strict=True):
        torch.testing.assert_close(fast(*copies_on(device, call)).cpu(), right, rtol=0, atol=0)


class Routed(nn.Module):
    """Layers of two products each. `wiring` gives the second one's input and ends.

    The running sums keep each product's result out of the other's epilogue.
    """

    def __init__(self, wiring, layers=3):
        super().__init__()
        self.wiring = wiring
        self.matrices = nn.ParameterList(numbers(torch.bfloat16, 5, 64, 64).mT for _ in range(2 * layers))
        self.eval()

    def forward(self, x):
        for up, down in zip(self.matrices[::2], self.matrices[1::2], strict=True):
            ends = (x[:, :5] > 0).sum(0).cumsum(0).clamp(max=len(x)).int()
            hidden = grouped(x, up, ends).cumsum(0).clamp(-1, 1)
            rows, ends = self.wiring(x, hidden, ends)
            x = (grouped(rows, down, ends).cumsum(0) + hidden).clamp(-1, 1)
        return x


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("wiring", "early"),
    [
        pytest.param(lambda x, hidden, ends: (hidden * hidden.flip(1), ends), 3, id="in_turn"),
        pytest.param(lambda x, hidden, ends: (x, ends), 0, id="side_by_side"),
        pytest.param(lambda x, hidden, ends: (hidden, ends // 2), 0, id="other_ends"),
    ],
)
def test_only_a_product_that_follows_one_with_its_groups_starts_early(wiring, early, device):
    model = Routed(wiring)
    calls = [numbers(torch.bfloat16, 12, 64) for _ in range(8)]
    want = [model(x) for x in calls]
    fast = kilnrt.compile(model.to(torch_device(device)), copies_on(device, calls[:1]), device=device)
    assert fast.describe("plan").count("with known groups") == early
    for x, right in zip(calls, want, strict=True):
        torch.testing.assert_close(fast(copies_on(device, x)).cpu(), right, rtol=0, atol=0)


@pytest.mark.emulated
@pytest.mark.parametrize("rows", [3, 40])
def test_an_expert_with_nan_spoils_only_its_own_rows(rows, device):
    model, x = Experts(numbers(torch.float32, 4, 8, 16)), numbers(torch.float32, rows, 8)
    model.matrices[1::2] = torch.nan
    ends = torch.tensor([1, 1, rows - 1, rows - 1], dtype=torch.int32)
    want = model(x, ends)
    assert want.isfinite().all()
    inputs = copies_on(device, [x, ends])
    assert_close(kilnrt.compile(model.to(torch_device(device)), inputs, device=device)(*inputs), want)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_the_cpu_reads_the_experts_in_place_and_holds_them_once(precision, tmp_path):
    model, x = Experts(numbers(torch.float32, 8, 64, 96).mT), numbers(torch.float32, 20, 96)
    ends = torch.arange(6, 22, 2, dtype=torch.int32)
    fast = kilnrt.compile(model, [x, ends], device="cpu", precision=precision)
    assert fast.info["memory"]["arena"] < model.matrices[0].nbytes
    assert fast.info["memory"]["weights"] == model.matrices.nbytes // (2 if precision else 1)
    model.matrices.neg_()
    kilnrt.refit(fast, model.state_dict())
    kilnrt.save(fast, tmp_path / "m.kiln")
    assert_close(kilnrt.load(tmp_path / "m.kiln")(x, ends), model(x, ends))


def test_the_number_of_experts_may_vary(device):
    def arguments(groups):
        ends = torch.arange(10 - groups, 10, dtype=torch.int32)
        return [numbers(torch.float32, 9, 8), numbers(torch.float32, groups, 8, 16), ends]

    count = {0: Dim("groups")}
    more = [arguments(1), arguments(5)]
    fast = assert_matches_eager(
        grouped, *arguments(3), device=device, dynamic=(None, count, count), more=more
    )
    with pytest.raises(kilnrt.InputError, match="needs a matrix"):
        fast(*copies_on(device, arguments(0)))


def test_ends_out_of_range_stay_within_the_rows_on_the_cpu():
    model, x = Experts(numbers(torch.float32, 3, 8, 16)), numbers(torch.float32, 9, 8)
    fast = kilnrt.compile(model, [x, torch.tensor([1, 2, 9])], device="cpu")
    assert_close(fast(x, torch.tensor([-5, 2**40, 2**62])), model(x, torch.tensor([0, 9, 9])))
