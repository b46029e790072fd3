"""`quantize=`, which quantises a model that is not quantised yet."""

import copy

import pytest
import torch
from torch import nn, randn
from torchvision.models.resnet import BasicBlock

import kilnrt
from harness import copies_on, torch_device
from kilnrt.dynamo_backend import backend
from test_quantization import distance, mlp, widest_held


def convolutional():
    downsample = nn.Sequential(nn.Conv2d(16, 32, 1, 2), nn.BatchNorm2d(32))
    stem = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(
        *stem, BasicBlock(16, 16), BasicBlock(16, 32, 2, downsample), nn.AdaptiveAvgPool2d(1)
    )
    model(randn(8, 3, 16, 16))  # gives the norms statistics
    return model.eval()


@pytest.mark.parametrize(
    ("scheme", "calibrates", "loss"),
    [
        ("int8", False, 0.01),
        ("int8", True, 0.02),
        ("fp8", False, 0.08),
        ("fp8", True, 0.08),
        ("int4", False, 0.12),
        ("int4", True, 0.12),
    ],
)
def test_linear_layers(scheme, calibrates, loss, device):
    model, x = mlp().to(torch_device(device)), randn(20, 128, device=torch_device(device))
    before = copy.deepcopy(model.state_dict())
    settings = {"quantize": scheme, "calibration": [(x,), x * 0.5] if calibrates else None}
    inputs = [kilnrt.Input(min_shape=(1, 128), opt_shape=(20, 128), max_shape=(64, 128))]
    fast = kilnrt.compile(model, inputs, device=device, require_full_compilation=True, **settings)
    oracle = kilnrt.quantized_program(model, inputs, **settings).module()
    for rows in (x, x[:1]):
        assert distance(fast(rows), oracle(rows)) < 5e-3
    assert 1e-4 < distance(fast(x), model(x)) < loss
    assert widest_held(fast) <= 256 * 128 / 32
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_convolutions_hand_on_int8(device):
    model, x = convolutional(), randn(4, 3, 16, 16)
    program = kilnrt.quantized_program(model, [x], quantize="int8", calibration=[[x]])
    calls = [str(node.target) for node in program.graph.nodes]
    assert calls.count("kilnrt.dequantize.default") == 5
    assert "aten.batch_norm.default" not in calls
    assert program.state_dict["0.weight"].dtype == torch.float32
    fast = kilnrt.compile(program, device=device, require_full_compilation=True)
    got = fast(copies_on(device, x))
    assert distance(got, program.module()(x)) < 5e-3
    assert distance(got, model(x)) < 0.05


def test_a_large_window_on_few_channels_is_int8_from_the_cpu(device):
    model, x = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.ReLU()).eval(), randn(2, 3, 21, 18)
    program = kilnrt.quantized_program(model, [x], quantize="int8", calibration=[[x]])
    assert torch.int8 in {weight.dtype for weight in program.state_dict.values()}
    got = kilnrt.compile(program, device=device, require_full_compilation=True)(copies_on(device, x))
    assert distance(got, program.module()(x)) < 1e-5
    assert distance(got, model(x)) < 0.02


def test_a_large_window_on_few_channels_stays_wide_for_a_gpu():
    model, x = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.Conv2d(16, 16, 3)).eval(), randn(2, 3, 21, 18)
    program = kilnrt.quantized_program(model, [x], quantize="int8", calibration=[[x]], device="cuda")
    assert [weight.size(1) for weight in program.state_dict.values() if weight.dtype == torch.int8] == [16]


def test_no_sums_are_stored_where_two_branches_meet():
    model, x = convolutional()[-2], randn(4, 16, 8, 8)
    fast = kilnrt.compile(model, [x], quantize="int8", calibration=[[x]])
    assert [step.epilogue for step in fast.steps if step.kind == "convolution"] == [True] * 3


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)
        self.head.weight = self.table.weight
        self.mixer = nn.Parameter(randn(256, 256) / 16)
        self.eval()

    def forward(self, tokens):
        return self.head(self.table(tokens) @ self.mixer)


