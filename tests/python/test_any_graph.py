"""torch.compile gives eager's result for whatever graph Dynamo hands over, and says so if PyTorch ran it."""

import copy
import warnings

import pytest
import torch
from torch import nn, randn, tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import kilnrt
from harness import assert_close, torch_device
from kilnrt.dynamo_backend import backend

graph_break = torch._dynamo.graph_break


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def fallbacks(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught if warning.category is kilnrt.FallbackWarning]


def check(model, calls, reason=None, **options):
    """The copies of each call's arguments share memory as the arguments do."""
    fast = torch.compile(model, backend=backend, **options)

    def work():
        for arguments in calls:
            ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
            assert_close((fast(*ours), ours), (model(*theirs), theirs))

    said = fallbacks(work)
    assert len(said) == (reason is not None), said
    assert all(reason in message for message in said), said


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def constants_in_cond(x):
    return torch.cond(x.sum() > 0, lambda x: x + tensor([1.0, 2, 3, 4]), lambda x: x - tensor(2.0), (x,))


def cond_in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return constants_in_cond(x) @ x.T


def gradient_in_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.func.grad(lambda x: x.sin().sum())(x)


def write_through_data(x):
    x.data.mul_(0.5)
    return x + 1


def assign_to_data(x):
    x.data = x * 2
    return x + 1


def view_and_base(x):
    table = x * 2
    row = table[1]
    graph_break()
    row.add_(5)
    return table.sum(0) + row


def expanded_across_break(x):
    wide = (x[0] * 2).expand(3, -1)
    graph_break()
    wide[0].add_(1)
    return wide + 0


def gaps_across_break(x):
    part = (x * 2)[:, :2]
    graph_break()
    part.contiguous().add_(1)
    return part + 0


def dropout_across_break(x):
    y = x * 2
    row = nn.functional.dropout(y, training=False)[1]
    graph_break()
    row.add_(1)
    return y + 0


def in_inference_mode(x):
    with torch.inference_mode():
        return x.sin()


def flex(x):
    heads = x.repeat(2, 4)[None, None]
    return flex_attention(heads.sin(), heads, heads, lambda score, b, h, q, k: score + (q - k) / 8).cos()


# With the reason to fall back, if there is one.
MODELS = {
    "vmap": (lambda x: torch.vmap(lambda row: row.dot(row).sin())(x) + 1, None),
    "constants_in_cond": (constants_in_cond, None),
    "cond_in_autocast": (cond_in_autocast, None),
    "autograd_function": (lambda x: Sine.apply(x) + 1, None),
    "checkpoint": (lambda x: checkpoint(torch.sin, x, use_reentrant=False), None),
    "write_through_data": (write_through_data, None),
    "gaps_across_break": (gaps_across_break, None),
    "inference_mode": (in_inference_mode, None),
    "other_results": (lambda x: (x.shape, None, {"sum": x.sum()}, x.numel() / 2), None),
    "flex_attention": (flex, None),
    "unsigned": (lambda x: (x.abs() * 9).to(torch.uint64).float().sin(), None),
    "complex": (lambda x: (x.sin() * 2j).conj().abs(), None),
    "complex_without_converter": (lambda x: (x.sin() * 2j).atan().abs(), "complex"),
    "gradient": (gradient_in_autocast, "cannot export"),
    "assign_to_data": (assign_to_data, "other memory"),
    "view_and_base": (view_and_base, "shares memory"),
    "dropout_across_break": (dropout_across_break, "shares memory"),
    "expanded_across_break": (expanded_across_break, "elements with one address"),
}


@pytest.mark.parametrize(("model", "reason"), MODELS.values(), ids=MODELS)
def test_any_graph(model, reason):
    x = randn(3, 4)
    check(model, [(x,), (-x,)], reason)
    assert not torch.is_autocast_enabled("cpu")
    assert not torch._C._are_functorch_transforms_active()


def test_recompiling_does_not_warn_again():
    check(assign_to_data, [(randn(n),) for n in (2, 3, 4, 1)], "other memory")


def test_inputs_that_share_memory_only_in_a_later_call(device):
    def model(x, y):
        return x.add_(1) * y

    table = randn(6, 4, device=torch_device(device))
    apart, overlapping = (table[:3], table[3:]), (table[:3], table[2:5])
    check(model, [apart, overlapping, apart, overlapping], "shares memory", options={"device": device})


