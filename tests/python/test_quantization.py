"""Models that come quantised, in each dialect. The oracle is the quantised model in eager PyTorch."""

import copy

import pytest
import torch
from torch import nn, randn
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim
from torchao import quantization as ao
from torchao.quantization.pt2e import quantize_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import kilnrt
from harness import Call, Case, assert_close, cases, copies_on, torch_device
from kilnrt.dynamo_backend import backend

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
pt2e, affine = torch.ops.quantized_decomposed, torch.ops.torchao


def distance(got, want):
    return float((got.cpu().double() - want.cpu().double()).norm() / want.cpu().double().norm())


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def compiled(model, x, device, **options):
    return kilnrt.compile(model, [x], device=device, require_full_compilation=True, **options)


def widest_held(module):
    """The most elements in any float tensor that the engine keeps from call to call."""
    lines = [
        line for line in module.describe("plan").splitlines() if " constant " in line or " folded " in line
    ]
    sizes = [
        line.partition("[")[2].partition("]")[0]
        for line in lines
        if "float8" not in line and "float" in line.split('"')[0]
    ]
    return max(
        (torch.tensor([int(n) for n in size.split(",") if n]).prod().item() for size in sizes), default=0
    )


@pytest.mark.emulated
@pytest.mark.parametrize(("version", "beyond"), [("2.12.1+cu130", torch.nan), ("2.13.0", 448), ("3.0", 448)])
def test_e4m3_overflows_as_in_the_pytorch_that_exported(version, beyond, monkeypatch):
    x = torch.tensor([1, 464, 465, -torch.inf, torch.nan])
    model = Call(lambda x: (x.to(E4M3).float(), torch.empty(5, dtype=E4M3).copy_(x).float()))
    program = torch.export.export(model, (x,))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    for got in kilnrt.compile(program, device="cpu", require_full_compilation=True)(x):
        torch.testing.assert_close(got, torch.tensor([1, 448, beyond, -beyond, torch.nan]), equal_nan=True)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_float8_converts_every_number_as_eager_does(dtype, device):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    exact = codes.float().nan_to_num(0, 65536, -65536).sort().values
    ties = torch.cat(
        [(exact[1:] + exact[:-1]) / 2, torch.tensor([464, -464, 480, 1e30, torch.inf, -torch.inf, torch.nan])]
    )
    x = torch.cat([exact, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    model = Call(lambda codes, x: (codes.float(), x.to(dtype), x.to(dtype).bfloat16()))
    arguments = copies_on(device, (codes, x))
    for got, want in zip(
        kilnrt.compile(model, arguments, device=device)(*arguments), model(codes, x), strict=True
    ):
        assert got.dtype == want.dtype
        torch.testing.assert_close(got.cpu().float(), want.float(), rtol=0, atol=0, equal_nan=True)


def test_numpy_gets_float8_as_float32_and_unsigned_types_as_they_are(tmp_path):
    x = torch.arange(256, dtype=torch.uint8).view(E4M3).float()
    model = Call(
        lambda x: (
            x.to(E4M3),
            x.to(E5M2),
            *(x.nan_to_num().int().to(t) for t in (torch.uint16, torch.uint32)),
        )
    )
    kilnrt.save(compiled(model, x, "cpu"), tmp_path / "model.kiln")
    for got, want in zip(kilnrt.load(tmp_path / "model.kiln")(x.numpy()), model(x), strict=True):
        want = want.float() if want.is_floating_point() else want
        torch.testing.assert_close(torch.from_numpy(got), want, rtol=0, atol=0, equal_nan=True)


def round_trip(x, mapping, block, dtype=torch.int8, scale_dtype=None):
    scale, zero = affine.choose_qparams_affine(
        x, mapping, block, dtype, None, None, None, scale_dtype, torch.int32
    )
    q = affine.quantize_affine(x, block, scale, zero, dtype)
    return scale, zero, q, affine.dequantize_affine(q, block, scale, zero, dtype, None, None, x.dtype)


def float8_round_trip(x, block):
    scale = affine.choose_scale_float8(x, block, E4M3, torch.float32, 1e-3, 2.0)
    q = affine.quantize_affine_float8_non_decomposed(x, scale)
    return q.float(), affine.dequantize_affine_float8_non_decomposed(q, scale, x.dtype)


def per_tensor(x, dtype, low, high, zero):
    q = pt2e.quantize_per_tensor(x, 0.25, zero, low, high, dtype)
    return q, pt2e.dequantize_per_tensor(q, 0.25, zero, low, high, dtype)


def per_channel(x, scales, zeros):
    q = pt2e.quantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8)
    return q, pt2e.dequantize_per_channel(q, scales, zeros, 1, -128, 127, torch.int8)


def chosen_per_tensor(x, choose):
    scale, zero = choose.tensor(x, 0, 255, 1e-7, torch.uint8)
    q = pt2e.quantize_per_tensor.tensor(x, scale, zero, 0, 255, torch.uint8)
    return q, pt2e.dequantize_per_tensor.tensor(q, scale, zero, 0, 255, torch.uint8)


def per_token(x):
    scale, zero = pt2e.choose_qparams_per_token_asymmetric(x, torch.int8)
    q = pt2e.quantize_per_token(x, scale, zero, -128, 127, torch.int8)
    return q, pt2e.dequantize_per_token(q, scale, zero, -128, 127, torch.int8, torch.float32)


def per_group(x, scales, zeros):
    q = pt2e.quantize_per_channel_group(x, scales, zeros, -8, 7, torch.int8, 4)
    return q, pt2e.dequantize_per_channel_group(q, scales, zeros, -8, 7, torch.int8, 4, torch.float32)


TIES = torch.cat([torch.arange(-300, 300) / 8, torch.tensor([torch.inf, -torch.inf])])


@cases(
    Case("symmetric_rows", lambda x: round_trip(x, "SYMMETRIC", [1, 1, 24]), randn(2, 3, 24)),
    Case("asymmetric_groups", lambda x: round_trip(x, "ASYMMETRIC", [1, 8], torch.uint8), randn(3, 24)),
    Case("half_scales", lambda x: round_trip(x, "ASYMMETRIC", [2, 8]), randn(4, 24).bfloat16()),
    Case("wide_levels", lambda x: round_trip(x, "SYMMETRIC", [3, 8], torch.int16), randn(3, 8)),
    Case("rows_of_zeros", lambda x: round_trip(x, "SYMMETRIC", [1, 8]), torch.zeros(2, 8)),
    Case(
        "any_rows",
        lambda x: round_trip(x, "ASYMMETRIC", [1, 8]),
        randn(3, 8),
        dynamic=({0: Dim("n")},),
        more=[(randn(7, 8),)],
    ),
    Case("float8_blocks", lambda x: float8_round_trip(x, [2, 4]), randn(4, 12)),
    Case("per_tensor", lambda x: per_tensor(x, torch.int8, -100, 127, 3), TIES, marks=pytest.mark.emulated),
    Case("per_tensor_unsigned", lambda x: per_tensor(x, torch.uint8, 0, 255, 131), TIES),
    Case("per_channel", per_channel, randn(2, 3, 5), torch.rand(3) / 50 + 0.01, torch.tensor([-3, 0, 9])),
    Case("chosen", lambda x: chosen_per_tensor(x, pt2e.choose_qparams), randn(4, 9)),
    Case("chosen_symmetric", lambda x: chosen_per_tensor(x, pt2e.choose_qparams_symmetric), randn(4, 9)),
    Case("per_token", per_token, randn(2, 3, 16)),
    Case("per_group", per_group, randn(3, 8), torch.rand(3, 2) + 0.1, int8(3, 2) // 32),
    Case(
        "int8_product",
        lambda a, b: torch._int_mm(a, b.t()),
        int8(19, 48),
        int8(32, 48),
        marks=pytest.mark.emulated,
    ),
    Case(
        "float8_product",
        lambda a, b: (a.to(E4M3) @ b.to(E4M3)).float(),
        int8(5, 16) / 32 // 1,
        int8(16, 16) / 32 // 1,
    ),
    Case(
        "product_in_int32",
        lambda a, b: out_dtype(torch.ops.aten.mm.default, torch.int32, a, b),
        int8(19, 48),
        int8(48, 32),
    ),
    Case(
        "unsigned_product",
        lambda a, b: out_dtype(torch.ops.aten.mm.default, torch.int32, a, b),
        int8(19, 48).to(torch.uint8),
        int8(48, 32),
    ),
    Case("int8_product_beyond_float32", torch._int_mm, int8(17, 2104) | 125, (int8(2104, 8) | 125).abs()),
)
def test_operators_round_as_eager_does(case, device):
    case.check(device)


def mlp(dtype=torch.float32):
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 128)).to(dtype).eval()


