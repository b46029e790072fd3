"""Converters written in Python."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import kilnrt
from custom_ops import custom
from harness import Call, assert_close, assert_matches_eager


def test_arguments_arrive_as_in_the_schema(device):
    seen = []

    def convert(net, xs, bias, axes, gain, *, name, dtype):
        seen.append((len(xs), xs[0].dtype, xs[0].shape, bias, axes, gain, name, dtype))
        return net.cast(net.reduce("add", xs[0] * gain, axes), dtype), 1 - xs[1]

    def eager(xs, bias, axes, gain=2.5, *, name="n", dtype):
        return (xs[0] * gain).sum(axes, keepdim=True).to(dtype), 1 - xs[1]

    schema = '(Tensor[] xs, Tensor? bias, int[] axes, float gain=2.5, *, str name="n", ScalarType dtype)'
    op = custom(f"{schema} -> (Tensor, Tensor)", eager, convert)
    assert_matches_eager(
        lambda *xs: op(xs, None, [1], dtype=torch.half), randn(2, 3), randn(4), device=device
    )
    assert seen[0] == (2, torch.float32, (2, 3), None, [1], 2.5, "n", torch.half)


def test_dynamic_sizes_and_fusion(device):
    def eager(x):
        half = x.shape[0] // 2
        return x[:half].exp() / x.shape[0]

    def convert(net, x):
        return net.exp(net.slice(x, 0, 0, x.shape[0] // 2)) / x.shape[0]

    op = custom("(Tensor x) -> Tensor", eager, convert)
    dynamic = ({0: torch.export.Dim.DYNAMIC},)
    fast = assert_matches_eager(
        lambda x: op(x.sin()) + 1, randn(8), dynamic=dynamic, more=[(randn(13),)], device=device
    )
    assert len(fast.steps) == 1


def attend(net, x):
    heads = net.unsqueeze(net.unsqueeze(x, 0), 0)
    return net.squeeze(net.squeeze(net.attention(heads, heads, heads, 0.5, True), 0), 0)


def convolve(net, x):
    weight = net.reshape(net.slice(x, 1, 0, 2), [1, 3, 2])
    return net.convolve(net.unsqueeze(x, 0), weight, None, [5], [2], [1], [1], [1])


INDEX = torch.tensor([2, 0])

# For x of shape (3, 4): in PyTorch, and with the builder.
PAIRS = {
    "select": (
        lambda x: torch.where(x > 0, 2**x, -torch.inf),
        lambda n, x: n.select(x > 0, 2**x, -torch.inf),
    ),
    "sources": (
        lambda x: x * 0 + torch.arange(4, device=x.device) + 2,
        lambda n, x: n.cast(n.iota(4) + n.positions([1, 4], 1) * 0, x.dtype) + n.full(2, x.dtype, x.shape),
    ),
    "movement": (
        lambda x: F.pad(torch.cat([x, x]).t(), (1, 0), value=7),
        lambda n, x: n.pad(n.transpose(n.concat([x, x], 0), 0, 1), [0, 1], [0, 0], 7),
    ),
    "take": (lambda x: x[:, [2, 0]], lambda n, x: n.take(x, 1, n.constant(INDEX))),
    "scatter": (
        lambda x: x.index_add(0, torch.tensor([2, 0], device=x.device), x[[2, 0]]),
        lambda n, x: n.scatter(x, [n.constant(INDEX)], n.gather(x, [n.constant(INDEX.numpy())]), "add"),
    ),
    "sort": (lambda x: x.topk(2)[0], lambda n, x: n.take_along(x, 1, n.sort_positions(x, 1, True, 2))),
    "rows": (
        lambda x: F.layer_norm(x.cumsum(1), [4]).log_softmax(0) - x.mean(),
        lambda n, x: (
            n.softmax(n.normalize(n.scan("add", x, 1), [1], 1e-5, True), 0, True) - n.mean(x, [0, 1])
        ),
    ),
    "pool": (lambda x: F.max_pool1d(x, 2), lambda n, x: n.pool("max", x, [2], [2], [2], [0], [1])),
    "matmul": (lambda x: x @ x.t(), lambda n, x: x @ n.permute(x, [1, 0])),
    "convolve": (lambda x: F.conv1d(x[None], x[None, :, :2], padding=1), convolve),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), attend),
}


@pytest.mark.parametrize("name", PAIRS)
def test_builder_functions(name, device):
    assert_matches_eager(custom("(Tensor x) -> Tensor", *PAIRS[name]), randn(3, 4), device=device)


def declines(net, x):
    raise kilnrt.UnsupportedError("only on Tuesdays")


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (declines, "only on Tuesdays"),
        (lambda net, x: 1 / 0, "ZeroDivisionError"),
        (lambda net, x: net.exponential(x), "exponential: the layer builder has no such function"),
        (lambda net, x: net.reshape(x, 3), "reshape: argument 2 must be a list"),
        (lambda net, x: net.exp(x, x), "takes 1 arguments"),
        (lambda net, x: net.permute(x, [5]), "permute"),
        (lambda net, x: net.cast(x, torch.int32) * 0.5, "truncated"),
        (lambda net, x: x + randn(3), "net.constant"),
        (lambda net, x: x if x > 0 else -x, "known only at run time"),
        (lambda net, x: net.cast(x, torch.half), "float16"),
        (lambda net, x: net.unsqueeze(x, 0), r"\[1, 3\]"),
        (lambda net, x: None, "returned nothing"),
    ],
)
def test_a_converter_that_fails_leaves_the_node_to_pytorch(convert, message):
    model, x = Call(custom("(Tensor x) -> Tensor", lambda x: x + 1, convert)), randn(3)
    with pytest.warns(kilnrt.FallbackWarning, match=message):
        assert_close(kilnrt.compile(model, [x])(x), x + 1)


def test_values_cannot_outlive_their_node():
    kept = []

    def convert(net, x):
        kept.append(x)
        return kept[0] + x

    op = custom("(Tensor x) -> Tensor", lambda x: x + x, convert)
    with pytest.raises(kilnrt.UnsupportedError, match="only until the converter returns"):
        kilnrt.compile(Call(lambda x: op(op(x))), [randn(3)], require_full_compilation=True)
