"""Small valid models of the kinds that PyTorch compilers are known to get wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import kilnrt
from harness import Call, assert_matches_eager, copies_on


def check(model, calls, device, dynamic=None):
    """The first of `calls` is the example."""
    assert_matches_eager(model, *calls[0], more=calls[1:], dynamic=dynamic, device=device)


def test_cat_skips_an_empty_vector_but_takes_its_type(device):
    def model(nothing, rows):
        return torch.cat((nothing, rows, -rows), dim=-2) * 4096.0

    check(model, [(torch.empty(0), (randn(2, 3, 5) * 50).half()) for _ in range(2)], device)


def test_stack_around_a_dynamic_axis(device):
    def model(a, b):
        return torch.stack((a, b, a - b), dim=0), torch.stack((b, a), dim=-1)

    width = {1: Dim("width", min=1, max=32)}
    check(model, [(randn(4, n), randn(4, n)) for n in (5, 1, 4, 32)], device, (width, width))


def test_expand_adds_leading_axes(device):
    def model(column, row):
        return column.expand(2, 3, -1, 5).sum(dim=1) + row

    check(model, [(randn(4, 1), randn(5)) for _ in range(2)], device)


def test_where_with_rank_0_operands(device):
    def model(x, otherwise, switch):
        return torch.where(x > 0, x, otherwise), torch.where(switch, x[0], x)

    check(model, [(randn(3, 2, 4), randn(()), tensor(on)) for on in (True, False)], device)


def test_masked_fill_gives_the_scalar_the_tensors_type(device):
    def model(reals, counts, hidden):
        return reals.masked_fill(hidden, 7), counts.masked_fill(hidden, -3.0)

    counts = torch.randint(2**25, 2**26, (2, 3, 4), dtype=torch.int32)
    masks = tensor([[True, False, True], [False] * 3, [True] * 3])
    check(model, [(randn(2, 3, 4), counts, mask[:, None]) for mask in masks], device)


def test_inverse_hyperbolics_neither_overflow_nor_cancel(device):
    large = torch.logspace(-3, 33, 16)
    check(lambda x: (x.asinh(), (x.abs() + 1).acosh()), [(randn(32),), (torch.cat((large, -large)),)], device)


def test_average_of_a_window_cut_short_by_ceil_mode(device):
    def model(x):
        paddings = (0, True), (1, True), (1, False)
        return [F.avg_pool2d(x, 4, 3, padding, True, counted) for padding, counted in paddings]

    check(model, [(randn(1, 2, 9, 12) + 3,), (torch.ones(1, 2, 9, 12),)], device)


def test_adaptive_pooling_to_a_larger_size(device):
    def model(x):
        return [F.adaptive_avg_pool2d(x, size) for size in ((5, 4), (3, 11))]

    check(model, [(randn(2, 3, 2, 7),) for _ in range(2)], device)


def test_a_mask_selects_some_none_or_all_rows(device):
    def model(boxes, scores):
        kept = boxes[scores >= 0]
        return kept * 0.5, kept.sum(dim=0)

    scores = tensor([[1, -1, 0, -2, 3], [-1] * 5, [1] * 5, [-1, -1, -1, 2, -1]]).float()
    check(model, [(randn(5, 4), row) for row in scores], device)


def test_index_add_with_repeats_and_dynamic_sizes(device):
    def model(bins, which, amounts):
        return bins.tanh().index_add(0, which, amounts)

    calls = [(randn(n, 3), torch.randint(n, (k,)), randn(k, 3)) for n, k in ((4, 9), (1, 40), (10, 1))]
    slots, updates = {0: Dim("slots", min=1, max=10)}, {0: Dim("updates", min=1, max=40)}
    check(model, calls, device, (slots, updates, updates))


def test_slice_from_a_negative_symbolic_start(device):
    class Tail(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(randn(20, 3))

        def forward(self, x):
            return x * self.table[-x.shape[0] :]

    check(Tail(), [(randn(n, 3),) for n in (6, 2, 16)], device, ({0: Dim("rows", min=2, max=16)},))


def test_cumsum_widens_its_result(device):
    def model(sizes):
        odd = sizes % 2 == 1
        return sizes.cumsum(1), odd.cumsum(1), odd.cumsum(0, dtype=torch.float16)

    ranges = (0, 9), (2**30, 2**31 - 1)
    check(model, [(torch.randint(*bounds, (3, 6), dtype=torch.int32),) for bounds in ranges], device)


def test_a_copy_is_taken_before_its_source_changes(device):
    def model(previous, current, step):
        previous.copy_(current[...])
        current.mul_(step)
        return current - previous

    check(model, [(randn(2, 5), randn(2, 5), torch.rand(5) + 2) for _ in range(2)], device)


def test_attention_with_a_padding_mask_gives_zeros_for_an_empty_sequence(device):
    def model(q, k, v, lengths):
        present = torch.arange(k.shape[2], device=k.device) < lengths[:, None]
        return F.scaled_dot_product_attention(q, k, v, present[:, None, None, :])

    check(model, [(*randn(3, 2, 2, 6, 16), lengths) for lengths in tensor([[6, 4], [1, 5], [0, 3]])], device)


def test_half_layer_norm_whose_squares_overflow_half(device):
    norm = nn.LayerNorm(48)
    norm.weight.uniform_(0.5, 1.5)
    norm.bias.uniform_(-0.5, 0.5)
    check(norm.half(), [((randn(3, 48) * spread).half(),) for spread in (1, 900, 9000)], device)


@pytest.mark.emulated
def test_a_half_scatter_accumulates_in_float32(device):
    # Added one by one in float16, the total would stop at 2048.
    x, ones = copies_on(device, (torch.full((3,), 2040.0).half(), torch.ones(40).half()))
    places = torch.ones_like(ones, dtype=torch.int64)
    fast = kilnrt.compile(Call(lambda x, i, y: x.index_add(0, i, y)), [x, places, ones], device=device)
    assert fast(x, places, ones).tolist() == [2040, 2080, 2040]


class ScaledConvolution(torch.nn.Conv2d):
    def forward(self, x):
        return super().forward(x) * self.bias.view(1, -1, 1, 1) + self.bias.flip(0).view(1, -1, 1, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_scale_of_the_convolutions_own_type_folds(dtype, device):
    model, x = ScaledConvolution(8, 8, 1).to(dtype), torch.randn(2, 8, 3, 3, dtype=dtype)
    assert len(assert_matches_eager(model, x, device=device).steps) <= 3


def test_a_negative_bound_in_uint8_is_left_to_pytorch(device):
    # It wraps around in PyTorch 2.11, and not in 2.16.
    model, x = Call(lambda x: (x + 1).clamp(-1, 2)), copies_on(device, torch.arange(5, dtype=torch.uint8))
    with pytest.raises(kilnrt.UnsupportedError, match="negative bound"):
        kilnrt.compile(model, [x], device=device, require_full_compilation=True)
    with pytest.warns(UserWarning, match="clamp"):
        assert torch.equal(kilnrt.compile(model, [x], device=device)(x), model(x))


def test_the_mode_of_a_long_row_points_at_its_value(device):
    # Which occurrence eager names depends on its device and its sorting algorithm.
    x = copies_on(device, torch.randint(9, (4, 3000)))
    values, indices = kilnrt.compile(Call(lambda x: tuple(x.mode(1, keepdim=True))), [x], device=device)(x)
    assert torch.equal(values.cpu(), x.cpu().mode(1, keepdim=True).values)
    assert torch.equal(x.gather(1, indices), values)
