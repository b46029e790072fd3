"""Sizes are arguments of the GPU's kernels: after a build, no call compiles or tunes."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import kilnrt
from harness import Call, assert_close, copies_on, run_python, torch_device


def sizes_up_to(limits, count):
    """Both ends of the range, and seeded sizes of every magnitude."""
    draw = random.Random(0)
    middle = [tuple(max(2, round(limit ** draw.random())) for limit in limits) for _ in range(count)]
    return [(2,) * len(limits), *middle, tuple(limits)]


def build(module, draw, limits, device):
    """`draw` makes the inputs for some sizes. An axis is dynamic if it has one of them."""
    example = [7, 11, 13][: len(limits)]
    dims = {size: Dim.DYNAMIC(max=limit) for size, limit in zip(example, limits, strict=True)}
    inputs = copies_on(device, draw(*example))
    dynamic = tuple({axis: dims[size] for axis, size in enumerate(x.shape) if size in dims} for x in inputs)
    module = Call(copy.deepcopy(module).to(torch_device(device)))
    return kilnrt.compile(
        module, inputs, dynamic_shapes=(dynamic,), device=device, require_full_compilation=True
    )


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


PORTABLE = {
    "elementwise": lambda x: x.tanh() + x[:, :1],
    "transpose": lambda x: x.t().contiguous() * 2,
    "rows": lambda x: x.softmax(1),
    "columns": lambda x: x - x.mean(0),
    "total": lambda x: x.abs().sum(),
    "scan": lambda x: (x > 0).cumsum(1),
    "sort": lambda x: x.sort(stable=True),
    "top": lambda x: x.topk(2).values,
    "joined": lambda x: torch.cat([x[:, 1:], x.flip(0)], 1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.emulated if n in ("rows", "sort") else ()) for n in PORTABLE]
)
def test_loops_serve_their_whole_range(name, device, watch_for_tuning):
    limits, count = ((300, 40000), 40) if device == "cuda" else ((12, 2500), 5)
    fast = build(Function(PORTABLE[name]), lambda *shape: (torch.randn(shape),), limits, device)
    if device == "cuda":  # the emulator compiles a kernel when it first runs
        watch_for_tuning()
    for shape in sizes_up_to(limits, count):
        x = torch.randn(shape, device=torch_device(device))
        assert_close(fast(x), PORTABLE[name](x))


class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal
        self.norm, self.project = nn.LayerNorm(256), nn.Linear(256, 768)
        self.rest = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return x + self.rest(mixed.transpose(1, 2).flatten(2))


def tokens(batch, length):
    return (torch.randn(batch, length, 256),)


def images(batch, height, width):
    return (torch.randn(batch, 3, height, width),)


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, padding=1, groups=64),
        nn.Conv2d(64, 128, 3, padding=1),
        nn.ConvTranspose2d(128, 8, 2, 2),
    )


def matrices(rows, depth, columns):
    return torch.randn(rows, depth), torch.randn(depth, columns)


MODELS = {
    "encoder": (lambda: Block(False), tokens, (32, 700), torch.float16),
    "decoder": (lambda: Block(True), tokens, (8, 2000), torch.bfloat16),
    "float32": (lambda: Block(True), tokens, (8, 300), torch.float32),
    "images": (convolutions, images, (8, 150, 150), torch.float16),
    "product": (lambda: Function(torch.mm), matrices, (3000, 2000, 1000), torch.float16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_saved_engine_serves_its_whole_range(name, watch_for_tuning, tmp_path):
    make, draw, limits, dtype = MODELS[name]

    def inputs(*sizes):
        return tuple(x.to("cuda", dtype) for x in draw(*sizes))

    model = make().eval().to("cuda", dtype)
    built = build(model, inputs, limits, "cuda")
    kilnrt.save(built, tmp_path / "model.kiln")
    watch_for_tuning()
    loaded = kilnrt.load(tmp_path / "model.kiln")
    model.double()
    bound = {torch.float16: 2e-3, torch.bfloat16: 1.2e-2, torch.float32: 1e-5}[dtype]
    for sizes in sizes_up_to(limits, 60):
        given = inputs(*sizes)
        got, want = built(*given), model(*(x.double() for x in given))
        assert (got - want).abs().max() <= 4 * bound * want.abs().max(), sizes
        # A size that comes back is recorded as a graph, and must give the same.
        for _ in range(10):
            assert torch.equal(loaded(*(x.clone() for x in given)), got), sizes


@pytest.mark.gpu
def test_an_axis_without_a_bound(watch_for_tuning):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)).eval().half().cuda()
    x = torch.randn(1 << 22, 64, device="cuda", dtype=torch.half)
    fast = kilnrt.compile(model, [x[:5]], dynamic_shapes=({0: Dim.DYNAMIC},))
    watch_for_tuning()
    for (rows,) in sizes_up_to([len(x)], 30):
        torch.testing.assert_close(fast(x[:rows]), model(x[:rows]), rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
def test_a_saved_engine_needs_no_compiler(tmp_path, monkeypatch):
    model = Block(True).eval().half()
    fast = build(model, lambda *sizes: (tokens(*sizes)[0].half(),), (4, 100), "cuda")
    kilnrt.save(fast, tmp_path / "model.kiln")
    x = torch.randn(3, 37, 256).half()
    np.save(tmp_path / "x.npy", x.numpy())
    monkeypatch.setenv("KILNRT_CACHE_DIR", str(tmp_path / "empty"))
    script = """
import kilnrt, numpy
numpy.save("y.npy", kilnrt.load("model.kiln", device="cuda")(numpy.load("x.npy")))
print(open("/proc/self/maps").read())
"""
    libraries = run_python("-c", script, cwd=tmp_path)
    assert "libcuda.so" in libraries and "nvrtc" not in libraries
    assert torch.equal(torch.from_numpy(np.load(tmp_path / "y.npy")), fast(x.cuda()).cpu())
