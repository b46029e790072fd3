"""Writes quantized_layers.safetensors: one layer as each format's own library packs and unpacks it.

The file was made with auto-gptq 0.7.1, autoawq 0.2.7, compressed-tensors 0.21.0 and transformers 5.17.0.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

ROWS, COLUMNS, GROUP = 32, 64, 16


def linear_of(bits, groups):
    scale = (torch.rand(ROWS, COLUMNS // GROUP) + 0.5).div(2**bits).half()
    zero = torch.randint(2 ** (bits - 1) - 3, 2 ** (bits - 1) + 4, scale.shape)
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = (torch.randint(2**bits, (ROWS, COLUMNS)) - zero[:, groups]) * scale[
        :, groups
    ].float()
    return linear, scale, zero


def gptq(bits, desc_act):
    groups = (torch.randperm if desc_act else torch.arange)(COLUMNS).int() // GROUP
    linear, scale, zero = linear_of(bits, groups)
    layer = QuantLinear(bits, GROUP, COLUMNS, ROWS, False)
    layer.pack(linear, scale.float(), zero.float(), groups)
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": desc_act}
    return config, layer.state_dict(), layer(torch.eye(COLUMNS)).t()


def awq():
    linear, scale, zero = linear_of(4, torch.arange(COLUMNS) // GROUP)
    layer = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scale.t(), zeros=zero.t())
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    return (
        config,
        layer.state_dict(),
        dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).t(),
    )


def compressed(kind, shape, **weights):
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    own = {
        "weight": torch.randn(ROWS, COLUMNS) / 4,
        "weight_scale": (torch.rand(shape) + 1) / 2 ** weights["num_bits"],
    }
    if not scheme.weights.symmetric:
        own["weight_zero_point"] = torch.randint(-3, 4, shape, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(kind)
    own = compressor.compress(own, scheme)
    config = {
        "quant_method": "compressed-tensors",
        "format": kind,
        "config_groups": {"0": {"weights": weights}},
    }
    return config, own, compressor.decompress(own, scheme)["weight"]


def block_fp8():
    config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(**config, scale_fmt="float"))
    made = Fp8Quantize(quantizer).convert({"x.weight": [torch.randn(ROWS, COLUMNS) / 4]})
    own = {name.removeprefix("x."): tensor for name, tensor in made.items()}
    return config, own, Fp8Dequantize(quantizer)._dequantize_one(own["weight"], own["weight_scale_inv"])


torch.manual_seed(0)
grouped = {"strategy": "group", "group_size": GROUP}
layers = {
    "gptq4": gptq(4, False),
    "gptq4_reordered": gptq(4, True),
    "gptq8_reordered": gptq(8, True),
    "awq": awq(),
    "packed4": compressed("pack-quantized", (ROWS, 4), num_bits=4, symmetric=False, **grouped),
    "packed8": compressed("pack-quantized", (ROWS, 1), num_bits=8, strategy="channel"),
    "int8": compressed("int-quantized", (1,), num_bits=8, strategy="tensor"),
    "float8": compressed("float-quantized", (ROWS, 1), num_bits=8, type="float", strategy="channel"),
    "block_fp8": block_fp8(),
}
tensors = {
    f"{name}/{part}": tensor.detach().contiguous()
    for name, (_, own, weight) in layers.items()
    for part, tensor in {**own, "unpacked": weight.float()}.items()
}
save_file(
    tensors, Path(__file__).with_suffix(".safetensors"), {k: json.dumps(v[0]) for k, v in layers.items()}
)
