"""Triton kernels in an engine. Without a GPU they are compiled and saved, but not run."""

import pytest
import torch
from torch.library import triton_op, wrap_triton

import kilnrt
from harness import Call, assert_close, run_python, torch_device

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def affine_kernel(x, bias, out, count, scale, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr = 128):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x + i, mask=i < count) * scale
    if HAS_BIAS:
        y += tl.load(bias)
    tl.store(out + i, y, mask=i < count)


@triton_op("kernels::affine", mutates_args=())
def affine(x: torch.Tensor, scale: float) -> torch.Tensor:
    """It walks memory, whatever the order of the axes."""
    out = torch.empty_like(x)
    wrap_triton(affine_kernel)[(triton.cdiv(x.numel(), 128),)](x, None, out, x.numel(), scale, False)
    return out


@triton_op("kernels::affine_", mutates_args=["x"])
def affine_(x: torch.Tensor, bias: torch.Tensor) -> None:
    grid = (triton.cdiv(x.numel(), 128),)
    wrap_triton(affine_kernel)[grid](x, bias[1:], x, x.numel(), 0.5, True, num_warps=2)


@triton.autotune([triton.Config({"M": 32}), triton.Config({"M": 64}, num_warps=8)], key=[])
@triton.jit
def product_kernel(a, b, out, total, rows, a_row, a_column, b_row, b_column, M: tl.constexpr):
    i, k = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, 32)
    left = tl.load(a + i * a_row + k[None, :] * a_column, mask=i < rows, other=0)
    y = tl.dot(left, tl.load(b + k[:, None] * b_row + k[None, :] * b_column), input_precision="ieee")
    tl.store(out + i * 32 + k[None, :], y, mask=i < rows)
    tl.atomic_add(total, tl.sum((y > 1000).to(tl.int32)) + 1 * (tl.program_id(0) == 0))


@triton_op("kernels::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two kernels among PyTorch's operators, on views, with a counter that starts as zero."""
    a, b, rows = x.sin()[:, 3:35], weight.t(), x.shape[0]
    out, total = x.new_empty(rows, 32), x.new_zeros(1, dtype=torch.int32)
    wrap_triton(product_kernel)[lambda meta: (triton.cdiv(rows, meta["M"]),)](
        a, b, out, total, rows, *a.stride(), *b.stride()
    )
    wrap_triton(affine_kernel)[(triton.cdiv(out.numel(), 128),)](out, None, out, out.numel(), 2.0, False)
    return out + 1, total.clamp(max=1)


@triton.jit
def tile_kernel(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 32], [32, 1], [16, 32])
    target = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [16, 32])
    target.store([16 * tl.program_id(0), 0], -source.load([16 * tl.program_id(0), 0]))


@triton_op("kernels::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    """On Hopper its descriptors need scratch memory."""
    out = torch.empty_like(x)
    wrap_triton(tile_kernel)[(triton.cdiv(x.shape[0], 16),)](x, out, x.shape[0])
    return out


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        y, total = product(x, self.weight)
        affine_(y, self.weight[0])
        return affine(y.t() + 1, 3.0), negated(y), total

    def reference(self, x):
        y = (x.sin()[:, 3:35] @ self.weight.t() * 2 + 1) / 2 + self.weight[0, 1]
        return (y.t() + 1) * 3, -y, torch.ones(1, dtype=torch.int32)


def compiled(model, device, **options):
    rows = kilnrt.Input(min_shape=(1, 40), opt_shape=(50, 40), max_shape=(5000, 40))
    return kilnrt.compile(model.eval().to(torch_device(device)), [rows], device=device, **options)


def test_kernels_compile_into_the_file_without_a_gpu(tmp_path):
    fast = compiled(Model(), "cuda-emulated", require_full_compilation=True)
    assert [step["kind"] for step in fast.info["steps"]].count("call") == 5
    kilnrt.save(fast, tmp_path / "m.kiln")
    pure = torch.export.export(Call(lambda x: affine_(x, x[0] * 2)), (torch.ones(2, 3),)).run_decompositions(
        {}
    )
    assert "affine_kernel" in kilnrt.compile(pure, device="cuda-emulated").describe("network")
    assert (tmp_path / "m.kiln").read_bytes().count(b"\x7fELF") >= 5
    with pytest.raises(kilnrt.UnsupportedError, match="kernel product_kernel, which runs only on a GPU"):
        kilnrt.load(tmp_path / "m.kiln", device="cpu")


def test_a_constant_that_depends_on_a_dynamic_size_is_refused():
    @triton.autotune([triton.Config({})], key=[])
    @triton.heuristics({"EVEN": lambda arguments: arguments["count"] % 16 == 0})
    @triton.jit
    def kernel(out, count, EVEN: tl.constexpr):
        tl.store(out, EVEN)

    @triton_op("kernels::is_even", mutates_args=())
    def is_even(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(1)
        wrap_triton(kernel)[(1,)](out, x.shape[0])
        return out

    with pytest.raises(
        kilnrt.UnsupportedError, match=r"kernels::is_even: .*'EVEN' depends on a dynamic size"
    ):
        compiled(Call(is_even), "cuda-emulated", require_full_compilation=True)


def test_on_the_cpu_it_is_left_to_pytorch():
    affine.register_kernel("cpu")(lambda x, scale: x * scale)
    with pytest.warns(kilnrt.FallbackWarning, match="kernels.affine"):
        fast = compiled(Call(lambda x: affine(x + 1, 2.0)), "cpu")
    assert_close(fast(torch.ones(3, 40)), torch.full((3, 40), 4.0))


@pytest.mark.gpu
def test_kernels_match_eager_and_run_from_a_file_without_torch(tmp_path):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    model = Model()
    fast = compiled(model, "cuda", require_full_compilation=True)
    for rows in (1, 77, 4096, *[50] * 10):  # the last are replayed from a graph
        x = torch.randn(rows, 40, device="cuda")
        assert_close(fast(x), model(x))
        assert_close(fast(x), model.reference(x))
    kilnrt.save(fast, tmp_path / "m.kiln")
    script = (
        "import sys, numpy, kilnrt; y = kilnrt.load(sys.argv[1])(numpy.ones((9, 40), 'f4'))[1]; "
        "assert not {'torch', 'triton'} & sys.modules.keys(); print(*y[8])"
    )
    got = [float(word) for word in run_python("-c", script, tmp_path / "m.kiln").split()]
    assert_close(torch.tensor(got), model(torch.ones(9, 40, device="cuda"))[1][8])


@pytest.mark.gpu
def test_through_torch_compile():
    from kilnrt.dynamo_backend import backend

    def model(x):
        y = affine(x.sin(), 3.0)
        affine_(y, x)
        return y.cos()

    x = torch.randn(1000, device="cuda")
    fast = torch.compile(model, backend=backend, options={"require_full_compilation": True})
    assert_close(fast(x), model(x))
