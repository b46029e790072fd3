"""The fusions that only a GPU gets: norms in pieces, and arithmetic that is repeated rather than stored."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

import kilnrt
from harness import Call, Case, assert_matches_eager, cases, torch_device
from test_fusion import rotary

pytestmark = pytest.mark.emulated


@pytest.fixture(autouse=True)
def only_gpus(device, monkeypatch):
    monkeypatch.setenv("KILNRT_DISABLE", "chain")  # at these sizes it would hide what fusion leaves apart
    if device == "cpu":
        pytest.skip("the CPU stores these values")


def channels_first(x):
    return x.movedim(-1, 1)


def group_norm(x):
    return F.silu(F.group_norm(channels_first(x), 2)).movedim(1, -1)


def instance_norm(x):
    return F.instance_norm(channels_first(x)).movedim(1, -1)


def with_value(x, index, value):
    x[index] = value
    return x


@cases(
    Case("groups", group_norm, randn(1, 96, 96, 8).half()),
    Case("odd_pixels", group_norm, randn(1, 107, 109, 6)),
    Case("volume", instance_norm, randn(1, 33, 32, 32, 2).bfloat16()),
    Case("one_axis", lambda x: F.layer_norm(x, x.shape[1:]), randn(2, 40001)),
    Case("infinity", group_norm, with_value(randn(1, 96, 96, 8).half(), (0, 0, 0, 0), torch.inf)),
    Case(
        "dynamic",
        group_norm,
        randn(2, 20, 30, 8).half(),
        dynamic=({0: Dim("n", max=8), 1: Dim("h", max=512), 2: Dim("w", max=512)},),
        more=[(randn(1, 2, 3, 8).half(),), (randn(1, 16, 32, 8).half(),)],
    ),
)
def test_a_long_norm_takes_two_passes_and_a_small_kernel(case, device):
    assert len(case.check(device).steps) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_long_norm_is_as_accurate_as_eager_on_hard_data(dtype, device):
    plain = randn(96, 96, 8)
    huge = 6e4 if dtype == torch.float16 else 4e18
    hard = [
        plain + 1000,
        with_value(plain.clone(), (0, 0), huge),
        plain + torch.arange(96)[:, None, None] * 50,
    ]
    x = torch.stack(hard).to(torch_device(device), dtype)
    model = Call(lambda x: F.group_norm(channels_first(x), 2))
    fast = kilnrt.compile(torch.export.export(model, (x,)), device=device)
    exact = model(x.double())
    ours, eager = (((y - exact) / (1 + exact.abs())).abs().amax((1, 2, 3)) for y in (fast(x), model(x)))
    assert (ours <= 2 * eager + torch.finfo(dtype).eps).all(), (ours, eager)


def normed(x, weight):
    return F.rms_norm(x, weight.shape, weight)


def rotate_pairs(x, weight, cos, sin):
    x = normed(x, weight)
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def joined_norms(finish):
    def model(x, weight, cos, sin):
        parts = normed(x[:, :2], weight), F.layer_norm(x[:, 2:], weight.shape)
        return finish(torch.cat(parts, 1), cos, sin)

    return model


def into_windows(x, weight):
    x = F.pad(F.layer_norm(x, weight.shape, weight), (0, 0, 0, 1, 0, 1), value=3)
    return x.view(2, 4, 2, 4, -1).transpose(1, 2).flatten(0, 3)


HEADS, WEIGHT, ANGLES = randn(5, 3, 32), randn(32), randn(5, 1, 32)
STREAMS = [randn(2, 5, 3, 32), WEIGHT, ANGLES.cos(), ANGLES.sin()]
ROTATION = [HEADS, WEIGHT, ANGLES.cos(), ANGLES.sin()]

# The name, the model, its inputs, and how many steps it takes.
AFTER_NORMS = [
    ("rotary_halves", lambda x, w, cos, sin: rotary(normed(x, w), cos, sin), ROTATION, 1),
    ("rotary_pairs", rotate_pairs, ROTATION, 1),
    ("rotary_pairs_in_half", rotate_pairs, [x.bfloat16() for x in ROTATION], 1),
    ("rotary_after_joining", joined_norms(rotary), STREAMS, 2),
    ("other_part", joined_norms(lambda x, cos, sin: x * cos + x.flip(1) * sin), STREAMS, 3),
    ("reversed", lambda x, w: (y := normed(x, w)) - y.flip(-1), [HEADS, WEIGHT], 1),
    (
        "next_row",
        lambda x, w: (y := normed(x, w)) - F.pad(y.flatten()[1:], (0, 1)).view_as(y),
        [HEADS, WEIGHT],
        2,
    ),
    ("padded_windows", into_windows, [randn(7, 7, 32), WEIGHT], 1),
    ("shifted_rows", lambda x, w: F.layer_norm(x, (32,), w).roll((1, 2), (0, 1)), [HEADS, WEIGHT], 1),
    ("shifted_columns", lambda x, w: F.pad(F.layer_norm(x, (32,), w), (3, -3)), [HEADS, WEIGHT], 1),
]


@pytest.mark.parametrize(
    ("model", "inputs", "steps"), [pytest.param(*row[1:], id=row[0]) for row in AFTER_NORMS]
)
def test_movement_after_a_norm(model, inputs, steps, device):
    fast = assert_matches_eager(model, *inputs, device=device)
    assert len(fast.steps) == steps, fast.describe("plan")


def hashed(ids):
    mixed = ids * 37 + 11
    return (mixed ^ mixed >> 3) & 63


def squared(x):
    return (y := x.sin()) * y


def read_before_a_change(table, x, ids):
    y = x.sin()
    x.copy_(x.flip(0))
    table.index_add_(0, ids, y * y)


# The name, what it does to a table, updates and indices, and how many steps it takes.
SCATTERS = [
    ("indices", lambda t, x, ids: t.scatter_add_(0, hashed(ids.view(8, 8)), x[:8]), 1),
    ("updates", lambda t, x, ids: t.index_add_(0, ids, squared(x)), 1),
    ("transposed_updates", lambda t, x, ids: t.index_copy_(0, ids[:8], squared(x[:8]).T), 1),
    ("indices_of_whole_rows", lambda t, x, ids: t.index_add_(0, hashed(ids), x), 2),
    (
        "updates_from_the_table",
        lambda t, x, ids: t.copy_((u := x.cumsum(1)).index_add(0, ids, squared(u))),
        3,
    ),
    ("updates_are_kept", lambda t, x, ids: t.index_add_(0, ids, x.sin_() * x), 3),
    ("source_changes_meanwhile", read_before_a_change, 3),
]


@pytest.mark.parametrize(("change", "steps"), [pytest.param(*row[1:], id=row[0]) for row in SCATTERS])
def test_work_before_a_scatter(change, steps, device):
    def model(*inputs):
        change(*inputs)

    fast = assert_matches_eager(model, randn(64, 8), randn(64, 8), torch.randperm(64), device=device)
    assert len(fast.steps) == steps, fast.describe("plan")


def test_bags_sum_rows_and_report_a_bad_index(device):
    def bags(table, ids, offsets):
        return F.embedding_bag(ids, table, padding_idx=2), F.embedding_bag(
            ids.flatten(), table, offsets, mode="sum"
        )

    inputs = randn(9, 16), torch.randint(9, (6, 20)), torch.tensor([0, 0, 7, 100])
    fast = assert_matches_eager(bags, *inputs, device=device)
    inputs[1][3, 11] = 9
    with pytest.raises(kilnrt.InputError, match="out of range"):
        fast(*(x.to(torch_device(device)) for x in inputs))
        fast.synchronize()


@cases(
    Case("three_channels", lambda x: x.permute(0, 3, 1, 2).contiguous(), randn(2, 8, 12, 3).half()),
    Case("with_an_addend", lambda x, y: x.mT + y, randn(3, 40, 7), randn(7, 40)),
)
def test_transposition_in_tiles(case, device, prefer):
    prefer("tiled")
    case.check(device)


def test_a_product_of_odd_depth(device):
    model = torch.nn.Sequential(torch.nn.Linear(13, 16), torch.nn.ReLU()).half()
    assert_matches_eager(model, with_value(randn(5, 13), (2, 0), torch.inf).half(), device=device)


def test_a_shuffle_of_pixels_is_an_epilogue(device):
    def shuffle(x, weight, skip):
        y = F.conv2d(channels_first(x), weight, padding=1, groups=32).movedim(1, -1)
        return y.unflatten(3, (2, 2, 8)).transpose(2, 3).reshape(skip.shape) + skip

    fast = assert_matches_eager(
        shuffle, randn(2, 3, 5, 32), randn(32, 1, 3, 3), randn(2, 6, 10, 8), device=device
    )
    assert fast.steps[-1].kind == "convolution"
