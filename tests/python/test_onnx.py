"""Operators and models as ONNX. ONNX Runtime checks the values, and TensorRT-RTX builds a plan of each file.

Nothing here runs a plan, which takes a GPU.
"""

import math
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import kilnrt
import test_control_flow as control
import test_core_families as families
import test_core_operators as operators
import test_experts as experts
from bench import accuracy, zoo
from harness import Case, assert_close, cases, copies_on, observe
from kilnrt.tensorrt import build_plan
from onnx_harness import Session, assert_documented, assert_onnx_matches_eager
from random_graphs import generate
from test_random_graphs import is_allowed

# The cases that have no ONNX form, and the reason that is given.
REFUSED = {
    "mixed_types": "input 'args_1': TensorRT has no int8 inputs",
    "keeps_int8": "output 'output_0': TensorRT has no int8 outputs",
    "promotes": "aten.where.self at .*: TensorRT has no float64",
    "dynamic_arange": "aten.arange.start_step at .*: TensorRT has no float64",
    "float_item": "aten.item.default at .*: TensorRT has no float64",
    "size_arithmetic": "_operator.truediv at .*: TensorRT has no float64",
}
# Those that TensorRT-RTX has no plan for, and an operator that makes a size of data.
NO_PLAN = {
    "nonzero": "aten.nonzero",
    "nonzero_large": "aten.nonzero",
    "masks": "aten.masked_select",
    "item": "aten.item",
    "cut": "aten.item",
    "cond_of_two_sizes": "cond",
}


