"""Reads the linear layers of GPTQ, AWQ, compressed-tensors and FP8 checkpoints, in their own width."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ...errors import UnsupportedError
from ..quantization.operators import dequantize

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
Tensors = dict[str, Any]  # of one layer, by the last part of their names


class NarrowLinear(torch.nn.Module):
    """A linear layer whose weight is (q - zero) * scale."""

    def __init__(self, q: Any, scale: Any, zero: Any = None, block: Any = None, groups: Any = None) -> None:
        """`q` is [outputs, inputs] of int8 or float8, or uint8 with two numbers, each plus 8, in a byte.

        An element of `scale` and `zero` serves a `block` of it, by default an equal share. `groups` says
        which of their columns serves each input, if they are not in order.
        """
        super().__init__()
        self.is_packed, order = q.dtype == torch.uint8, None
        self.shape = rows, columns = len(q), q.shape[1] * (2 if self.is_packed else 1)
        scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
        height, width = block or (rows / scale.shape[0], columns / scale.shape[1])
        _require(
            height % 1 == width % 1 == 0 and scale.shape == (-(-rows // height), -(-columns // width)),
            f"scales of {list(scale.shape)} for a weight of {[rows, columns]}",
        )
        height, width = int(height), int(width)
        if groups is not None:
            groups, order = groups.sort(stable=True)
            _require(bool((groups == torch.arange(columns) // width).all()), "groups of different sizes")
            if (order == torch.arange(columns)).all():
                order = None
            else:
                q = _packed(_nibbles(q)[:, order]) if self.is_packed else q[:, order]

        def spread(x: Any) -> Any:
            """For each row, in groups that divide it."""
            group = math.gcd(columns, width)
            x = x.reshape(scale.shape).repeat_interleave(height, 0)[:rows]
            return x.repeat_interleave(width // group, 1)[:, : columns // group].contiguous()

        _require(zero is None or bool((zero.float() < 128).all()), "a zero point of 256")
        has_zero = zero is not None and zero.float().any()
        self.register_buffer("q", q.contiguous())
        self.register_buffer("scale", spread(scale))
        self.register_buffer("zero", spread(zero).to(torch.int8) if has_zero else None)
        self.register_buffer("order", order)
        self.register_parameter("bias", None)

    def forward(self, x: Any) -> Any:
        weight = dequantize(self.q, self.scale, self.zero, x.dtype, self.is_packed)
        x = x if self.order is None else x.index_select(-1, self.order)
        return torch.nn.functional.linear(x, weight, self.bias)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"cannot read a quantised checkpoint with {what}")


def _nibbles(words: Any) -> Any:
    """The lowest comes first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _packed(nibbles: Any) -> Any:
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def _signed(words: Any, bits: int) -> Any:
    """Unsigned numbers in the words of each row, less half of their range."""
    return (_nibbles(words) if bits == 4 else words.contiguous().view(torch.uint8)).short() - 2 ** (bits - 1)


def _weights(words: Any, bits: int) -> Any:
    _require(bits in (4, 8), f"{bits:g}-bit weights")
    return words.contiguous().view(torch.uint8) if bits == 4 else _signed(words, bits).to(torch.int8)


def _group_of(config: dict[str, Any]) -> Any:
    return (1, size) if (size := config.get("group_size") or -1) > 0 else None


def _gptq(tensors: Tensors, config: dict[str, Any]) -> NarrowLinear:
    kind = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require(kind in ("gptq", "gptq_v2") and not config.get("is_marlin_format"), f"the format {kind!r}")
    _require(not config.get("dynamic"), "settings for each layer")
    q = _weights(tensors.pop("qweight").t(), config["bits"])
    # The first format stores each zero point less one.
    zero = _signed(tensors.pop("qzeros"), config["bits"]).t() + (kind == "gptq")
    return NarrowLinear(q, tensors.pop("scales").t(), zero, _group_of(config), tensors.pop("g_idx", None))


def _awq(tensors: Tensors, config: dict[str, Any]) -> NarrowLinear:
    kind = str(config.get("format") or config.get("version") or "gemm").lower()
    _require(kind == "gemm" and config.get("bits", 4) == 4, f"AWQ's {config.get('bits')}-bit {kind!r} layout")
    q, zero = (
        _nibbles(tensors.pop(name)).unflatten(1, (-1, 8))[:, :, _AWQ_ORDER].flatten(1).t()
        for name in ("qweight", "qzeros")
    )
    return NarrowLinear(_packed(q), tensors.pop("scales").t(), zero.short() - 8, _group_of(config))


def _compressed_tensors(tensors: Tensors, config: dict[str, Any]) -> NarrowLinear:
    schemes = config["config_groups"].values()
    for kind in (scheme.get("format") or config["format"] for scheme in schemes):
        known = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
        _require(kind in known, f"the format {kind!r}")
    _require(not config.get("transform_config"), "transforms")
    _require((config.get("sparsity_config") or {}).get("format", "dense") == "dense", "sparse weights")
    scale, zero = tensors.pop("weight_scale"), tensors.pop("weight_zero_point", None)
    if "weight_packed" in tensors:
        words, (rows, columns) = tensors.pop("weight_packed"), tensors.pop("weight_shape").tolist()
        q = _weights(words, bits := 32 * words.shape[1] / columns)
        if zero is not None and zero.dtype == torch.int32:
            zero = _signed(zero.t(), bits).t()[:rows]
    else:
        q = tensors.pop("weight")
    blocks = [scheme["weights"].get("block_structure") for scheme in schemes if scheme.get("weights")]
    groups = tensors.pop("weight_g_idx", None)
    return NarrowLinear(q, scale, zero, blocks[0] if len(blocks) == 1 else None, groups)


def _fp8(tensors: Tensors, config: dict[str, Any]) -> NarrowLinear:
    q = tensors.pop("weight")
    scale = tensors.pop("weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale")
    _require(
        q.is_floating_point() and scale.element_size() > 1, f"{q.dtype} weights and {scale.dtype} scales"
    )
    return NarrowLinear(q, scale, None, config.get("weight_block_size"))


_READERS: dict[str, Callable[[Tensors, dict[str, Any]], NarrowLinear]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
}


def check_method(config: dict[str, Any]) -> None:
    _require(config.get("quant_method") in _READERS, f"the method {config.get('quant_method')!r}")


def take_narrow_layers(tensors: dict[str, Any], config: dict[str, Any]) -> dict[str, NarrowLinear]:
    """Takes the tensors of quantised layers, but for their biases, out of a checkpoint's."""
    owned: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        owner, _, part = name.rpartition(".")
        owned.setdefault(owner, {})[part] = tensor
    layers = {}
    for owner, own in owned.items():
        if own.keys().isdisjoint(("qweight", "weight_scale", "weight_scale_inv")):
            continue
        _require(".experts" not in owner, "quantised experts")
        for part in own.keys() - {"bias"}:
            del tensors[f"{owner}.{part}"]
        try:
            layers[owner] = _READERS[config["quant_method"]](own, config)
        except KeyError as error:
            _require(False, f"no {error} for {owner}")
        # Activations stay in the model's type, so their scales have no use.
        unread = [
            part
            for part in own
            if part != "bias" and not part.startswith(("input_", "output_", "activation_"))
        ]
        _require(not unread, f"{', '.join(unread)} in {owner}")
    return layers
