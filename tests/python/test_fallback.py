"""Operators that run in PyTorch between engines, and kilnrt.explain."""

import random
import warnings

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import kilnrt
from custom_ops import address, bump, opaque
from harness import Call, Case, assert_close, assert_matches_eager, cases, copies_on, torch_device

pytestmark = pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")


def Split(name, engines, *arguments, **options):
    """A case that must come to this many engines."""
    case = Case(name, *arguments, require_full_compilation=False, **options)
    case.engines = engines
    return case


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total.add_(opaque(x.sin()))
        return self.total * 2


def writes_through_views(x, y):
    row = x[0]
    row.add_(opaque(y).cos())
    before = x.exp()
    bump(row)
    return before, x * 3


def flattens(x):
    flat = opaque(x.sin().flatten())
    return flat.cos().view(x.shape[0], -1) + x.shape[1]


def selects(x):
    kept = x[x > 0]
    return opaque(kept).exp().sum() + kept.shape[0], kept


def uses_item(x, n):
    return opaque(x.exp()).sin() * n.max().item() + x.sum().item()


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: opaque(x), lambda x: x.cos(), (x.sin(),)).exp()


def without_gradient(x):
    with torch.enable_grad():
        return opaque(x.sin()).cos()


@cases(
    Split("between", 2, lambda x: opaque(x.sin()).cos(), randn(2, 3)),
    Split("alone", 0, lambda x: opaque(x), randn(3)),
    Split("side_by_side", 2, lambda x: opaque(x.sin()).cos() + opaque(x.exp()).abs(), randn(3)),
    Split("only_views_between", 1, lambda x: opaque(opaque(x).t()).sum() + opaque(x).sin(), randn(2, 3)),
    Split("several_results", 2, lambda x: x.exp().sort()[1] * 2, randn(5), torch_executed_ops=["aten.sort"]),
    Split("named", 1, lambda x: x.sin().relu_(), randn(3), torch_executed_ops=[torch.ops.aten.relu_.default]),
    Split(
        "named_module",
        2,
        nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 2)),
        randn(2, 3),
        torch_executed_modules=[nn.GELU],
    ),
    Split("min_block_size", 1, lambda x: opaque(x.sin()).cos().exp(), randn(3), min_block_size=2),
    Split("complex", 2, lambda x: torch.fft.fft(x.sin()).atan().abs() + 1, randn(8)),
    Split("complex_argument", 1, lambda z: z.atan().abs().sin(), randn(3, dtype=torch.complex64)),
    Split("decomposes_the_rest", 1, lambda x: opaque(torch.special.spherical_bessel_j0(x)), randn(3)),
    Split("layout", 1, lambda x: opaque(x.t().sin()).t().view(-1), randn(2, 3)),
    Split(
        "strides",
        1,
        lambda x: x.t().sin().as_strided((4,), (1,)),
        randn(2, 3),
        torch_executed_ops=["aten.as_strided"],
    ),
    Split("state", 2, Counter(), randn(3), more=[(randn(3),), (randn(3),)]),
    Split("writes_through_views", 2, writes_through_views, randn(2, 3), randn(3)),
    Split("dynamic", 2, flattens, randn(2, 3), dynamic=({0: Dim("a"), 1: Dim("b")},), more=[(randn(5, 7),)]),
    Split("data_dependent", 2, selects, randn(9), more=[(randn(9),), (-torch.ones(9),)]),
    Split("numbers", 2, uses_item, randn(3), torch.tensor([-5, -2])),
    Split("branches", 2, branches, torch.ones(3), more=[(-torch.ones(3),)]),
    Split("gradient_mode", 2, without_gradient, randn(3)),
)
def test_split(case, device):
    assert len(case.check(device).engines) == case.engines


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_need_no_more_engines_than_their_longest_alternation(seed, device):
    draw = random.Random(seed)
    steps = [(draw.random() < 0.3, draw.randrange(n + 1), draw.randrange(n + 1)) for n in range(14)]

    def model(x):
        values = [x]
        for falls_back, a, b in steps:
            values.append(opaque(values[a]) if falls_back else (values[a] + values[b]).sin())
        return values[1:]

    # For each value, the engines on its worst path, and whether that path may end in one.
    paths = [(0, False)]
    for falls_back, a, b in steps:
        counts = [count + (not in_engine) for count, in_engine in (paths[a], paths[b])]
        paths.append((paths[a][0], False) if falls_back else (max(counts), True))
    compiled = assert_matches_eager(model, randn(4), device=device, require_full_compilation=False)
    assert len(compiled.engines) == max(paths)[0]


@pytest.mark.parametrize(
    "left", [[], ["torchvision::nms", "torchvision::roi_align"]], ids=["converted", "left"]
)
def test_torchvision_operators(left, device):
    ops = pytest.importorskip("torchvision").ops

    def model(features, corners, scores):
        boxes = torch.cat([corners, corners + 4], dim=1)
        kept = boxes[ops.nms(boxes, scores.sigmoid(), 0.3)]
        return ops.roi_align(features.relu(), [kept], 2).mean((2, 3))

    # Of the crowded boxes, only one is kept.
    calls = [(randn(1, 3, 12, 12), torch.rand(10, 2) * spread, randn(10)) for spread in (8, 1)]
    settings = {"torch_executed_ops": left, "require_full_compilation": False}
    assert_matches_eager(model, *calls[0], more=calls[1:], device=device, **settings)