@pytest.fixture
def folder():
    """Unlike tmp_path, it is gone after the test: the models' files add up to gigabytes."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def rows_of(*tests):
    return [row.values[0] for test in tests for mark in test.pytestmark for row in mark.args[1]]


def assert_builds(summary, folder):
    for port in summary["inputs"]:
        if None in port["max_shape"]:
            ends = zip(port["opt_shape"], port["max_shape"], strict=True)
            port["max_shape"] = [4 * usual if most is None else most for usual, most in ends]
    build_plan(summary, folder / "model.plan", allow_tf32=False)
    assert (folder / "model.plan").stat().st_size > 0


def check(case, folder):
    def save():
        return assert_onnx_matches_eager(folder / "model.onnx", case.model, *case.example, **case.options)

    if case.name in REFUSED:
        with pytest.raises(kilnrt.UnsupportedError, match=REFUSED[case.name]):
            save()
        assert not list(folder.iterdir())
    elif case.name in NO_PLAN:
        summary = save()
        with pytest.raises(kilnrt.UnsupportedError, match=f"{NO_PLAN[case.name]}.*cannot depend on data"):
            assert_builds(summary, folder)
    else:
        assert_builds(save(), folder)


def unary(name):
    integers = tensor([-3, 0, 1, 9] + [2**24 + 1] * (name in families.KEEP_INTEGERS))
    floats = (families.EDGES.to(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    operands = *floats, integers.int(), integers, tensor(0.25)
    return Case(name, lambda *xs: [getattr(torch, name)(x) for x in xs], *operands)


@cases(
    *rows_of(families.test_cat, families.test_unsqueeze, families.test_where),
    *rows_of(families.test_unary, families.test_pooling),
    *map(unary, families.KEEP_INTEGERS + families.ROOTS_AND_LOGS + families.ANGLES + families.PREDICATES),
)
def test_core_families(case, folder):
    check(case, folder)


@cases(*rows_of(control.test_matches_eager))
def test_control_flow(case, folder):
    check(case, folder)


@pytest.mark.slow
@cases(*rows_of(operators.test_matches_eager))
def test_core_operators(case, folder):
    check(case, folder)


def bits(a, b):
    return a & b, a | b, a ^ b, a & 255, a << b, a >> b


def narrow_integers(x, y):
    small = x.to(torch.int8)
    wrapped = torch.where(y > 9, small, 0) * 2, torch.cat([small, x.short() * 300]), small.abs() // 3
    return [z.int() for z in wrapped], y + 200, y * y, -y, y.sum(), y.flip(0), y.cummax(0).values


def accumulations(x, i, updates):
    folds = [x.scatter_reduce(0, i[:, None].expand(-1, 3), updates, kind) for kind in ("prod", "amax")]
    return x.index_add(0, i, updates), folds, x.cumprod(0), i.cumsum(0), x.index_put((i[:2],), updates[:2])


def orders(x):
    both = [x.sort(stable=True, descending=descending) for descending in (False, True)]
    return both, x.topk(3).values, x.argmax(), x.amin(), x.cummax(0).values, x.clamp(min=0)


EDGES = operators.EDGES
WIDE = tensor([0, 1, -1, 5, -7, 31, 32, 63, 64, 2**62 + 3, 2**63 - 1, -(2**63)])
SPANS = tensor([1e-44, 3e-39, 1e-20, 0.3, 1.0, 7.0, 16777215.0, 1e20, 3e38])
NEAR = torch.linspace(-0.99, 9, 300)


@cases(
    Case("bits_of_int64", bits, WIDE[:, None], WIDE),
    Case("bits_of_int32", bits, WIDE[:, None].int(), (WIDE >> 32).int() + WIDE.int()),
    Case("integer_powers", torch.pow, tensor([[-3], [-1], [0], [1], [7]]), tensor([-2, -1, 0, 1, 5, 41])),
    Case("integer_product", torch.matmul, WIDE[:8].view(2, 4), WIDE[:8].view(4, 2)),
    Case("narrow_integers", narrow_integers, tensor([100, -128, 300]), tensor([10, 255, 0]).byte()),
    Case("fmod", lambda a, b: a.fmod(b) / b, SPANS[:-1, None], SPANS[2:]),
    Case("signs", lambda a, b: (a.atan2(b), a.copysign(b), a.maximum(b)), EDGES[:, None], EDGES),
    # As ratios, so that small values are held to the relative tolerance.
    Case("tails", lambda x, want: x.erfc() / want, NEAR, NEAR.erfc()),
    Case("series", lambda x: (x.expm1() / x, x.log1p() / x, (x * 12).exp2()), NEAR),
    Case("log10_of_powers_is_exact", lambda x: x.log10().long(), 10.0 ** torch.arange(11.0)),
    Case("accumulations", accumulations, randn(4, 3), tensor([3, 0, 3, 3, 1]), randn(5, 3)),
    Case("orders", orders, tensor([1, math.nan, math.inf, 1, -math.inf, math.nan, -2]), more=[(randn(7),)]),
    Case(
        "norm_over_dynamic_axes",
        nn.GroupNorm(1, 3),
        randn(2, 3, 4, 5),
        dynamic=(dict.fromkeys((0, 2, 3), Dim.AUTO),),
        more=[(randn(1, 3, 7, 2),)],
    ),
    Case("softmax_of_a_vector", lambda x: (x.softmax(0), x.log_softmax(0)), randn(5)),
    Case(
        "strided_and_dilated",
        nn.ConvTranspose2d(6, 10, 3, (2, 3), 2, 1, groups=2, dilation=(2, 1)),
        randn(2, 6, 5, 7),
        dynamic=({2: Dim.AUTO},),
        more=[(randn(2, 6, 8, 7),)],
    ),
    Case("transposed_bfloat16", nn.ConvTranspose1d(6, 4, 4, 3, 1, 2).bfloat16(), randn(2, 6, 9).bfloat16()),
    Case(
        "hidden_rows",
        F.scaled_dot_product_attention,
        *randn(3, 1, 2, 3, 8),
        tensor([[True, False, True], [False] * 3, [True] * 3]),
    ),
    Case("experts", experts.Experts(randn(4, 8, 16)), randn(20, 8), tensor([1, 1, 9, 19], dtype=torch.int32)),
    Case("changed_input", lambda x, y: x[1:].add_(y) * 2, randn(3, 2), randn(2)),
)
def test_what_tensorrt_has_no_layer_for(case, folder):
    check(case, folder)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_model(name, folder):
    model, inputs = zoo.load(name)
    summary = kilnrt.save_onnx(model, folder / "model.onnx", inputs, external_data=True)
    assert_documented(summary["files"][0])
    error = accuracy.Judge(model, inputs).error(lambda *tensors: Session(summary)(*tensors)[0])
    assert error <= accuracy.allowed_error(0, torch.float32)
    assert_builds(summary, folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_model_in_a_half_type(name, precision, folder):
    model, inputs = zoo.load(name)
    summary = kilnrt.save_onnx(model, folder / "model.onnx", inputs, precision=precision, external_data=True)
    assert_documented(summary["files"][0])
    assert_builds(summary, folder)
    # ONNX Runtime has no bfloat16 convolution on the CPU.
    if precision == "float16":
        judge = accuracy.Judge(model, inputs)
        error = judge.error(lambda *tensors: Session(summary)(*tensors)[0])
        model.half()
        eager = judge.error(lambda *tensors: model(*zoo.in_precision(tensors, torch.float16)))
        assert error <= accuracy.allowed_error(eager, torch.float16)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(120))
def test_random_graph(seed, folder):
    graph = generate(seed)
    print(graph)
    example, *more = graph.argument_sets
    dynamic = tuple(None if axis is None else {axis: Dim.AUTO} for axis in graph.dynamic)
    program = torch.export.export(graph, copies_on("cpu", example), dynamic_shapes=(dynamic,))
    try:
        summary = kilnrt.save_onnx(program, folder / "model.onnx")
    except kilnrt.UnsupportedError as error:
        assert all("TensorRT has no" in line for line in str(error).splitlines()[1:])
        pytest.skip("the graph has a type that TensorRT lacks")
    assert_documented(summary["files"][0])
    calls = [example, *(other for other in more if is_allowed(program, copies_on("cpu", other)))]
    state = [graph.get_buffer(port["name"]).clone() for port in summary["inputs"][len(example) :]]
    assert_close(observe(Session(summary, state), calls, "cpu"), observe(graph, calls, "cpu"))
