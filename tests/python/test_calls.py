"""Calling a compiled model: its arguments, its results, and what is refused."""

import collections
import dataclasses
import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import kilnrt
from harness import Call, assert_close, copies_on, torch_device

Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Box:
    size: torch.Tensor
    label: torch.Tensor | None = None


torch.export.register_dataclass(Box, serialized_type_name="test_calls.Box")


def compile_on(device, model, *example, **options):
    model = model if isinstance(model, nn.Module) else Call(model)
    return kilnrt.compile(
        model.to(torch_device(device)), copies_on(device, example), device=device, **options
    )


class Nested(nn.Module):
    def forward(self, pair, table, nothing, *, box, factor):
        total = pair.low + pair.high[0] * table["a"] - table["b"]
        return {"pair": Pair(total * factor, None), "rest": [Box(box.size + 1), 3, "text", float("inf")]}


def nested_arguments():
    low, high, a, b, size = torch.randn(5, 3)
    return (Pair(low, [high]), {"a": a, "b": b}, None), {"box": Box(size), "factor": 2.0}


def test_nested_keyword_and_constant_arguments(device):
    args, kwargs = copies_on(device, nested_arguments())
    fast = kilnrt.compile(Nested().eval(), args, kwarg_inputs=kwargs, device=device)
    (pair, table, _), kwargs = copies_on(device, nested_arguments())
    want = Nested()(pair, table, None, **kwargs)
    got = fast(pair, nothing=None, factor=2.0, table=dict(reversed(table.items())), box=kwargs["box"])
    assert type(got["pair"]) is Pair and got["pair"].high is None
    assert type(got["rest"][0]) is Box and got["rest"][1:] == want["rest"][1:]
    assert_close([got["pair"], got["rest"][0]], [want["pair"], want["rest"][0]])

    for wrong, cause in [
        ({"factor": 3.0}, "'factor': expected 2.0.*got 3.0"),
        ({"factor": 2}, "'factor': expected 2.0.*got 2"),
        ({"nothing": pair.low}, "'nothing': expected None"),
        ({"table": {"a": pair.low}}, r"'table': expected the keys \['a', 'b'\]"),
        ({"pair": Pair(pair.low, pair.high * 2)}, r"'pair\[1\]': expected 1 items, got 2"),
        ({"pair": pair.low}, "'pair': expected a .*got Tensor"),
        ({"box": Box(pair.low, pair.low)}, "'box': expected the structure"),
        ({"extra": 1}, "expected 5 arguments.*extra="),
    ]:
        with pytest.raises(kilnrt.InputError, match=cause):
            fast(**{"pair": pair, "table": table, "nothing": None, **kwargs, **wrong})


def test_numbers_that_vary(device):
    def model(x, n):
        return x[:n] * n, n + 1, x.sum().item(), (x[0] > 0).item()

    x = torch.arange(8.0, device=torch_device(device))
    fast = compile_on(device, model, x, 3, dynamic_shapes=((None, Dim.DYNAMIC(max=8)),))
    got = fast(x, 5)
    assert_close(got[0], x[:5] * 5)
    assert [(type(number), number) for number in got[1:]] == [(int, 6), (float, 28.0), (bool, False)]
    for wrong in (2.5, -1, 9):
        with pytest.raises(kilnrt.InputError, match="args_1"):
            fast(x, wrong)


def test_results_are_the_callers_to_keep(device):
    x = torch.randn(3, device=torch_device(device))
    fast = compile_on(device, lambda x: (x, x + 1, x + 1), x)
    results = [tensor for _ in range(3) for tensor in fast(x)]
    assert len({tensor.data_ptr() for tensor in [x, *results]}) == 10


@pytest.mark.parametrize("kind", [torch.as_tensor, lambda x: x.cpu().numpy()], ids=["torch", "numpy"])
def test_new_sizes_leave_nothing_for_the_garbage_collector(kind, device):
    x = torch.randn(1300, 2, device=torch_device(device))
    fast = compile_on(device, lambda x: (x + 1, x[1:].T), x, dynamic_shapes=(({0: Dim.DYNAMIC},),))
    gc.collect()
    gc.disable()
    try:
        # The first calls make what is kept, and refill the free lists that a collection empties.
        for rows in range(1300, 1200, -1):
            fast(kind(x[:rows]))
        before = gc.get_count()[0]
        # More sizes than are remembered, and some that come back.
        for rows in [*range(3, 1300), 3, 3, 1299, 1298, 1298]:
            assert [result.shape for result in fast(kind(x[:rows]))] == [(rows, 2), (2, rows - 1)]
        assert gc.get_count()[0] - before < 100
    finally:
        gc.enable()
    assert_close(fast(kind(x[:1297])), (x[:1297] + 1, x[1:1297].T))


