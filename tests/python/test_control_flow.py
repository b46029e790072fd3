"""Sizes that depend on data, assertions, branches, loops, regions, and the kinds of input and output."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import kilnrt
from harness import Call, Case, assert_close, assert_matches_eager, cases, copies_on, torch_device

ANY_LENGTH = ({0: Dim.DYNAMIC},)


def masked(x, y):
    rows, columns = torch.where(x > y)
    return x[x > 0] + y[x > 0], x.masked_select(y[0] > 0), x[:, y[0] > 0].sum(1), rows * 10 + columns


def prefix(x, length):
    count = length.item()
    torch._check(count >= 0)
    torch._check(count <= x.shape[0])
    return x[:count] * 2, torch.arange(count, device=x.device), count + 1


def cut(x, at):
    k = at[0].item()
    return x[:k] * 2, x[k:] * 2, x.select(0, k), x.tensor_split(at.cpu())


def size_arithmetic(x):
    n = x.shape[0]
    sizes = n // 3, -n % 4, n**2, torch.sym_max(n, 5), math.trunc(n / 4), math.trunc(n * 0.7), n << 2
    return [x * size for size in sizes], x * (1 / n), x / n**0.5, torch.ones(math.trunc(n * 1.5)).to(x)


def nested_branches(x, y):
    def inner(x, y):
        return torch.cond(y.sum() > 0, lambda: (x + y, y * 2), lambda: (x - y, y * 3))

    return torch.cond(x.sum() > 0, inner, lambda x, y: (x.sin(), y.cos()), (x, y))


def halve_until_small(x, limit):
    steps = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda n, x: x.abs().max() > limit, lambda n, x: (n + 1, x / 2), (steps, x))


class Regions(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        with torch.enable_grad(), torch.no_grad():
            x.add_(1)
        with torch.autocast(x.device.type, torch.bfloat16):
            low = self.linear(x)
            mixed = torch.einsum("ij,kj->ik", low, x)
            with torch.autocast(x.device.type, enabled=False):
                exact = x @ x.T
        return low, mixed, exact


ONES = torch.ones(3)


@cases(
    Case("masks", masked, randn(3, 4), randn(3, 4), more=[(-torch.ones(3, 4), torch.zeros(3, 4))]),
    Case("item", prefix, randn(5), tensor(3), more=[(randn(5), tensor(0)), (randn(5), tensor(5))]),
    Case("cut", cut, randn(6, 2), tensor([2, 4]), more=[(randn(6, 2), tensor([-1, 9]))]),
    Case("float_item", lambda x: (x / x.max().item(), x.min().item()), randn(4)),
    Case("size_arithmetic", size_arithmetic, randn(7), dynamic=ANY_LENGTH, more=[(randn(90),), (randn(2),)]),
    Case("cond", nested_branches, ONES, ONES, more=[(ONES, -ONES), (-ONES, ONES)]),
    Case(
        "cond_on_size",
        lambda x: torch.cond(x.shape[0] > 4, lambda: x + x.shape[0], lambda: -x),
        randn(3),
        dynamic=ANY_LENGTH,
        more=[(randn(8),)],
    ),
    Case(
        "cond_of_two_sizes",
        lambda x: torch.cond(x.sum() > 0, lambda: x.repeat(2), lambda: x[1:] * 2) + 1,
        ONES,
        more=[(-ONES,)],
    ),
    Case("while_loop", halve_until_small, randn(5) * 99, tensor(1.0), more=[(randn(5), tensor(50.0))]),
    Case(
        "counted_loop",
        lambda x: torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2 + i), (0, x)),
        ONES,
    ),
    Case("regions", Regions(), randn(3, 4)),
)
def test_matches_eager(case, device):
    case.check(device)


def asserted(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    return x.log()


def wrong_count(x):
    x[x > 0] = torch.ones(3, device=x.device)
    return x + 1


@pytest.mark.parametrize(
    ("model", "good", "bad", "message"),
    [
        (prefix, (randn(5), tensor(3)), (randn(5), tensor(6)), "6|<= 5"),
        (prefix, (randn(5), tensor(3)), (randn(5), tensor(-1)), "-1|>= 0"),
        (asserted, (ONES,), (-ONES,), "x must be positive"),
        (wrong_count, (ONES,), (-ONES,), "as many values"),
        (lambda x, i: x[i], (ONES, tensor([-3, 2])), (ONES, tensor([-4, 0])), "out of range"),
        (
            lambda i, w: F.embedding(i, w),
            (tensor([1]), randn(2, 3)),
            (tensor([-1]), randn(2, 3)),
            "out of range",
        ),
    ],
)
def test_failed_assertion_leaves_the_engine_usable(model, good, bad, message, device):
    compiled = assert_matches_eager(model, *good, device=device)
    with pytest.raises(kilnrt.InputError, match=message):
        compiled(*copies_on(device, bad))
        compiled.synchronize()
    assert_close(compiled(*copies_on(device, good)), model(*copies_on("cpu", good)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("takes_branch", [lambda n: n % 2 == 0, lambda n: math.trunc(n * 0.7) != 6])
def test_sizes_that_would_take_another_python_branch_are_refused(takes_branch, strict, device):
    model = Call(lambda batch: batch["Rows"][0] + (1 if takes_branch(batch["Rows"][0].shape[0]) else 2))

    def batch(n):
        return {"Rows": [torch.ones(n, device=torch_device(device))]}

    shapes = (({"Rows": [{0: Dim.AUTO}]},),)
    program = torch.export.export(model, (batch(4),), dynamic_shapes=shapes, strict=strict)
    compiled = kilnrt.compile(program, device=device, require_full_compilation=True)
    assert_close(compiled(batch(12)), model(batch(12)))
    with pytest.raises(kilnrt.InputError, match="exported for"):
        compiled(batch(9))


def test_nested_keyword_scalar_and_none(device):
    class Model(nn.Module):
        def forward(self, pair, count, *, scale, bias, mode):
            total = (pair["a"] + pair["b"][0]) * scale + count
            return {"total": total, "rest": (None, 3, 2.5, mode, [total.shape[0] * count, bias])}

    def arguments(n, count):
        pair = copies_on(device, {"a": randn(n), "b": [randn(2 * n + 1)[:1]]})
        return (pair, count), {"scale": 0.5, "bias": None, "mode": "fast"}

    shapes = {"a": {0: Dim("n")}, "b": [None]}, Dim.DYNAMIC, None, None, None
    compiled = kilnrt.compile(
        torch.export.export(Model(), *arguments(3, 4), dynamic_shapes=shapes), device=device
    )
    args, kwargs = arguments(5, 7)
    got, want = compiled(*args, **kwargs), Model()(*args, **kwargs)
    assert_close(got["total"], want["total"])
    assert got["rest"] == want["rest"]
    with pytest.raises(kilnrt.InputError, match="scale"):
        compiled(*args, **kwargs | {"scale": 2.0})


def test_every_size_in_a_declared_range(device):
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(2, 2, 3, 2, 1)).eval()
    shapes = kilnrt.Input(min_shape=(1, 1, 4, 8), opt_shape=(2, 1, 32, 32), max_shape=(2, 1, 40, 40))
    compiled = kilnrt.compile(model, [shapes], device=device, require_full_compilation=True)
    for height in 4, 9, 10, 11, 40:
        x = randn(1, 1, height, 48 - max(height, 8))
        assert_close(compiled(copies_on(device, x)), model(x))
    with pytest.raises(kilnrt.InputError, match="<= 2"):
        compiled(copies_on(device, randn(3, 1, 8, 8)))


def test_derived_sizes(device):
    half = Dim("half", min=1, max=9)
    compiled = assert_matches_eager(
        lambda x, y: x[1::2] + y,
        randn(7),
        randn(3),
        device=device,
        dynamic=({0: 2 * half + 1}, {0: half}),
        more=[(randn(3), randn(1)), (randn(19), randn(9))],
    )
    with pytest.raises(kilnrt.InputError):
        compiled(*copies_on(device, (randn(8), randn(3))))


def test_every_unsupported_node_is_listed_with_its_line():
    class Model(nn.Module):
        def forward(self, x):
            spectrum = torch.linalg.svdvals(x).abs()
            return torch.linalg.eigvalsh(x @ x.T).relu(), spectrum

    with pytest.raises(kilnrt.UnsupportedError) as caught:
        kilnrt.compile(Model(), [randn(3, 4)], require_full_compilation=True)
    for part in ("linalg_svdvals", "linalg_eigvalsh", "test_control_flow.py", "spectrum = torch.linalg"):
        assert part in str(caught.value)
    assert "aten.relu" not in str(caught.value)
