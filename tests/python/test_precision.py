"""A float32 model compiled with precision="float16" or "bfloat16"."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import kilnrt
from harness import Call, copies_on, torch_device

# A few roundings to the half type, relative to the largest result.
ERROR = {"float16": 4e-3, "bfloat16": 3e-2}
precisions = pytest.mark.parametrize("precision", ERROR)


def relative_error(model, inputs, precision, device):
    want = model(*inputs)
    inputs, model = copies_on(device, inputs), copy.deepcopy(model).to(torch_device(device))
    got = kilnrt.compile(model, inputs, device=device, precision=precision, require_full_compilation=True)(
        *inputs
    )
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    return ((got.cpu() - want).abs().max() / want.abs().max()).item()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3)
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.head = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        x = self.stem(x)
        y = self.body(x)
        y[:, :2] *= 2
        y += x
        return self.head(F.max_pool2d(y, 2).flatten(2).mT)


@precisions
def test_products_run_in_the_half_type(precision, device):
    error = relative_error(Residual().eval(), [randn(2, 3, 10, 10)], precision, device)
    assert ERROR[precision] / 100 < error < ERROR[precision]


@precisions
def test_norms_and_reductions_stay_in_float32(precision, device):
    def model(x, w):
        y = x @ w
        return y * y.pow(2).mean(-1, keepdim=True).rsqrt() + y.abs().sum() * 1e-6 + F.layer_norm(y, [64])

    assert (
        relative_error(Call(model), [randn(8, 16) * 300, randn(16, 64)], precision, device) < ERROR[precision]
    )


@precisions
def test_lowest_float32_still_masks(precision, device):
    def model(q, hidden):
        mask = hidden * torch.finfo(torch.float32).min
        scores = q @ q.mT
        by_hand = (scores + mask).softmax(-1) + scores.masked_fill(hidden, -1e30).softmax(-1)
        return by_hand @ q + F.scaled_dot_product_attention(q, q, q, mask)

    hidden = torch.ones(6, 6, dtype=torch.bool).triu(1)
    assert relative_error(Call(model), [randn(1, 2, 6, 8) / 2, hidden], precision, device) < ERROR[precision]


@precisions
def test_a_model_without_products_is_unchanged(precision, device):
    assert (
        relative_error(Call(lambda x: (x * 3).relu().view(-1) + 1), [randn(3, 4)], precision, device) < 1e-6
    )