@pytest.mark.parametrize("freeze", [None, True])
def test_an_input_that_shares_memory_with_a_weight(freeze):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.arange(6.0))

        def forward(self, x):
            return x.add_(1) * self.table.sum()

    ours, theirs = Model(), Model()
    fast = torch.compile(ours, backend=backend, options={"freeze_weights": freeze})

    def work():
        for argument in (lambda _: torch.ones(3), lambda model: model.table[2:5], lambda _: torch.ones(3)):
            assert_close((fast(argument(ours)), ours.table), (theirs(argument(theirs)), theirs.table))

    assert ["shares memory" in message for message in fallbacks(work)] == [True]


def test_a_storage_offset_that_dynamo_does_not_guard():
    table = randn(8)
    calls = [(table[:4],), (table[1:5],), (table[:4],)]
    check(lambda x: x.as_strided((2,), (1,), 2) + 1, calls)


def test_a_tensor_that_the_graph_holds():
    total = torch.zeros(3)
    torch._dynamo.mark_static_address(total, guard=True)
    fast = torch.compile(
        lambda x: total.add_(x) * 2, backend=backend, options={"require_full_compilation": True}
    )
    for start in (0.0, 5.0):
        total.fill_(start)
        assert_close(
            (fast(torch.ones(3)), total), (torch.full((3,), 2 * start + 2), torch.full((3,), start + 1))
        )


@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data():
    calls = [(tensor(values),) for values in ([1.0, 2, -1], [1.0, -2, -1], [-1.0, -1, -1])]
    check(lambda x: (x[x > 0] * 2, x.sum().item() * 2, (x > 0).nonzero()), calls)


def test_arithmetic_on_a_dynamic_size():
    def model(x):
        n = x.shape[0]
        return x * (n ^ 1) + (n & 3) + (1 << n) + (n >> 1)

    check(model, [(randn(n, 3),) for n in (6, 9, 4)], dynamic=True)


def test_subclasses():
    class Shifted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result + 1 if function is torch.sin else result

    fast, x = torch.compile(lambda x: torch.sin(x) * 2, backend=backend), randn(3)
    assert_close(fast(x.as_subclass(Shifted)).as_subclass(torch.Tensor), (x.sin() + 1) * 2)
    pair = fast(TwoTensor(x, -x))
    assert_close((pair.a, pair.b), (x.sin() * 2, -x.sin() * 2))


def test_a_gradient_that_was_asked_for_survives_a_graph_break():
    def model(x):
        y = Sine.apply(x) + 1
        graph_break()
        return y * 2

    x = randn(3, requires_grad=True)
    with torch.enable_grad(), pytest.warns(kilnrt.FallbackWarning, match="needs a gradient"):
        torch.compile(model, backend=backend)(x).sum().backward()
    assert_close(x.grad, torch.full((3,), 6.0))


def test_a_graph_that_turns_gradients_off():
    def model(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        torch.compile(model, backend=backend)(randn(3))
        assert not torch.is_grad_enabled()


def test_errors_stay_errors():
    fast = torch.compile(lambda x, index: x[index] + 1, backend=backend)
    with pytest.raises(kilnrt.InputError, match="index"):
        fast(randn(3), tensor([7]))
    with pytest.raises(kilnrt.Error, match="float8"):
        torch.compile(lambda x: x + 1, backend=backend, options={"precision": "float8"})(randn(3))
    with pytest.raises(kilnrt.UnsupportedError, match="other memory"):
        torch.compile(assign_to_data, backend=backend, options={"require_full_compilation": True})(randn(3))


@pytest.mark.parametrize(
    "function", [lambda x: 2**x, lambda x: nn.functional.pad(x, (1, 1, 1, 1), "reflect")], ids=["pow", "pad"]
)
@pytest.mark.parametrize(
    "effect",
    [lambda x: x, lambda x: x.add_(1), lambda x: x + torch.rand_like(x).floor()],
    ids=["none", "write", "draw"],
)
def test_mistraced_strides_do_not_cross_a_graph_break(function, effect):
    def model(x):
        y = function(effect(x))
        graph_break()
        y.flatten().add_(1)
        return y

    check(model, [(randn(n, 4, 5, 6).contiguous(memory_format=torch.channels_last),) for n in (2, 3, 4)])


def test_nor_do_those_of_a_graph_that_partly_falls_back():
    def model(x):
        y, values = 2**x, torch.linalg.svdvals(x[0, 0])
        graph_break()
        y.flatten().add_(1)
        return y, values

    check(model, [(randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last),)], "svd")


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.add_(1)], ids=["shape", "values"])
def test_a_build_leaves_a_transposed_input_alone(change):
    def model(x):
        return change(x) * 2

    x = randn(3, 4).t()
    y = x.clone()
    assert_close((torch.compile(model, backend=backend)(x), x), (model(y), y))
