"""Weights beyond a budget stay on the host, and are fetched in each call."""

import re

import pytest
import torch
from torch import nn

import kilnrt
from custom_ops import opaque
from harness import Call, assert_close, copies_on

WIDTH = 128
MATRIX = 4 * WIDTH * WIDTH


class Model(nn.Module):
    """With weights that are read as they are, folded, looked up, and used twice."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.scaled = nn.Parameter(torch.randn(WIDTH, WIDTH) / 30)
        self.eval()

    def forward(self, ids):
        x = self.table(ids)
        for layer in (*self.layers, self.layers[1]):
            x = x + layer(x).tanh()
        return x @ self.scaled.sin()


def resident_bytes(fast):
    """Of the matrices that calls read. One that only folding reads is not kept on the GPU."""
    buffers, _, steps = fast.describe("plan").partition("segment\n")
    pattern = rf"^(b\d+): (?:constant|folded) float32\[{WIDTH}, {WIDTH}\](?! on the host)"
    return MATRIX * len({*re.findall(pattern, buffers, re.MULTILINE)} & {*re.findall(r"b\d+", steps)})


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("the CPU's weights are on the host already")
    return device


@pytest.mark.emulated
def test_budgets_refits_and_files(gpu, tmp_path):
    model, ids = Model(), kilnrt.Input(min_shape=(1,), opt_shape=(3,), max_shape=(9,), dtype=torch.int64)

    def check(engine, resident):
        assert resident_bytes(engine) == resident * MATRIX
        for count in (3, 3, 5, 5):  # the second of each is replayed from a graph
            x = torch.randint(WIDTH, (count,))
            assert_close(engine(copies_on(gpu, x)), model(x))

    fast = kilnrt.compile(model, [ids], device=gpu, weight_budget=4 * MATRIX + 5)
    check(fast, resident=4)
    with kilnrt.runtime.weight_streaming(fast) as streaming:
        assert streaming.total_device_budget == 8 * MATRIX
        streaming.device_budget = 0
        kinds = [step.kind for step in fast.steps]
        # The table is read in place, and the fetches run three ahead of their use.
        assert kinds.count("fetch") == 8 and kinds[:3] == ["fetch"] * 3 and kinds[3] != "fetch"
        model = Model()
        kilnrt.refit(fast, model.state_dict())
        check(fast, resident=0)
        kilnrt.save(fast, tmp_path / "m.kiln")
    assert fast.weight_budget == 4 * MATRIX + 5
    fast.set_weight_budget(None)
    check(fast, resident=8)
    check(kilnrt.load(tmp_path / "m.kiln", gpu, weight_budget=2 * MATRIX), resident=2)


@pytest.mark.emulated
def test_methods_and_the_engines_of_a_split_model_share_the_budget(gpu):
    layers, x = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).eval(), torch.randn(2, WIDTH)
    methods = {"all": layers, "last": layers[1:].eval()}
    fast = kilnrt.compile(methods, {name: [x] for name in methods}, device=gpu, weight_budget=2 * MATRIX)
    assert [resident_bytes(method) for method in fast.methods.values()] == [2 * MATRIX, MATRIX]
    assert_close(fast.methods["last"](copies_on(gpu, x)), layers[1:](x))

    split = nn.Sequential(layers[:2], Call(opaque), layers[2:]).eval()
    with pytest.warns(kilnrt.FallbackWarning):
        fast = kilnrt.compile(split, [x], device=gpu, weight_budget=2 * MATRIX)
    assert [resident_bytes(engine) for engine in fast.engines] == [MATRIX, MATRIX]
    assert_close(fast(copies_on(gpu, x)), split(x))


def test_settings():
    model, x = nn.Linear(WIDTH, WIDTH).eval(), torch.randn(2, WIDTH)
    fast = kilnrt.compile(model, [x], enable_weight_streaming=True)
    with kilnrt.runtime.weight_streaming(fast) as streaming:
        streaming.device_budget = streaming.get_automatic_weight_streaming_budget()
        assert streaming.device_budget == streaming.total_device_budget == 0
        assert_close(fast(x), model(x))
    for bad in (-1, 0.5, "half"):
        with pytest.raises(kilnrt.InputError, match="a number of bytes"):
            fast.set_weight_budget(bad)
    with pytest.raises(kilnrt.InputError, match="cannot be streamed"):
        kilnrt.compile(model, [x], device="cuda-emulated", weight_budget=0, share_weights=True)


@pytest.mark.gpu
def test_streamed_weights_leave_the_gpu():
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(16))).half().eval()
    x = torch.randn(8, 4096, device="cuda").half()
    fast = kilnrt.compile(model, [kilnrt.Input(x.shape, dtype=x.dtype)], device="cuda")
    want = fast(x)
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    fast.set_weight_budget(0)
    for _ in range(3):
        assert_close(fast(x), want)
    # Of sixteen weights, three have room at a time.
    assert torch.cuda.mem_get_info()[0] - free > 8 * model[0].weight.nbytes