def float8_dynamic(granularity):
    """torchao's config asks for a GPU, though its tensors and their operators need none."""
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    def apply(model):
        settings = QuantizeTensorToFloat8Kwargs(granularity=granularity)
        for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
            weight = ao.Float8Tensor.from_hp(
                layer.weight,
                granularity=granularity,
                mm_config=ao.Float8MMConfig(),
                act_quant_kwargs=settings,
            )
            layer.weight = nn.Parameter(weight, requires_grad=False)

    return apply


def configured(config, **settings):
    if "set_inductor_config" in config.__dataclass_fields__:
        settings["set_inductor_config"] = False
    return lambda model: ao.quantize_(model, config(**settings))


INT4_GROUPS = {"weight_dtype": torch.int4, "granularity": ao.PerGroup(32)}
SCHEMES = {
    "int8_weights": configured(ao.Int8WeightOnlyConfig),
    "int8_groups": configured(ao.Int8WeightOnlyConfig, granularity=ao.PerGroup(64)),
    "int8_dynamic": configured(ao.Int8DynamicActivationInt8WeightConfig),
    "int8_asymmetric": configured(
        ao.Int8DynamicActivationInt8WeightConfig, act_mapping_type=ao.MappingType.ASYMMETRIC
    ),
    "float8_weights": configured(ao.Float8WeightOnlyConfig),
    "float8_tensors": float8_dynamic(ao.PerTensor()),
    "int4_groups": configured(ao.IntxWeightOnlyConfig, **INT4_GROUPS, mapping_type=ao.MappingType.ASYMMETRIC),
    "int8_times_int4": configured(ao.Int8DynamicActivationIntxWeightConfig),
}
ON_A_GPU = {
    "float8_rows": configured(ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow()),
    "float8_blocks": configured(
        ao.Float8DynamicActivationFloat8WeightConfig,
        granularity=[ao.PerBlock([1, 128]), ao.PerBlock([128, 128])],
    ),
    "int4_tiles": configured(ao.Int4WeightOnlyConfig, int4_packing_format="tile_packed_to_4d"),
}


