"""Functions that are registered for custom operators, and collectives."""

import ctypes
import itertools
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.export import Dim

import kilnrt
from custom_ops import opaque
from harness import PROGRAM, ROOT, Call, assert_close, assert_matches_eager, run_python, snippets
from kilnrt.core import native

NUMBERS = itertools.count()


def registered(schema, eager, fake=None, mutates=()):
    """A new operator, whose function is its eager one."""
    op = torch.library.custom_op(f"called::op{next(NUMBERS)}", eager, mutates_args=mutates, schema=schema)
    op.register_fake(fake or (lambda *_, **__: None) if mutates else fake or eager)
    for device in ("cpu", "cuda"):
        kilnrt.register_function(op, eager, device)
    return op


def kinds(fast):
    return [step["kind"] for step in fast.info["steps"]]


LOADER = """
#include <stdio.h>
int main(int count, char** words) {
  if (count > 1) kilnrt_register_function("mylib::scaled_square", "cpu", scaled_square, NULL);
  kilnrt_engine* engine = NULL;
  float x[32] = {2}, y[32];
  const int64_t shape[] = {4, 8};
  const kilnrt_tensor in = {x, shape, 2, KILNRT_FLOAT32}, out = {y, shape, 2, KILNRT_FLOAT32};
  const kilnrt_call call = {&in, 1, &out, 1};
  if (kilnrt_load("square.kiln", NULL, &engine) || kilnrt_run(engine, &call))
    return !puts(kilnrt_last_error());
  return !printf("%g %g", y[0], y[1]);
}
"""


def test_the_recipe_in_the_docs_and_its_file_without_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (c,), (python,) = (snippets("docs/custom-kernels.md", language) for language in ("c", "python"))
    Path("square.c").write_text(c + LOADER)
    link = f"-I{ROOT}/src", f"-L{PROGRAM.parent}", f"-Wl,-rpath,{PROGRAM.parent}", "-lkilnrt"
    subprocess.run(["cc", "square.c", "-shared", "-fPIC", "-o", "libsquare.so", *link], check=True)
    subprocess.run(["cc", "square.c", "-o", "square", *link], check=True)
    exec(python, names := {})
    assert subprocess.check_output(["./square", "register"], text=True) == "18 2"
    assert "mylib::scaled_square, for which no function" in subprocess.check_output(["./square"], text=True)

    x = torch.ones(3, dtype=torch.float64)
    with pytest.raises(kilnrt.Error, match="mylib::scaled_square failed: x must be float32"):
        kilnrt.compile(names["Model"]().eval(), [x])(x)


@pytest.mark.emulated
def test_arguments_of_every_kind_and_dynamic_sizes(device, tmp_path):
    seen = []

    def eager(xs, absent, rows, pads, scale=2.0, flag=True, mode="sum", dtype=torch.float64):
        seen.append((absent, rows, pads, scale, flag, mode, dtype))
        return torch.cat(xs).to(dtype) * scale, xs[0].new_ones(rows + pads[1], dtype=torch.int32)

    op = registered(
        "(Tensor[] xs, Tensor? absent, SymInt rows, SymInt[] pads, float scale=2., bool flag=True, "
        "str mode='sum', ScalarType dtype=float64) -> (Tensor, Tensor)",
        eager,
    )

    def model(x):
        joined, ones = op([x.flip(1), x[1:], x[:0]], None, 2 * len(x[0]) + x.shape[0], [1, x.shape[0]], 3)
        return joined + 1, ones

    x, other = torch.randn(4, 3), torch.randn(7, 3)
    fast = assert_matches_eager(model, x, device=device, dynamic=({0: Dim("n", min=3)},), more=[(other,)])
    assert repr(seen[-1]) == "(None, 13, [1, 7], 3.0, True, 'sum', torch.float64)"
    kilnrt.save(fast, tmp_path / "m.kiln")
    loaded = kilnrt.load(tmp_path / "m.kiln", device=device)
    assert_close(loaded(other.numpy()), model(other))