def test_the_engine_has_its_own_weights_and_tells_inputs_apart(device):
    class Model(nn.Linear):
        def forward(self, a, b):
            return super().forward(a) - 2 * b

    model = Model(3, 3).eval().to(torch_device(device))
    a, b = torch.randn(2, 3, device=torch_device(device))
    fast, want = kilnrt.compile(model, [a, a], device=device), model(a, b)
    model.weight.zero_()
    assert_close(fast(a, b), want)


LAYOUTS = {
    "transposed": lambda memory: memory[:12].view(4, 3).T,
    "gapped": lambda memory: memory[:24:2].view(3, 4),
    "misaligned": lambda memory: memory[1:13].view(3, 4),
    "negated": lambda memory: torch._neg_view(memory[:12].view(3, 4)),
}


@pytest.mark.emulated
def test_any_layout_is_read_and_written_back(device):
    def model(x, y):
        return x.mul_(y).sum(0)

    fast = compile_on(device, model, torch.randn(3, 4), torch.randn(3, 4))
    for view in [*LAYOUTS.values()] * 2:
        theirs, row = torch.randn(24), torch.randn(4)
        ours, our_row = copies_on(device, (theirs, row))
        assert_close(fast(view(ours), our_row.expand(3, 4)), model(view(theirs), row.expand(3, 4)))
        assert_close(ours, theirs)

    memory = torch.randn(4, 6, device=torch_device(device))
    fast(memory[:, ::2].T, memory[:, 1::2].T)
    for a, b in [(memory.view(6, 4)[:3], memory.view(6, 4)[2:5]), (memory[:, :3].T, memory[:3, :4])]:
        with pytest.raises(kilnrt.InputError, match="shares memory"):
            fast(a, b)