def quantized_mlp(scheme, device, dtype=torch.float32):
    model = mlp(dtype).to(torch_device(device))
    (SCHEMES | ON_A_GPU)[scheme](model)
    # A GPU sums float8 products with fewer digits, which a second layer's coarse levels would magnify.
    if device == "cuda" and scheme in ("float8_tensors", "float8_rows", "float8_blocks"):
        model = model[:2].eval()
    return model, randn(2, 16, 128, dtype=dtype, device=torch_device(device))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_torchao_models_compile_as_they_are(scheme, device, tmp_path):
    model, x = quantized_mlp(scheme, device)
    fast = compiled(model, x, device)
    # A sum in another order moves a rare activation to the next level.
    assert distance(fast(x), model(x)) < (1e-5 if "weights" in scheme or "groups" in scheme else 2e-3)
    assert widest_held(fast) <= 256 * 128 / 32

    kilnrt.save(fast, tmp_path / "model.kiln")
    assert_close(kilnrt.load(tmp_path / "model.kiln", device=device)(x), fast(x))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, columns, bias=columns != 32) for columns in (96, 32, 64))

    def forward(self, x):
        return [layer(x).sum(0) for layer in self.layers]


@pytest.mark.parametrize("scheme", [*SCHEMES, "float8_rows", "int4_tiles"])
def test_quantized_projections_of_one_input_are_one_product(scheme, device, tmp_path):
    if scheme in ON_A_GPU and device != "cuda":
        pytest.skip("torchao has this scheme only on a GPU")
    dtype, bound = (torch.bfloat16, 1e-2) if scheme in ON_A_GPU else (torch.float32, 2e-3)
    first, second = (Projections().to(torch_device(device), dtype).eval() for _ in range(2))
    for model in (first, second):
        (SCHEMES | ON_A_GPU)[scheme](model)
    x = randn(2, 16, 128, dtype=dtype, device=torch_device(device))
    fast = compiled(first, x, device)
    assert device == "cuda-emulated" or [step.kind for step in fast.steps].count("matmul") == 1
    assert distance(torch.cat(fast(x), 1), torch.cat(first(x), 1)) < bound
    kilnrt.refit(fast, second.state_dict())
    kilnrt.save(fast, tmp_path / "model.kiln")
    loaded = kilnrt.load(tmp_path / "model.kiln", device=device)
    assert distance(torch.cat(loaded(x), 1), torch.cat(second(x), 1)) < bound


