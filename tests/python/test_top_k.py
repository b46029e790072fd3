"""The first few of long rows are those of a stable sort, whatever order the rows come in."""

import pytest
import torch
from torch.export import Dim

import kilnrt
from harness import Call, torch_device


def awkward_rows(length, dtype):
    x, places = torch.randn(3, length), torch.arange(length)
    rows = [
        x[0] * 1000,
        x[1].round(),  # ties, and zeros of both signs
        places,
        -places,
        torch.zeros(length),
        x[2] - 20 * (places % 256),  # all the best go to a few threads
        20 * (places % 256) - x[2],
    ]
    ends = [torch.nan, torch.inf, -torch.inf] if dtype.is_floating_point else [2**31 - 1, -(2**31), 0]
    extremes = torch.tensor(ends, dtype=dtype)[torch.randint(3, (length,))]
    return torch.stack([*(row.to(dtype) for row in rows), extremes])


def check(fast, x, count, largest, device):
    want = x.argsort(dim=1, stable=True, descending=largest)[:, :count]
    assert torch.equal(fast(x.to(torch_device(device))).cpu(), want)


@pytest.mark.parametrize(
    ("length", "count", "largest", "dtype"),
    [
        (257, 128, True, torch.float32),
        pytest.param(4096, 1, False, torch.int32, marks=pytest.mark.emulated),
        pytest.param(4097, 70, True, torch.bfloat16, marks=pytest.mark.emulated),
        (9000, 16, True, torch.float16),
        (9000, 129, True, torch.float32),
        (9000, 5, False, torch.float64),
        (151936, 64, True, torch.float32),
        (140001, 128, False, torch.float32),
    ],
    ids=str,
)
def test_fixed_sizes(length, count, largest, dtype, device):
    x = awkward_rows(length, dtype)
    module = Call(lambda x: x.topk(count, largest=largest).indices)
    check(kilnrt.compile(module, [x.to(torch_device(device))], device=device), x, count, largest, device)


@pytest.mark.heavy
@pytest.mark.parametrize("most", [200_000, None])
@pytest.mark.parametrize("count_for", [lambda _: 100, lambda n: n // 1000 + 2], ids=["fixed", "varying"])
def test_any_length(count_for, most, device):
    module = Call(lambda x: x.topk(count_for(x.shape[1])).indices)
    example = awkward_rows(5000, torch.float32).to(torch_device(device))
    shapes = (({1: Dim.DYNAMIC(min=100, max=most)},),)
    fast = kilnrt.compile(module, [example], dynamic_shapes=shapes, device=device)
    for length in 100, 257, 4096, 4097, 20_000, 170_000:
        check(fast, awkward_rows(length, torch.float32), count_for(length), True, device)
