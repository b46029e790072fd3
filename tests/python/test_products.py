"""Products, convolutions, attention and pooling at sizes where a back end's fast paths begin and end."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from harness import Case, cases

pytestmark = pytest.mark.heavy
NAN, INF = float("nan"), float("inf")


class Then(nn.Module):
    """`finish(layer(x), x)`."""

    def __init__(self, layer, finish):
        super().__init__()
        self.layer, self.finish = layer, finish

    def forward(self, x):
        return self.finish(self.layer(x), x)


class Prefix(nn.Module):
    """Multiplies by as many rows of its weight as the input has columns."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 7))

    def forward(self, x):
        return x @ self.weight[: x.shape[1]]


def spoiled(x, *values):
    x = x.clone()
    for i, value in enumerate(values):
        x.view(-1)[(i + 1) * x.numel() // (len(values) + 1) + i] = value
    return x


def image(*shape):
    return torch.randn(shape)


LAYERS = {
    "3x3": lambda: nn.Conv2d(20, 20, 3, padding=1),
    "1x1": lambda: nn.Conv2d(20, 20, 1),
    "depthwise": lambda: nn.Conv2d(20, 20, 5, padding=2, groups=20),
    "narrow_groups": lambda: nn.Conv2d(20, 20, 3, padding=1, groups=5),
    "linear": lambda: nn.Linear(23, 23),
}
EPILOGUES = {
    "residual_relu6": lambda y, x: F.relu6(y + x),
    "gelu": lambda y, x: F.gelu(y + x),
    "two_results": lambda y, x: (y.relu(), y * x),
    "into_cat": lambda y, x: torch.cat([x, y.relu()], 1),
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("layer", LAYERS)
def test_epilogues(layer, epilogue, device):
    x = image(2, 20, 9, 23)
    if layer != "linear":
        x = x.contiguous(memory_format=torch.channels_last)
    Case("", Then(LAYERS[layer](), EPILOGUES[epilogue]), x).check(device)


@pytest.mark.parametrize("layer", LAYERS)
def test_nan_and_infinity_pass_through_relu_on_the_cpu(layer):
    x = image(1, 20, 15, 23)
    model = Then(LAYERS[layer](), lambda y, _: y.relu())
    Case("", model, x, more=[(spoiled(x, NAN, INF),), (x,)]).check("cpu")


ANY_IMAGE = ({0: Dim("n", max=9), 2: Dim("h", min=3, max=99), 3: Dim("w", min=3, max=99)},)


@cases(
    Case(
        "dynamic_3x3",
        nn.Conv2d(33, 150, 3, padding=1),
        image(2, 33, 30, 31),
        dynamic=ANY_IMAGE,
        more=[(image(1, 33, 3, 4),)],
    ),
    Case("wide_padding", nn.Conv2d(16, 17, 3, padding=(3, 0)), image(1, 16, 11, 130)),
    Case("wide_groups", nn.Conv2d(10, 140, 3, 2, 2, dilation=2, groups=2), image(2, 10, 9, 9)),
    Case("deep_window", nn.Conv2d(530, 8, (2, 1)), image(1, 530, 4, 3)),
    Case("depthwise_1d", nn.Conv1d(70, 70, 4, padding=3, groups=70), image(2, 70, 50)),
    Case("depthwise_3d", nn.Conv3d(18, 18, 3, (1, 2, 2), 1, groups=18), image(2, 18, 4, 7, 33)),
    Case("depthwise_dilated", nn.Conv2d(5, 5, 3, 1, 2, dilation=2, groups=5), image(1, 5, 8, 30)),
    Case("depthwise_half", nn.Conv2d(70, 70, 7, 2, 3, groups=70).half(), image(1, 70, 9, 40).half()),
    Case("transposed", nn.ConvTranspose2d(6, 10, 3, 2, 2, 1, groups=2, dilation=2), image(2, 6, 5, 7)),
    Case("transposed_bfloat16", nn.ConvTranspose1d(6, 4, 4, 3, 1, 2).bfloat16(), image(2, 6, 9).bfloat16()),
    Case("given_filters", lambda x, w: F.conv2d(x, w, groups=2), image(1, 4, 7, 7), image(6, 2, 3, 3)),
    Case(
        "sliced_weight",
        Prefix(),
        image(3, 9),
        dynamic=({1: Dim("k", max=30)},),
        more=[(image(3, 20),), (image(3, 9),)],
    ),
    Case("sliced_rows", lambda x: x[:, 1:-1] @ x[0].T, image(3, 70, 9)),
    Case("transposed_operands", lambda a, b: a.mT @ b.mT, image(2, 600, 19) / 8, image(2, 70, 600) / 8),
)
def test_shapes(case, device):
    case.check(device)


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


QUERIES, KEYS, VALUES = image(2, 4, 70, 24), image(2, 2, 150, 24), image(2, 2, 150, 24)
TRIANGLE = torch.ones(70, 150, dtype=torch.bool).tril(5)


@cases(
    Case("triangle", attend, QUERIES, KEYS, VALUES, TRIANGLE, more=[(QUERIES, KEYS, VALUES, ~TRIANGLE)]),
    Case("blind_queries", attend, QUERIES, KEYS, VALUES, TRIANGLE.tril(-30)),
    Case(
        "padding",
        attend,
        QUERIES,
        KEYS,
        VALUES,
        torch.arange(150).view(1, 1, 1, -1) < torch.tensor([9, 140]).view(2, 1, 1, 1),
    ),
    Case("additive", attend, QUERIES, KEYS, VALUES, image(4, 70, 150).masked_fill(~TRIANGLE, -INF)),
    Case("one_query", attend, QUERIES[:, :, :1], KEYS, VALUES, TRIANGLE[40:41]),
)
def test_masked_attention(case, device):
    case.check(device)


def test_a_hidden_nan_spoils_attention_on_the_cpu_as_in_eager():
    values = VALUES.clone()
    values[0, 1, -1, 3] = NAN
    Case("", attend, QUERIES, KEYS, values, TRIANGLE).check("cpu")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "pool",
    [nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 1, 1), nn.AdaptiveAvgPool2d((13, 9))],
    ids=["max", "average", "adaptive"],
)
def test_large_pools(pool, channels_last, device):
    x = spoiled(image(2, 67, 67, 67), NAN, -INF)
    Case("", lambda x: pool(x.permute(0, 3, 1, 2) if channels_last else x), x).check(device)