@pytest.mark.gpu
@pytest.mark.parametrize(
    "scheme",
    ["float8_rows", "int4_tiles", "int8_dynamic", pytest.param("float8_blocks", marks=pytest.mark.slow)],
)
def test_torchao_models_in_bfloat16(scheme):
    model, x = quantized_mlp(scheme, "cuda", torch.bfloat16)
    assert distance(compiled(model, x, "cuda")(x), model(x)) < 1e-2


@pytest.mark.parametrize("scheme", ["int8_dynamic", "int4_groups"])
def test_torch_compile_takes_torchao_models(scheme, device):
    model, x = quantized_mlp(scheme, device)
    torch.compiler.reset()
    fast = torch.compile(
        model,
        backend=backend,
        options={"device": device, "require_full_compilation": True},
    )
    assert distance(fast(x), model(x)) < 2e-3


def test_a_file_is_no_larger_than_the_quantized_weights_and_they_can_be_refitted(device, tmp_path):
    models = [nn.Linear(512, 512).to(torch_device(device)).eval() for _ in range(2)]
    for model in models:
        SCHEMES["int8_dynamic"](model)
    x = randn(20, 512, device=torch_device(device))
    fast = compiled(models[0], x, device)
    kilnrt.refit(fast, models[1].state_dict())
    assert distance(fast(x), models[1](x)) < 1e-5
    kilnrt.save(fast, tmp_path / "model.kiln")
    assert device != "cpu" or (tmp_path / "model.kiln").stat().st_size < 1.15 * 512 * 512


class Dequantizing(nn.Module):
    def __init__(self, widen, scale):
        super().__init__()
        self.widen = widen
        self.register_buffer("weight", int8(32, 64))
        self.register_buffer("scale", scale / 100)
        self.eval()

    def forward(self, x):
        return x @ self.widen(self.weight, self.scale).t()