class Lender:
    """An array that is known only through DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.emulated
def test_numpy_and_dlpack_arrays(device):
    fast = compile_on(
        device, lambda x, h: (x.add_(1) * 2, h * 2), torch.randn(2, 3), torch.randn(2).bfloat16()
    )
    half = torch.tensor([1.5, -3], dtype=torch.bfloat16, device=torch_device(device))
    start = np.arange(6, dtype=np.float32).reshape(2, 3)
    tensor = torch.tensor(start, device=torch_device(device))
    for x in (start.copy(), np.asfortranarray(start), start.astype(">f4"), Lender(tensor)):
        doubled, widened = fast(x, Lender(half))
        np.testing.assert_array_equal(doubled, 2 * start + 2, strict=True)
        np.testing.assert_array_equal(widened, np.float32([3, -6]), strict=True)
        np.testing.assert_array_equal(tensor.cpu() if isinstance(x, Lender) else x, start + 1)
    for wrong, cause in [
        (np.broadcast_to(start, (2, 3)), "read-only"),
        (start.astype(complex), "expected dtype float32, got complex128"),
        (start.tolist(), "expected a tensor, got list"),
        (tensor.to_sparse(), "expected a dense tensor"),
        (tensor.to("meta"), "got one on meta"),
    ]:
        with pytest.raises(kilnrt.InputError, match=cause):
            fast(wrong, half)


def test_input_ranges_and_sizes_that_must_agree(device):
    class Model(nn.Module):
        def forward(self, x, *, y):
            return x.sum(1) + y

    x = kilnrt.Input(min_shape=(1, 2), opt_shape=(1, 3), max_shape=(4, 5), dtype=torch.float64)
    y = kilnrt.Input(min_shape=(1,), opt_shape=(1,), max_shape=(4,))
    fast = kilnrt.compile(Model().eval(), [x], kwarg_inputs={"y": y}, device=device)

    def call(rows, columns, length):
        x, y = torch.randn(rows, columns, dtype=torch.float64), torch.randn(length)
        assert_close(fast(x.to(torch_device(device)), y=y.to(torch_device(device))), Model()(x, y=y))

    for sizes in [(5, 3, 5), (2, 1, 2), (2, 6, 2), (2, 3, 3)]:
        with pytest.raises(kilnrt.InputError, match="'[xy]'"):
            call(*sizes)
    for sizes in [(1, 2, 1), (4, 5, 4)]:
        call(*sizes)
    with pytest.raises(kilnrt.InputError, match="min <= opt <= max"):
        kilnrt.Input(min_shape=(3,), max_shape=(2,))


@pytest.mark.emulated
def test_a_bad_index_is_reported_once(device):
    table = nn.Embedding(4, 2).eval()
    good, bad = torch.tensor([[3], [4]], device=torch_device(device))
    fast = compile_on(device, table, good)
    with pytest.raises(kilnrt.InputError, match="index"):
        fast(bad)
        fast.synchronize()
    with pytest.raises(kilnrt.InputError, match="index"):
        fast(bad).cpu()
        fast(good)
    with pytest.raises(kilnrt.InputError, match="index"):
        fast(np.array([-5]))
    assert_close(fast(good), table(good))
    fast.synchronize()


def test_random_numbers_follow_torchs_seed(device):
    x = torch.zeros(16, device=torch_device(device))
    fast = compile_on(device, torch.rand_like, x)

    def draws():
        torch.manual_seed(1)
        return torch.stack([fast(x) for _ in range(3)])

    first = draws()
    assert torch.equal(first, draws())
    assert len(first.unique(dim=0)) == 3
    assert not np.array_equal(fast(np.zeros(16, "f4")), fast(np.zeros(16, "f4")))


def test_an_operator_with_no_converter_is_decomposed_or_named():
    class Hopeless(nn.Module):
        def forward(self, x):
            return torch.ops.test_calls.cube(torch.linalg.eigvalsh(x))

    library = torch.library.Library("test_calls", "DEF")
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x * x * x, "CompositeImplicitAutograd")

    x = torch.randn(3)
    program = torch.export.export(Call(torch.ops.test_calls.cube), (x,))
    assert "cube" in str(program.graph)
    assert_close(kilnrt.compile(program, require_full_compilation=True)(x), x**3)
    with pytest.raises(kilnrt.UnsupportedError, match=r"aten\.linalg_eigvalsh.*test_calls\.py") as caught:
        kilnrt.compile(Hopeless().eval(), [torch.eye(2)], require_full_compilation=True)
    assert "cube.default" not in str(caught.value)


def test_the_plan_can_be_read():
    fast = kilnrt.compile(nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), [torch.randn(4, 8)])
    assert [(step.kind, step.epilogue) for step in fast.steps] == [("matmul", True)]
    assert "0.weight" in fast.describe("network")
    assert "matmul" in fast.describe("plan").lower()


@pytest.mark.gpu
def test_work_follows_the_current_stream(device):
    x = torch.zeros(1 << 20, device=device)
    fast = kilnrt.compile(Call(lambda x: x + 1), [x])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(3):
            torch.cuda._sleep(20_000_000)
            assert fast(x.fill_(value)).min().item() == value + 1


@pytest.mark.gpu
def test_host_tensors_on_a_gpu(device):
    x, scale = torch.ones(3, device=device), torch.tensor(2.0)
    fast = kilnrt.compile(Call(lambda x, scale: (x * scale, (x + 1).cpu())), [x, scale])
    on_gpu, on_host = fast(x, scale)
    assert (on_gpu.device.type, on_host.device.type) == ("cuda", "cpu")
    assert_close([on_gpu, on_host], [x * 2, x + 1])


def test_running_out_of_memory_is_survived(device):
    def model(x, n):
        return (x * torch.arange(n, device=x.device)).cumsum(0)[-1]

    x = torch.ones(1, device=torch_device(device))
    fast = compile_on(device, model, x, 4, dynamic_shapes=((None, Dim.DYNAMIC),))
    for _ in range(2):
        with pytest.raises(kilnrt.Error, match="memory"):
            fast(x, 1 << (36 if device == "cuda" else 48))
        assert fast(x, 4).item() == 6


def test_opt_einsum_does_not_fix_a_dynamic_size(monkeypatch):
    monkeypatch.setattr(torch.backends.opt_einsum, "enabled", True)
    function = Call(lambda x: torch.einsum("ij,kj,kl->il", x, x, x))
    fast = kilnrt.compile(function, [kilnrt.Input(min_shape=(2, 3), max_shape=(9, 3))], device="cpu")
    x = torch.randn(5, 3)
    assert_close(fast(x), function(x))
    assert torch.backends.opt_einsum.enabled
