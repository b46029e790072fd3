"""A processor with bfloat16 instructions reads operands in pairs, which odd sizes, strides and offsets break.

The operands are small integers, so every sum is exact, and its one rounding must be eager's.
"""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kilnrt

CONVOLUTIONS = [F.conv1d, F.conv2d, F.conv3d]


def operand(rng, *sizes):
    """A larger tensor with its axes in any order, and the function that takes `sizes` out of it."""
    cuts = [slice(start := rng.choice([0, 0, 1, 2]), start + size) for size in sizes]
    order = rng.sample(range(len(sizes)), len(sizes)) if rng.random() < 0.5 else range(len(sizes))
    stored = torch.randint(-3, 4, [cuts[axis].stop + rng.choice([0, 0, 1]) for axis in order])
    back = [order.index(axis) for axis in range(len(sizes))]
    return stored.bfloat16(), lambda x: x.permute(back)[tuple(cuts)]


def matmul(rng):
    rows, depth, columns = rng.choice([1, 5, 50]), rng.choice([2, 7, 32, 1030]), rng.choice([1, 18, 70])
    left, right = rng.choice([([], []), ([3], []), ([], [2]), ([2, 3], [3]), ([2, 1], [2, 3])])
    a, b = operand(rng, *left, rows, depth), operand(rng, *right, columns, depth)
    return a, b, lambda a, b: a @ b.mT


def convolution(rng):
    rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3])
    inputs, outputs = rng.choice([1, 2, 3, 6, 120]), rng.choice([1, 16, 18, 70])
    x = operand(rng, rng.choice([1, 2]), groups * inputs, *(rng.randint(5, 8) for _ in range(rank)))
    filters = operand(rng, groups * outputs, inputs, *(rng.randint(1, 3) for _ in range(rank)))
    stride, padding, dilation = ([rng.randint(least, 2) for _ in range(rank)] for least in (1, 0, 1))
    return x, filters, lambda x, w: CONVOLUTIONS[rank - 1](x, w, None, stride, padding, dilation, groups)


class Products(nn.Module):
    """Every other right operand is a constant."""

    def __init__(self, products):
        super().__init__()
        self.products = products
        self.constants = nn.ParameterList(right for _, (right, _), _ in products[::2])

    def forward(self, lefts, rights):
        return [
            multiply(cut_left(lefts[i]), cut_right(rights[i // 2] if i % 2 else self.constants[i // 2]))
            for i, ((_, cut_left), (_, cut_right), multiply) in enumerate(self.products)
        ]


@pytest.mark.parametrize("draw", [matmul, convolution])
def test_any_layout_gives_the_exact_sums(draw):
    rng = random.Random(0)
    products = [draw(rng) for _ in range(60)]
    model = Products(products).eval()
    inputs = [left for (left, _), _, _ in products], [right for _, (right, _), _ in products[1::2]]
    got = kilnrt.compile(model, inputs, device="cpu", require_full_compilation=True)(*inputs)
    want = model.float()(*([x.float() for x in side] for side in inputs))
    torch.testing.assert_close(got, [y.bfloat16() for y in want], rtol=0, atol=0)