@cases(
    Case(
        "channels",
        Dequantizing(lambda w, s: w.float() * s, torch.rand(32, 1)),
        randn(3, 64),
        marks=pytest.mark.emulated,
    ),
    Case(
        "groups",
        Dequantizing(lambda w, s: (s * w.view(32, 4, 16)).view(32, 64), torch.rand(32, 4, 1)),
        randn(3, 64),
    ),
    Case(
        "repeated", Dequantizing(lambda w, s: w * s.repeat_interleave(16, 1), torch.rand(32, 4)), randn(3, 64)
    ),
    Case(
        "zeros",
        Dequantizing(lambda w, s: (w.half() - 3) * s.half(), torch.rand(32, 1)),
        randn(3, 64).half() / 8,
    ),
)
def test_folding_never_widens_a_weight(case, device):
    assert widest_held(case.check(device)) <= 32 * 4


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_max_pools_of_levels(dtype, device):
    def pools(q):
        info, pool = torch.iinfo(dtype), nn.functional.max_pool2d
        parameters = (0.5, 0), (0.25, 7), (-0.5, 3), (0.0, 0)
        images = [pt2e.dequantize_per_tensor(q, *each, info.min, info.max, dtype) for each in parameters]
        # The last window has only padding.
        return [(pool(x, 3, 2, 1, ceil_mode=True), pool(x[..., :1], 2, 1, 1, (1, 2))) for x in images]

    q = int8(2, 5, 6, 8).view(dtype)
    q[0, 0] = torch.iinfo(dtype).min
    fast = compiled(Call(pools), copies_on(device, q), device)
    torch.testing.assert_close(copies_on("cpu", fast(copies_on(device, q))), pools(q), rtol=0, atol=0)


def test_zero_points_may_stop_being_zero_in_a_refit(device):
    model = Dequantizing(
        lambda w, s: affine.dequantize_affine(w, [1, 64], s, model.zeros, torch.int8), torch.rand(32, 1)
    )
    model.register_buffer("zeros", torch.zeros(32, 1, dtype=torch.int8))
    x = randn(3, 64, device=torch_device(device))
    fast = compiled(model.to(x.device), x, device)
    model.zeros += 5
    kilnrt.refit(fast, model.state_dict())
    assert_close(fast(x), model(x))


def test_a_weight_beyond_its_four_bits_is_reported():
    model = Dequantizing(
        lambda w, s: affine.dequantize_affine(w, [1, 64], s, None, torch.int8, -8, 7), torch.rand(32, 1)
    )
    with pytest.raises(kilnrt.InputError, match="out of range.*dequantize_affine"):
        compiled(model, randn(3, 64), "cpu")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.body(x) + x).relu().mean((2, 3)))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e_models(is_dynamic, device):
    x = randn(4, 3, 16, 16)
    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    )
    observed = quantize_pt2e.prepare_pt2e(
        torch.export.export(Residual().eval(), (x,), strict=True).module(), quantizer
    )
    observed(x)
    model = quantize_pt2e.convert_pt2e(observed)
    fast = kilnrt.compile(torch.export.export(model, (x,)), device=device, require_full_compilation=True)
    assert "dequantize" in fast.describe("network")
    assert distance(fast(copies_on(device, x)), model(x)) < 2e-3


def test_unsupported_schemes_are_refused_by_name():
    model = Call(lambda x: affine.choose_qparams_affine(x, "SYMMETRIC_NO_CLIPPING_ERR", [1, 8], torch.int8))
    with pytest.raises(kilnrt.UnsupportedError, match="SYMMETRIC_NO_CLIPPING_ERR"):
        compiled(model, randn(2, 8), "cpu")
    with pytest.raises(kilnrt.UnsupportedError, match="float8_e4m3fnuz"):
        compiled(Call(lambda x: x.to(torch.float8_e4m3fnuz).float()), randn(2, 8), "cpu")


@pytest.mark.parametrize("config", ["INT8_DEFAULT_CFG", "FP8_DEFAULT_CFG"])
def test_modelopt_models(config, device):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.quantization.utils import export_torch_mode

    x = randn(4, 3, 16, 16)
    model = mtq.quantize(Residual().eval(), copy.deepcopy(getattr(mtq, config)), lambda model: model(x))
    with export_torch_mode():
        program = torch.export.export(model, (x,))
    fast = kilnrt.compile(program, device=device, require_full_compilation=True)
    assert "dequantize" in fast.describe("network")
    assert distance(fast(copies_on(device, x)), model(x)) < 2e-3