def test_methods_and_tied_layers_hold_one_narrow_weight(tmp_path):
    model, tokens = Tied(), {"one": [torch.tensor([3])], "many": [torch.arange(9)]}
    fast = kilnrt.compile(dict.fromkeys(tokens, model), tokens, quantize="int4")
    assert distance(fast.methods["many"](torch.arange(9)), model(torch.arange(9))) < 0.12
    kilnrt.save(fast, tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < 1.15 * (2048 * 256 + 256 * 256 / 2)


def test_calibration_spares_the_busiest_inputs_of_int4_weights_in_every_method():
    model, sizes = mlp(), torch.ones(128).index_fill(0, torch.arange(0, 128, 32), 30)
    x, samples = randn(50, 128) * sizes, {"calibrated": [randn(200, 128) * sizes]}
    models, inputs = dict.fromkeys(["other", "calibrated"], model), {"other": [x], "calibrated": [x]}
    fast = kilnrt.compile(models, inputs, quantize="int4", calibration=samples)
    plain = kilnrt.compile(model, [x], quantize="int4")
    assert torch.equal(fast.methods["other"](x), fast.methods["calibrated"](x))
    assert distance(fast.methods["other"](x), model(x)) < 0.85 * distance(plain(x), model(x))


def test_refit_takes_another_quantized_program():
    x, other = randn(3, 128), mlp()
    fast = kilnrt.compile(mlp(), [x], quantize="int4")
    program = kilnrt.quantized_program(other, [x], quantize="int4")
    kilnrt.refit(fast, program.state_dict)
    assert distance(fast(x), program.module()(x)) < 1e-5


def test_calibration_leaves_state_and_arguments_alone():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x.mul_(2))

    model, x = Counting(64, 64).eval(), torch.ones(2, 64)
    model.register_buffer("calls", torch.zeros(()))
    kilnrt.compile(model, [x], quantize="fp8", calibration=[x])
    assert model.calls == 0
    assert (x == 1).all()


def test_compare_finds_the_layer_that_loses_accuracy():
    model, x = mlp(), randn(8, 128)
    assert kilnrt.compare(model, [x], quantize="int8").first_difference is None
    # A large weight that meets only zeros leaves the rest of its row no levels.
    model[0].weight[0], model[0].bias[0], model[2].weight[:, 0] = 0, 0, 30
    assert kilnrt.compare(model, [x], quantize="int8").first_difference.node == "linear_1"


def test_torch_compile_takes_the_option():
    model, x = mlp(), randn(8, 128)
    torch.compiler.reset()
    fast = torch.compile(model, backend=backend, options={"quantize": "int8"})
    assert 1e-4 < distance(fast(x), model(x)) < 0.01


def test_bad_requests_say_what_to_do():
    model, x = mlp(), randn(2, 128)
    for settings, message in [
        ({"quantize": "int3"}, "must be one of"),
        ({"quantize": "int4", "calibration": [x / 0]}, "no finite range"),
        ({"quantize": "fp8", "calibration": []}, "calibration is empty"),
        ({"quantize": "fp8", "calibration": [x, randn(2, 5)]}, r"calibration\[1\] does not suit"),
        ({"quantize": "fp8", "calibration": [x / 0]}, "no finite range"),
    ]:
        with pytest.raises(kilnrt.InputError, match=message):
            kilnrt.compile(model, [x], **settings)
    with pytest.warns(UserWarning, match="changed nothing"):
        kilnrt.compile(nn.Linear(8, 8).eval(), [randn(2, 8)], quantize="int8")
    with pytest.warns(UserWarning, match="quantize='int8'"):
        kilnrt.compile(model, [x], enabled_precisions={torch.int8})


@pytest.mark.parametrize(
    ("build", "shape", "scheme", "pairs"),
    [
        (convolutional, (4, 3, 16, 16), "int8", True),
        (mlp, (8, 128), "fp8", True),
        (mlp, (8, 128), "int4", False),
    ],
)
def test_onnx_has_quantize_linear(build, shape, scheme, pairs, tmp_path):
    import onnx
    import onnxruntime

    x, path = randn(shape), tmp_path / "model.onnx"
    program = kilnrt.quantized_program(build(), [x], quantize=scheme, calibration=[x] if pairs else None)
    kilnrt.save_onnx(program, path)
    onnx.checker.check_model(path, full_check=True)
    assert (
        {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in onnx.load(path).graph.node}
    ) == pairs
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    (got,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert distance(torch.from_numpy(got), program.module()(x)) < 5e-3
