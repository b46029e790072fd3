"""Transposed, grouped and Winograd convolutions, at sizes where strips, panels and vectors end unevenly."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim

from harness import assert_matches_eager


def channel_of(z):
    return z[0].flatten(1)[:, 0].view(-1, *[1] * (z.dim() - 2))


# Each is fused in its own way: not at all, in registers, as a program, as a norm, and into a concatenation.
EPILOGUES = [
    lambda y, _: y,
    lambda y, z: (y + z).relu(),
    lambda y, z: y.tanh() * z,
    lambda y, z: (y * channel_of(z) + channel_of(z.flip(1)) + z).clamp(-1, 2),
    lambda y, z: torch.cat([z, y], 1),
]


class SideBySide(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs, others):
        return [
            EPILOGUES[i % len(EPILOGUES)](f(x), z)
            for i, (f, x, z) in enumerate(zip(self.layers, inputs, others, strict=True))
        ]


def draw_layer(draw, transposed):
    rank, groups = draw.choice([1, 2, 2, 3]), draw.choice([1, 1, 2, 3, 19] if transposed else [2, 3, 19, 32])
    inputs, outputs = (groups * draw.choice([1, 1, 2, 3, 4, 8, 12, 70 // groups]) for _ in range(2))
    kernel, stride, dilation = (
        [draw.choice(c) for _ in range(rank)] for c in ([1, 2, 3, 3, 5], [1, 2, 3], [1, 1, 2])
    )
    padding = [draw.randint(0, k) for k in kernel]
    options = {"output_padding": [draw.randrange(s) for s in stride]} if transposed else {}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    layer = kind(
        inputs,
        outputs,
        kernel,
        stride,
        padding,
        groups=groups,
        dilation=dilation,
        bias=draw.random() < 0.7,
        **options,
    )
    size = [draw.randint(11, [1300, 30, 12][rank - 1]) for _ in range(rank)]
    return layer, torch.randn(draw.randint(1, 2), inputs, *size)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 48), (torch.bfloat16, 8)])
def test_random_convolutions(transposed, dtype, count):
    draw = random.Random(count)
    torch.manual_seed(0)
    layers, inputs = zip(*(draw_layer(draw, transposed) for _ in range(count)), strict=True)
    if dtype == torch.bfloat16:
        # On some processors eager rounds each partial sum. Those of small whole numbers are exact.
        for tensor in (*inputs, *SideBySide(layers).parameters()):
            tensor.sign_()
    others = [torch.randn_like(layer(x)).to(dtype) for layer, x in zip(layers, inputs, strict=True)]
    assert_matches_eager(SideBySide(layers).to(dtype), [x.to(dtype) for x in inputs], others, device="cpu")


def test_winograd_with_few_tiles_and_with_many():
    torch.manual_seed(0)
    sizes = [
        (16, 16, 7),
        (150, 70, 9),
        (259, 17, 14),
        (17, 83, 25),
        (140, 130, 24),
        (150, 70, 9),
        (17, 83, 25),
    ]
    layers = [nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.BatchNorm2d(o)).eval() for i, o, _ in sizes]
    for _, norm in layers:
        norm.running_mean.normal_(), norm.running_var.uniform_(1, 2)
    inputs = [torch.randn(1, i, side, side + 1) for i, _, side in sizes]
    inputs[1][0, 3, 4, 4] = inputs[3][0, 3, 4, 4] = torch.inf
    others = [torch.randn(1, o, side, side + 1) for _, o, side in sizes]
    assert_matches_eager(SideBySide(layers), inputs, others, device="cpu")


@pytest.mark.parametrize("groups", [1, 4])
def test_transposed_with_given_weights_at_any_size(groups):
    def convolve(x, weight):
        return nn.functional.conv_transpose2d(x, weight, stride=2, padding=1, groups=groups)

    weight, sizes = torch.randn(8, 3, 4, 4), {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    more = [(torch.randn(1, 8, *size), weight) for size in ((2, 2), (3, 700))]
    assert_matches_eager(
        convolve, torch.randn(1, 8, 5, 9), weight, device="cpu", dynamic=(sizes, None), more=more
    )


@pytest.mark.parametrize("groups", [1, 4])
def test_transposed_multiplies_no_infinity_by_a_gap(groups):
    layer, x = nn.ConvTranspose2d(8, 8, 3, 2, groups=groups), torch.rand(1, 8, 9, 9) + 1
    with torch.no_grad():
        layer.weight.abs_()[0, 0, 2, 2] = x[0, 5, 3, 3] = torch.inf
    assert_matches_eager(layer, x, device="cpu")
