"""What shares memory in eager PyTorch, and what depends on strides, which an engine does not have."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import kilnrt
from custom_ops import opaque
from harness import Call, Case, assert_close, assert_matches_eager, cases

# Of a 3x3 matrix. No schema says that the first group gives views; the second gives copies that look alike.
MAYBE_VIEWS = [
    lambda x: torch.einsum("ii->i", x),
    lambda x: torch.einsum("ji", x),
    lambda x: torch.einsum("...i->i...", x),
    lambda x: x.sum_to_size(3, 3),
    lambda x: torch.cartesian_prod(x[0]),
    lambda x: x.type_as(x),
    lambda x: F.dropout(x, training=False),
    lambda x: +x,
    lambda x: torch.meshgrid(x[0], x[1, :1], indexing="ij")[0],
    lambda x: torch.atleast_3d(x[0], x)[1],
    lambda x: torch.einsum("ii", x),
    lambda x: torch.einsum("ij->i", x[:, :1]),
    lambda x: x.sum_to_size(1, 3),
    lambda x: x[0, 0].sum_to_size(()),
    lambda x: torch.cat([x]),
    lambda x: F.pad(x, (0, 0)),
]


def write_through_each(x):
    bases = [x * 2 for _ in MAYBE_VIEWS]
    for base, view in zip(bases, MAYBE_VIEWS, strict=True):
        view(base).add_(10)
    return bases


def through_expand(x, row, column):
    bases = [x * 2 for _ in range(4)]
    wide = [base.expand(3, -1) for base in bases]
    wide[0][row, column] = 5.0
    wide[1].index_put_((row, column), x[:1], accumulate=True)
    wide[2][1].mul_(3)
    wide[3].fill_(7)
    return bases, [w + 1 for w in wide]


def through_windows(x):
    base = x * 2
    base.unfold(0, 3, 1)[1, 2] = 9.0
    base.unfold(0, 2, 2).mul_(3)
    return base


def powers(x):
    """Traced as channels-last, but laid out by rows."""
    return 2 ** x.contiguous(memory_format=torch.channels_last)


def own_strides(x):
    y = powers(x)
    return y.as_strided(y.shape[::-1], y.stride()[::-1]) + 1


def write_to_flat_powers(x):
    y = powers(x)
    y.flatten().add_(1)
    return y


def memory_of(x):
    return x.as_strided((x.numel(),), (1,)) + 1


def well_traced(x):
    last = x.contiguous(memory_format=torch.channels_last)
    norm = F.batch_norm(last, x[0, :, 0, 0], x[1, :, 0, 0].abs())
    results = (
        norm,
        F.interpolate(last, scale_factor=2),
        F.pad(last, (1, 1)),
        F.pad(x.mT, (1, 1, 1, 1), "reflect"),
    )
    return [memory_of(result) for result in results]


def mirrored(x):
    """Traced as row-major, but its channels stay last."""
    return memory_of(F.pad(x.contiguous(memory_format=torch.channels_last), (1, 1, 1, 1), "reflect"))


IMAGES = randn(2, 3, 4, 5)
PLACES = [(randn(4), tensor([row]), tensor([column])) for row, column in ((0, 2), (1, 3), (2, 0))]


@cases(
    Case("maybe_views", write_through_each, randn(3, 3)),
    Case("expand", through_expand, *PLACES[0], more=PLACES[1:]),
    Case("windows", through_windows, randn(6)),
    Case("mistraced_layout", lambda x: powers(x).as_strided((4, 6), (7, 2), 1) + 1, IMAGES),
    Case("mistraced_own_strides", own_strides, IMAGES),
    Case("mistraced_reshape", write_to_flat_powers, IMAGES),
    # With under four channels, tracing for a GPU is wrong about upsampling too.
    Case("well_traced", well_traced, randn(2, 4, 4, 5)),
    Case("transposed_input", lambda x: x.t_().cumsum(1), randn(3, 4)),
    Case("reshaped_input", lambda x: x.squeeze_(1).unsqueeze_(0).transpose_(0, 2).add_(1), randn(3, 1, 4)),
    Case("input_turned_back", lambda x: x.t_().mul_(2).t_() + 1, randn(3, 4)),
)
@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
def test_aliases(case, device):
    case.check(device)


def with_fallback(model):
    return lambda x, *rest: (model(x, *rest), opaque(x.sum()))


@cases(
    Case("maybe_views", write_through_each, randn(3, 3)),
    Case("expand", through_expand, *PLACES[0], more=PLACES[1:]),
    Case("mistraced_layout", lambda x: powers(x).as_strided((4, 6), (7, 2), 1) + 1, IMAGES),
    Case("mistraced_reshape", write_to_flat_powers, IMAGES),
    Case("strided_view", lambda x: (x.t() * 2)[1:].as_strided((2, 2), (1, 5)) + 1, randn(3, 4)),
    Case("beyond_a_view", lambda x: opaque(x.t() * 2)[:1].as_strided((5,), (2,)) + 1, randn(3, 4)),
)
@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded")
def test_aliases_in_a_model_that_falls_back(case):
    with pytest.warns(kilnrt.FallbackWarning):
        assert_matches_eager(
            with_fallback(case.model),
            *case.example,
            device="cpu",
            require_full_compilation=False,
            **case.options,
        )


def test_strides_read_in_pytorch_after_an_engine():
    def model(x):
        return (x.t() * 2)[1:].as_strided((2, 2), (1, 5)) + 1

    options = {"torch_executed_ops": ["aten.as_strided"], "require_full_compilation": False}
    with pytest.warns(kilnrt.FallbackWarning):
        assert_matches_eager(model, randn(3, 4), device="cpu", **options)


def add_to_flat(x):
    x.flatten(1).add_(1)
    return x * 2


def add_to_flat_product(x):
    y = x * 2
    y.reshape(-1).add_(1)
    return y


LAYOUTS = {
    "plain": lambda: randn(2, 3, 4),
    "offset": lambda: randn(3, 3, 4)[1:],
    "gaps": lambda: randn(4, 3, 4)[::2],
    "turned": lambda: randn(2, 4, 3).mT,
}
# With the layouts for which eager's answer is not the example's.
LAYOUT_READERS = {
    "values_only": (lambda x: x.flatten(1).relu().add_(1), ""),
    "as_strided": (lambda x: x.as_strided((5,), (3,)) + 1, "gaps turned"),
    "from_offset": (lambda x: x.as_strided((5,), (3,), 2) + 1, "offset gaps turned"),
    "of_product": (lambda x: (x * 2).as_strided((5,), (3,)) + 1, "turned"),
    "flatten": (add_to_flat, "turned"),
    "reshaped_product": (add_to_flat_product, "turned"),
    "contiguous": (lambda x: x.contiguous().add_(1) + x, "gaps turned"),
    "made_contiguous": (lambda x: x.contiguous().as_strided((5,), (3,)) + 1, ""),
}


@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, with_fallback], ids=["whole", "split"])
@pytest.mark.parametrize(("model", "refused"), LAYOUT_READERS.values(), ids=LAYOUT_READERS)
def test_an_input_with_other_strides_than_the_example(model, refused, wrap):
    fast = kilnrt.compile(Call(wrap(model)), [LAYOUTS["plain"]()])
    for name, make in LAYOUTS.items():
        theirs = make()
        ours = copy.deepcopy(theirs)
        if name in refused:
            with pytest.raises(kilnrt.InputError, match=r"the result of aten\..* depends on its layout"):
                fast(ours)
        else:
            assert_close((fast(ours), ours), (wrap(model)(theirs), theirs))


def test_a_contiguous_copy_of_an_input_needs_no_particular_strides():
    def model(x):
        before = x.contiguous()
        x.mul_(2)
        return before + 1

    dynamic = (({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},),)
    fast = kilnrt.compile(
        Call(model), [randn(3, 8)[:, ::2]], dynamic_shapes=dynamic, require_full_compilation=True
    )
    for view in (lambda x: x[:, :5], torch.t):
        x = randn(4, 6)
        y = x.clone()
        assert_close((fast(view(x)), x), (model(view(y)), y))
    with pytest.raises(kilnrt.InputError, match="not contiguous"):
        fast(randn(4, 6))


def test_a_size_of_1_that_turns_a_copy_into_a_view_is_refused():
    def model(x):
        y = x * 2
        y.t().reshape(-1).add_(1)
        return y

    fast = assert_matches_eager(model, randn(3, 4), device="cpu", dynamic=({0: Dim("n", min=1)},))
    with pytest.raises(kilnrt.InputError, match="was traced to copy"):
        fast(randn(1, 4))


def test_aliases_that_export_alone_loses():
    def model(x):
        y = x * 2
        y.data[0] = 1.0
        y.contiguous().t_()
        return y + x.data.add_(1).T

    ours = randn(3, 4)
    theirs = ours.clone()
    fast = kilnrt.compile(Call(model), [ours], require_full_compilation=True)
    assert_close((fast(ours), ours), (model(theirs), theirs))


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="it traces this layout rightly")
def test_a_layout_that_tracing_may_have_wrong_is_left_to_pytorch():
    with pytest.raises(kilnrt.UnsupportedError, match=r"after aten\.pad"):
        assert_matches_eager(mirrored, IMAGES, device="cpu")
    with pytest.warns(kilnrt.FallbackWarning, match="cannot be split"):
        assert_matches_eager(mirrored, IMAGES, device="cpu", require_full_compilation=False)


def assign_data(x):
    x.data = x * 2
    return x + 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.as_strided_((2, 2), (1, 3)) + 1, "as_strided_.* changes the sizes or strides of input"),
        (lambda x: (x * 2).unfold(1, 3, 1).mul_(2), "several elements have one address"),
        (assign_data, "assignment to a tensor's `data`"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(kilnrt.UnsupportedError, match=message):
        kilnrt.compile(Call(model), [randn(3, 4)], require_full_compilation=True)


@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, with_fallback], ids=["whole", "split"])
def test_a_written_input_that_shares_memory_is_refused(wrap):
    def model(x, y):
        return x.add_(1) * y

    fast, table = kilnrt.compile(Call(wrap(model)), [randn(2, 3), randn(2, 3)]), randn(2, 6)
    before = table.clone()
    with pytest.raises(kilnrt.InputError, match="shares memory"):
        fast(table[:, :3], table[:, 2:5])
    with pytest.raises(kilnrt.InputError, match="elements with one address"):
        fast(table[0, :4].unfold(0, 3, 1), randn(2, 3))
    assert torch.equal(table, before)
    assert_close(fast(table[:, ::2], table[:, 1::2]), wrap(model)(before[:, ::2], before[:, 1::2]))
    assert_close(table, before)


def test_buffers_that_overlap_run_in_pytorch():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4))
            self.register_buffer("part", self.whole[2:])

        def forward(self, x):
            return self.whole.add_(x) + opaque(self.part.sum())

    with pytest.warns(kilnrt.FallbackWarning, match="cannot be split"):
        assert_matches_eager(
            Model(), randn(4), device="cpu", more=[(randn(4),)], require_full_compilation=False
        )
