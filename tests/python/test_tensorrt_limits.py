"""TensorRT's limits on sizes, windows and casts. ONNX Runtime checks values; TensorRT-RTX builds plans."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

import kilnrt
from harness import Call
from kilnrt.tensorrt import build_plan
from onnx_harness import assert_onnx_matches_eager

SORTS, PAIRS = "sorts at most 3840 elements", "at most 268435456 pairs"


def up_to(most, dtype=torch.float32):
    return kilnrt.Input(min_shape=[4], opt_shape=[8], max_shape=[most], dtype=dtype)


def sorted_in_a_branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.sort().values, lambda x: -x, (x,))


@pytest.mark.parametrize(
    ("model", "dtype", "most", "rule"),
    [
        (torch.sort, torch.float32, 3840, SORTS),
        (lambda x: x.topk(x.shape[0] - x.shape[0] // 2), torch.float32, 7680, SORTS),
        (sorted_in_a_branch, torch.float32, 3840, SORTS),
        (lambda i: i.index_add(0, i, i), torch.int64, 2**14, PAIRS),
        (lambda i: i.scatter_reduce(0, i, i, "amax"), torch.int64, 2**14, PAIRS),
    ],
)
def test_limits_hold_at_the_largest_shapes(model, dtype, most, rule, tmp_path):
    def export(size):
        return torch.export.export(
            Call(model), (torch.zeros(8, dtype=dtype),), dynamic_shapes=(({0: size},),)
        )

    program, path = export(Dim.AUTO), tmp_path / "model"
    with pytest.raises(kilnrt.UnsupportedError, match=f"{rule}.*lower the maximum"):
        kilnrt.save_onnx(program, path, [up_to(most + 1, dtype)])
    assert not path.exists()
    # TensorRT-RTX's builder fails on a sort of a dynamic length in a branch.
    save = kilnrt.save_onnx if model is sorted_in_a_branch else kilnrt.save_tensorrt
    assert save(program, path, [up_to(most, dtype)])["unchecked"] == []
    # With no maximum, the file is written and the limit is left to the user.
    (limit,) = kilnrt.save_onnx(program, path)["unchecked"]
    assert rule in limit and "has no maximum" in limit


def test_the_exported_maximum_counts_unless_the_profile_lowers_it(tmp_path):
    shapes = (({0: Dim("n", max=5000)},),)
    program = torch.export.export(Call(torch.sort), (randn(8),), dynamic_shapes=shapes)
    with pytest.raises(kilnrt.UnsupportedError, match=f"aten.sort.*{SORTS}, but n may be 5000"):
        kilnrt.save_tensorrt(program, tmp_path / "model")
    kilnrt.save_tensorrt(program, tmp_path / "model", [up_to(100)])


def test_a_size_with_no_maximum_is_held_to_the_example(tmp_path):
    with pytest.raises(kilnrt.UnsupportedError, match=f"{SORTS}.*may be 4000"):
        kilnrt.save_onnx(
            Call(torch.sort), tmp_path / "model", [randn(4000)], dynamic_shapes=(({0: Dim.AUTO},),)
        )


def test_a_few_of_many_may_be_picked(tmp_path):
    model, sizes = Call(lambda x: x.topk(3)), up_to(100_000)
    assert kilnrt.save_tensorrt(model, tmp_path / "model", [sizes])["unchecked"] == []


def with_a_nan(x):
    x.view(-1)[-1] = math.nan
    return x


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (lambda x: F.max_pool2d(x, 316, 9), [(1, 2, 325, 325)]),
        (lambda x: F.max_pool2d(x, 317, 9, padding=2), [(1, 2, 322, 331)]),
        (lambda x: F.avg_pool2d(x, (250, 400), 9, ceil_mode=True), [(2, 260, 410)]),
        (lambda x: F.max_pool1d(x, 100_000, 7), [(1, 2, 100_014)]),
        (lambda x: F.avg_pool3d(x, 50, 2), [(1, 1, 52, 52, 52)]),
        (lambda x, w: F.conv2d(x, w / 317, stride=2), [(1, 1, 319, 319), (1, 1, 317, 317)]),
        (lambda x, w: F.conv_transpose1d(x[..., :2], w), [(1, 1, 3), (1, 1, 100_000)]),
    ],
)
def test_large_windows(model, shapes, tmp_path):
    x, *weights = (randn(shape) for shape in shapes)
    call = Call(lambda x: model(x, *weights))
    summary = assert_onnx_matches_eager(tmp_path / "model.onnx", call, x, more=[(with_a_nan(x.clone()),)])
    build_plan(summary, tmp_path / "model.plan", allow_tf32=False)


def test_uint8_goes_in_and_out_by_way_of_floats(tmp_path):
    def model(x, i):
        x += 3
        return (
            x,
            x.int(),
            x.long(),
            x.bool(),
            x.bfloat16(),
            i.byte(),
            (i > 0).byte(),
            i.bfloat16().abs().byte(),
        )

    x, i = torch.arange(256).byte(), torch.tensor([-1, 0, 7, 200, -200], dtype=torch.int32)
    build_plan(
        assert_onnx_matches_eager(tmp_path / "model.onnx", model, x, i), tmp_path / "model.plan", False
    )


def test_the_builders_error_names_the_gpus_that_it_has_no_plans_for(tmp_path):
    with pytest.raises(
        kilnrt.UnsupportedError, match="does not build for Hopper .* or data-centre Blackwell"
    ):
        kilnrt.save_tensorrt(Call(torch.nonzero), tmp_path / "model.plan", [randn(3)])