@pytest.mark.emulated
def test_writes_to_inputs_state_and_views(device):
    def eager(total, x):
        before = total.sum()
        total.add_(x)
        return before

    add = registered("(Tensor(a!) total, Tensor x) -> Tensor", eager, lambda t, x: t.sum(), ["total"])

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x, y):
            unread, old = x * 2, y * 1
            kept = old + 0
            add(y[1], x)
            return add(self.total, x), add(unread, x), add(old, old), kept, old

    calls = [(torch.randn(3), torch.randn(2, 3)) for _ in range(3)]
    assert_matches_eager(Model(), *calls[0], device=device, more=calls[1:])


def test_writes_in_a_model_that_pytorch_has_rewritten():
    def eager(x, amount):
        return x.add_(amount).sum()

    add = registered("(Tensor(a!) x, float amount) -> Tensor", eager, lambda x, _: x.sum(), ["x"])
    bump = registered("(Tensor(a!) x) -> ()", lambda x: (x.add_(1), None)[1], mutates=["x"])

    def model(x):
        y = x.sin()
        bump(x)
        return opaque(add(y[1:], 2.0)), y

    x = torch.randn(4, 3)
    with pytest.warns(kilnrt.FallbackWarning):
        fast = assert_matches_eager(model, x, device="cpu", require_full_compilation=False)
    assert [fallback.target for fallback in fast.report.fallbacks] == ["tests.opaque.default"]


def test_state_is_changed_where_it_lies(device):
    bump = registered("(Tensor(a!) x) -> ()", lambda x: (x.add_(1), None)[1], mutates=["x"])
    assert kinds(assert_matches_eager(lambda x: bump(x), torch.randn(5), device=device)) == ["call"]


def test_every_call_runs_each_time_and_in_order(device):
    seen = []
    note = registered(
        "(Tensor x, int n) -> Tensor", lambda x, n: (seen.append(n), x + n)[1], lambda x, n: x + n
    )

    def model(x):
        fixed = torch.ones(4, device=x.device)
        note(x, 1)
        return note(fixed, 2) * note(fixed, 2) + note(x.sin(), 3)

    x = torch.randn(4, device=device)
    fast, want = kilnrt.compile(Call(model), [x]), model(x)
    assert seen == [1, 2, 2, 3]
    for _ in range(3):  # a GPU records its graphs after the first
        assert_close(fast(x), want)
    assert seen == [1, 2, 2, 3] * 4


def test_in_a_branch_and_after_a_size_from_data(device):
    twice = registered("(Tensor x) -> Tensor", lambda x: torch.cat([x, x]))

    def model(x):
        return twice(x[x > 0]), torch.cond(x.sum() > 0, twice, lambda x: -twice(x), (x,))

    assert_matches_eager(model, torch.rand(5), device=device, more=[(-torch.rand(5),)])


def test_precision_leaves_its_tensors_as_traced():
    seen = []
    op = registered("(Tensor x) -> Tensor", lambda x: (seen.append(x.dtype), x + 1)[1])
    x = torch.eye(8)
    fast = kilnrt.compile(Call(lambda x: op(x @ x) @ x), [x], precision="bfloat16")
    assert_close(fast(x), x + 1)
    assert set(seen) == {torch.float32}


