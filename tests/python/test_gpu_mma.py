"""The GEMM of the GPUs other than Hopper, which can run it too. Small whole numbers make every sum exact."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import kilnrt
from exact_products import Each, check_exactly, levels, weight_only
from harness import Call, copies_on, torch_device

pytestmark = pytest.mark.emulated
F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
TILINGS = """16x16 by 1x1x4, 16x32 by 1x1x4, 32x32 by 1x1x4, 32x64 by 1x2x4, 64x32 by 2x1x4, 64x64 by 2x2x2,
64x16 by 4x1x1, 64x32 by 2x2x1, 32x64 by 2x2x1, 64x64 by 2x2x1, 128x16 by 4x1x1, 128x32 by 4x1x1,
128x64 by 2x2x1, 128x64 by 4x2x1, 64x128 by 2x4x1, 128x96 by 4x2x1, 256x64 by 4x1x1, 128x128 by 2x2x1,
128x128 by 2x4x1, 128x256 by 2x4x1""".replace("\n", " ").split(", ")


@pytest.fixture
def use(device, prefer, monkeypatch):
    if device == "cpu":
        pytest.skip("the CPU has other kernels")
    if device == "cuda-emulated":
        monkeypatch.setenv("KILNRT_CUDA_ARCHITECTURE", "89")
    return lambda kind="": prefer(f"mma.sync {kind}")


def numbers(dtype, *shape):
    return torch.randint(-1, 2, shape).to(dtype)


def check(cases, device):
    want = Each([(f, *(x.double() for x in rest)) for f, *rest in cases])(
        [case[1].double() for case in cases]
    )
    inputs = copies_on(device, [case[1] for case in cases])
    fast = kilnrt.compile(Each(cases).eval().to(torch_device(device)), [inputs], device=device)
    for got, right in zip(fast(inputs), want, strict=True):
        torch.testing.assert_close(got.cpu().double(), right, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("index", range(len(TILINGS)), ids=TILINGS)
def test_each_tiling(use, device, index):
    use(TILINGS[index])
    draw, dtype = random.Random(index), [F16, BF16, F32][index % 3 if index < 16 else index % 2]
    height, width = map(int, TILINGS[index].split()[0].split("x"))
    rows, columns = height + draw.randint(1, 15), width + draw.choice([1, 2, 8])
    depth = 8 * draw.randint(33, 40) * (9 if device == "cuda" else 1)
    x, w = numbers(dtype, rows, depth), numbers(dtype, columns, depth)
    others = numbers(dtype, columns), numbers(dtype, rows, columns)
    check([(lambda x, w, b, other: (F.linear(x, w, b) + other).relu(), x, w, *others)], device)


def convolution(axes, *settings):
    return lambda x, w, b: getattr(F, f"conv{axes}d")(x, w, b, *settings)


@pytest.mark.parametrize("seed", range(6))
def test_random_convolutions(use, device, seed):
    use(["", "64x16", "32x32"][seed % 3])
    draw, cases = random.Random(seed).randint, []
    for axes in (1, 2, 3):
        dtype, groups = [F16, BF16, F32][draw(0, 2)], draw(1, 2)
        channels, columns = (draw(3, 40), draw(1, 40)) if groups == 1 else (8 * draw(1, 3), 32)
        settings = [[draw(least, 2) for _ in range(axes)] for least in (1, 0, 1)]
        x = numbers(dtype, 2, channels * groups, *(draw(5, 6 + 20 // axes**2) for _ in range(axes)))
        w = numbers(dtype, columns * groups, channels, *(draw(1 + axes // 3, 3) for _ in range(axes)))
        cases.append((convolution(axes, *settings, groups), x, w, numbers(dtype, len(w))))
    check(cases, device)


def test_an_infinity_stays_in_its_window_and_its_group(use, device):
    use()
    x, w = numbers(F16, 2, 48, 6, 7), numbers(F16, 32, 24, 3, 3)
    x[0, 24, 5, 6] = x[1, 23, 0, 0] = math.inf
    check([(lambda x, w: F.conv2d(x, w, padding=1, groups=2), x, w)], device)


def test_one_kernel_serves_every_image_size(use, device):
    use()
    w = numbers(F16, 24, 8, 3, 3).to(torch_device(device))
    first, *more = (copies_on(device, numbers(F16, *s)) for s in [(2, 8, 9, 8), (3, 8, 4, 19), (2, 8, 5, 5)])
    axes = {0: Dim.DYNAMIC(max=4), 2: Dim.DYNAMIC(max=20), 3: Dim.DYNAMIC(max=20)}
    model = Call(lambda x: F.conv2d(x, w, stride=(1, 2), padding=1))
    fast = kilnrt.compile(model, [first], dynamic_shapes=((axes,),), device=device)
    for x in (first, *more):
        assert torch.equal(fast(x).double(), F.conv2d(x.double(), w.double(), stride=(1, 2), padding=1))


@pytest.mark.parametrize("kind", ["32x32", "64x64 by 2x2x1"])
def test_narrow_operands(use, device, kind, tmp_path):
    use(kind)
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU does not multiply float8")

    def in_float8(x, w, one):
        return torch._scaled_mm(x, w.T, one, one, out_dtype=F32)

    x, w = (levels(n, 272, most=3).to(torch.float8_e4m3fn) for n in (70, 48))
    cases = [
        (lambda x, w: torch._int_mm(x, w.T) + 1, levels(70, 272), levels(48, 272)),
        (in_float8, x, w, torch.ones(())),
        weight_only(random.Random(0), "int4", F16, 70, 48, 128, 2),
    ]
    check_exactly(cases, tmp_path, device=device)


def test_float32_operands_are_rounded_to_tf32(use, device):
    use()
    x, w = copies_on(device, (torch.full((20, 8), 1 + 3 * 2.0**-12), torch.eye(8)))
    assert (kilnrt.compile(Call(F.linear), [x, w], device=device)(x, w) == 1 + 2.0**-10).all()


def test_an_unknown_architecture_is_refused(monkeypatch):
    monkeypatch.setenv("KILNRT_CUDA_ARCHITECTURE", "sm_80")
    with pytest.raises(kilnrt.Error, match="KILNRT_CUDA_ARCHITECTURE must be 80, 86 or 89, not 'sm_80'"):
        kilnrt.compile(Call(torch.abs), [torch.ones(2)], device="cuda-emulated")