def test_pieces_share_memory_and_the_callers_stream(device):
    x = copies_on(device, randn(1000))
    model = Call(lambda x: (y := x.sin(), address(y), opaque(y).cos()))
    compiled = kilnrt.compile(model, [x], device=device)
    stream = torch.cuda.Stream() if device == "cuda" else None
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        y, seen, z = compiled(x)
        assert_close(z, model(x)[2])
    assert seen.tolist() == [y.data_ptr(), stream.cuda_stream if stream else 0]


@pytest.mark.gpu
def test_a_model_on_the_cpu_compiles_for_the_gpu():
    model = nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3)).eval()
    x = randn(2, 3)
    compiled = kilnrt.compile(model, [x], device="cuda", torch_executed_ops=["aten.gelu"])
    assert_close(compiled(x.cuda()), model(x))
    assert not model[0].weight.is_cuda


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.offset = nn.Parameter(randn(3))
        self.eval()

    def forward(self, x, *, extras):
        y = opaque(self.first(x))  # the line that falls back
        return {"y": self.second(y) * extras["scale"] + opaque(self.offset), "n": extras["n"], "none": None}


def mixed(device="cpu", entry=kilnrt.compile, **options):
    model, x = Mixed().to(torch_device(device)), copies_on(device, randn(2, 3))
    extras = {"scale": x[0] * 2, "n": 3}
    return model, x, extras, entry(model, [x], kwarg_inputs={"extras": extras}, device=device, **options)


def marked_line():
    with open(__file__) as source:
        return f"test_fallback.py:{next(n for n, line in enumerate(source, 1) if '# the line' in line)}"


def test_one_warning_names_what_fell_back(device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, x, extras, compiled = mixed(device)
    (warning,) = (w for w in caught if w.category is kilnrt.FallbackWarning)
    assert "tests.opaque.default at " in str(warning.message)
    assert marked_line() in str(warning.message)
    assert warning.filename == __file__
    got, want = compiled(x, extras=extras), model(x, extras=extras)
    assert got.keys() == want.keys()
    assert_close(got, want)


def test_full_compilation_refuses_instead():
    with pytest.raises(kilnrt.UnsupportedError, match="(?s)tests.opaque.*test_fallback.py"):
        mixed(require_full_compilation=True)
    with pytest.raises(kilnrt.UnsupportedError, match="aten.sin.*torch_executed_ops"):
        kilnrt.compile(
            Call(torch.sin), [randn(3)], torch_executed_ops={"aten.sin"}, require_full_compilation=True
        )


@pytest.mark.parametrize("op", ["aten.sine", "aten.add.Vector", "sin", "", torch.sin])
def test_what_is_no_operator_is_refused(op):
    with pytest.raises(kilnrt.InputError, match="is not an operator"):
        kilnrt.compile(Call(torch.sin), [randn(3)], torch_executed_ops=[op])


def test_bad_calls_are_refused_in_the_models_terms(device):
    model, x, extras, compiled = mixed(device)
    for bad, message in [
        (x[:1], "input 'x'.*axis 0 must be 2"),
        (x[0], "input 'x'.*rank"),
        (x.double(), "input 'x'.*float32.*float64"),
        (x.to("meta"), "input 'x'.*meta"),
        ([1.0], "input 'x'.*list"),
    ]:
        with pytest.raises(kilnrt.InputError, match=message):
            compiled(bad, extras=extras)
    with pytest.raises(kilnrt.InputError, match="expected 3.*got 4"):
        compiled(x, extras=extras | {"n": 4})
    assert_close(compiled(x, extras=extras), model(x, extras=extras))


def test_conditions_that_tracing_assumed_still_hold(device):
    model = Call(lambda x: opaque(x.sin()) + (1 if x.shape[0] % 2 else 2))
    settings = {"dynamic": ({0: Dim.AUTO},), "more": [(randn(6),)], "require_full_compilation": False}
    compiled = assert_matches_eager(model, randn(4), device=device, **settings)
    with pytest.raises(kilnrt.InputError, match="% 2"):
        compiled(copies_on(device, randn(5)))


def test_weights_are_copied_and_can_be_refitted(device, tmp_path):
    model, x, extras, compiled = mixed(device)
    before = model(x, extras=extras)
    model.load_state_dict(Mixed().state_dict())
    with pytest.raises(kilnrt.InputError, match="offset"):
        kilnrt.refit(compiled, model.state_dict() | {"offset": randn(4)})
    assert_close(compiled(x, extras=extras), before)
    kilnrt.refit(compiled, model.state_dict())
    assert_close(compiled(x, extras=extras), model(x, extras=extras))
    with pytest.raises(kilnrt.UnsupportedError, match="tests.opaque"):
        kilnrt.save(compiled, tmp_path / "model.kiln")


def test_explain(device):
    report = mixed(device, kilnrt.explain, torch_executed_ops=["aten.add"])[-1]
    assert [(piece.runs_in, len(piece.operators)) for piece in report.pieces] == [
        ("PyTorch", 1),
        ("KilnRT", 1),
        ("PyTorch", 1),
        ("KilnRT", 2),
        ("PyTorch", 1),
    ]
    assert report.share == 0.5
    assert [f.target for f in report.fallbacks] == ["tests.opaque.default"] * 2 + ["aten.add.Tensor"]
    assert report.fallbacks[0].source.endswith(marked_line())
    for words in ("3 of 6 operators convert (50%)", "converter", "torch_executed_ops names it"):
        assert words in str(report)


def test_explain_a_model_that_converts_whole():
    report = kilnrt.explain(torch.export.export(Call(lambda x: x.sin().relu_()), (randn(3),)))
    assert (report.share, report.fallbacks, len(report.pieces)) == (1, [], 1)