def sized_by_data(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def in_autocast(op, x):
    with torch.autocast("cpu"):
        return op(x)


@pytest.mark.parametrize(
    ("op", "model", "reason"),
    [
        (registered("(Tensor x) -> Tensor", lambda x: x[x > 0], sized_by_data), None, "size of its result"),
        (registered("(Tensor x) -> Tensor", lambda x: x * 1j), None, "complex"),
        (registered("(Tensor x) -> Tensor", lambda x: x + 1), in_autocast, "autocast"),
        (
            registered("(Tensor(a!) x, Tensor y) -> ()", lambda x, y: (x.add_(y), None)[1], mutates=["x"]),
            lambda op, x: op(x[:2], x[2:]),
            "shares memory",
        ),
    ],
)
def test_refusals_name_the_operator(op, model, reason):
    model = Call(lambda x, model=model: model(op, x) if model else op(x))
    with pytest.raises(kilnrt.UnsupportedError, match=f"{op._qualname}: .*{reason}"):
        kilnrt.compile(model, [torch.randn(4)], require_full_compilation=True)


def test_failures_and_bad_registrations(tmp_path):
    op, x = registered("(Tensor x) -> Tensor", lambda x: x + 1), torch.ones(2)
    fast = kilnrt.compile(Call(op), [x])
    kilnrt.save(fast, tmp_path / "m.kiln")
    with pytest.raises(kilnrt.UnsupportedError, match=f"cannot hold a call of {op._qualname}"):
        kilnrt.save_onnx(Call(op), tmp_path / "m.onnx", [x])
    for function, error, message in [
        (lambda x: 1 / 0, ZeroDivisionError, "zero"),
        (lambda x: x[:1], kilnrt.Error, "but its fake kernel gives"),
        (None, kilnrt.UnsupportedError, op._qualname),
    ]:
        kilnrt.register_function(op, function, "cpu")
        with pytest.raises(error, match=message):
            fast(x)
    with pytest.raises(kilnrt.UnsupportedError, match=f'{op._qualname}, for which no function .* "cpu"'):
        kilnrt.load(tmp_path / "m.kiln")
    with pytest.warns(kilnrt.FallbackWarning):
        kilnrt.compile(Call(op), [x])
    for bad in [(op, abs, "tpu"), ("scale", abs, "cpu"), (3, abs, "cpu"), (op, "abs", "cpu")]:
        with pytest.raises(kilnrt.InputError):
            kilnrt.register_function(*bad)


@pytest.mark.gpu
def test_a_cuda_function_gets_the_callers_stream():
    streams, driver = [], ctypes.CDLL("libcuda.so.1")

    @ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(native.Invocation))
    def copy(user, pointer):
        call = pointer.contents
        x = call.arguments[0].tensor
        streams.append(call.stream)
        driver.cuMemcpyAsync(
            *map(ctypes.c_void_p, (call.outputs[0].data, x.data, 4 * x.shape[0], call.stream))
        )

    op = registered("(Tensor x) -> Tensor", torch.clone)
    kilnrt.register_function(op, copy, "cuda")
    fast = kilnrt.compile(Call(lambda x: op(x.sin()).cos()), [torch.randn(1 << 20, device="cuda")])
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for x in torch.randn(3, 1 << 20, device="cuda"):
            assert_close(fast(x), x.sin().cos())
    assert streams == [stream.cuda_stream] * 3


def with_every_collective(x):
    world, y = dist.group.WORLD, x * 2
    dist.all_reduce(y)
    return [
        result + 1
        for result in (
            y,
            collectives.all_gather_tensor(x, 1, world),
            collectives.reduce_scatter_tensor(x, "sum", 1, world),
            collectives.all_to_all_single(x.t().contiguous(), None, None, world),
            collectives.broadcast(x, dist.get_world_size() - 1, world),
            *collectives.all_reduce_coalesced([x, y], "max", world),
        )
    ]


def check_collectives(backend, device, rank, ranks, folder):
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    try:
        torch.manual_seed(rank)
        x, path = torch.randn(5, 4, device=device), f"{folder}/{rank}.kiln"
        program = torch.export.export(Call(with_every_collective), (x,), dynamic_shapes=(({0: Dim.AUTO},),))
        kilnrt.save(kilnrt.compile(program, require_full_compilation=True), path)
        fast = kilnrt.load(path)
        assert kinds(fast).count("call") == 6
        for rows in (7, *[5] * 10):
            x = torch.randn(rows, 4, device=device)
            assert_close(fast(x), with_every_collective(x))

        def partly(x):
            return opaque(collectives.all_reduce(x.sin(), "sum", dist.group.WORLD) + 1)

        with pytest.warns(kilnrt.FallbackWarning, match="keeps collectives in PyTorch"):
            assert_close(kilnrt.compile(Call(partly), [x])(x), partly(x))
    finally:
        dist.destroy_process_group()


def test_collectives_between_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = f"""
import os, torch._dynamo, test_functions
child = os.fork()
test_functions.check_collectives("gloo", "cpu", int(child == 0), 2, {str(tmp_path)!r})
assert child == 0 or os.waitpid(child, 0)[1] == 0
print("matches")
"""
    assert run_python("-c", script, cwd=Path(__file__).parent, timeout=300).count("matches") == 2


@pytest.mark.gpu
def test_collectives_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with torch.cuda.stream(torch.cuda.Stream()):
        check_collectives("nccl", "cuda", 0, 1, tmp_path)
