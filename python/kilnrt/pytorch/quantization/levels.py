"""How weights and activations are quantised: torchao's algorithms, as tensors and as calls in a graph."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torchao.quantization import quant_primitives as ao
from torchao.quantization.pt2e import observer

from . import operators  # noqa: F401
from .editor import Editor

_GROUP = 32  # of an int4 weight
_FLOAT8 = torch.float8_e4m3fn
_LEAST = 1e-12  # keeps the scale of a row of zeros from being 0
_ops = torch.ops


class Weight(NamedTuple):
    qdata: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None = None


def has_groups(weight: torch.Tensor) -> bool:
    return weight.shape[1] % _GROUP == 0


def balancing_factors(weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """AWQ: a factor for each input, which the weight then undoes, so that the busiest inputs lose least."""
    from torchao.prototype.awq.core import AWQObserver
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup

    config = IntxWeightOnlyConfig(torch.int4, PerGroup(_GROUP), ao.MappingType.ASYMMETRIC)
    search = AWQObserver(weight.float(), None, config, scale_search_space_size=5)
    search(inputs, None)
    return search.calculate_qparams().reciprocal().to(weight.dtype)


def quantize_weight(weight: torch.Tensor, scheme: str) -> Weight:
    """With a scale for each index of the first axis, or in int4 for each group of a row."""
    w, row = weight.float().contiguous(), (1, *weight.shape[1:])
    if scheme == "fp8":
        scale = ao._choose_scale_float8(w, list(row), hp_value_lb=_LEAST)
        return Weight(ao._quantize_affine_float8(w, scale), scale)
    if scheme == "int4" and has_groups(w):
        group, types = (1, _GROUP), {"scale_dtype": torch.bfloat16, "zero_point_dtype": torch.int8}
        scale, zero = ao.choose_qparams_affine(
            w, ao.MappingType.ASYMMETRIC, group, torch.int8, -8, 7, _LEAST, **types, keepdim=True
        )
        q = (ao.quantize_affine(w, group, scale.float(), zero, torch.int8, -8, 7) + 8).to(torch.uint8)
        return Weight(q[:, ::2] | q[:, 1::2] << 4, scale, zero)
    scale, zero = ao.choose_qparams_affine(
        w, ao.MappingType.SYMMETRIC, row, torch.int8, -127, 127, _LEAST, keepdim=True
    )
    return Weight(ao.quantize_affine(w, row, scale, zero, torch.int8, -127, 127), scale)


def dequantized_weight(editor: Editor, user: Node, parts: list[Node], dtype: torch.dtype) -> Node:
    """`parts` are the nodes of a Weight's tensors."""
    q, scale, zero = (*parts, None)[:3]
    return editor.call(user, _ops.kilnrt.dequantize.default, q, scale, zero, dtype, zero is not None)


def new_observer(scheme: str) -> Any:
    """Int8 gains from clipping rare large values. Float8 has the range to keep them."""
    kind = observer.HistogramObserver if scheme == "int8" else observer.MinMaxObserver
    return kind(dtype=torch.int8, qscheme=torch.per_tensor_symmetric, quant_min=-127, quant_max=127)


def observed_scale(seen: Any, scheme: str) -> float:
    scale = float(seen.calculate_qparams()[0])
    return scale if scheme == "int8" else scale * 127 / torch.finfo(_FLOAT8).max


def quantized_activation(editor: Editor, user: Node, x: Node, scheme: str, scale: float | None) -> Node:
    """x, quantised and dequantised. Without a scale, each row gets its own when the model runs."""
    value, ops = x.meta["val"], _ops.torchao
    row = [*[1] * (value.ndim - 1), value.shape[-1]]

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        return editor.call(user, getattr(op, "default", op), *args, **kwargs)

    if scheme == "fp8":
        if scale is None:
            scales = call(ops.choose_scale_float8, x, row, _FLOAT8, torch.float32, _LEAST)
        else:
            scales = call(_ops.aten.full, [], scale, dtype=torch.float32, device=value.device)
        q = call(ops.quantize_affine_float8_non_decomposed, x, scales)
        return call(ops.dequantize_affine_float8_non_decomposed, q, scales, value.dtype)
    if scale is not None:
        settings = scale, 0, -128, 127, torch.int8
        q = call(_ops.quantized_decomposed.quantize_per_tensor, x, *settings)
        return call(_ops.quantized_decomposed.dequantize_per_tensor, q, *settings, out_dtype=value.dtype)
    levels = torch.int8, -127, 127
    chosen = call(
        ops.choose_qparams_affine,
        x,
        "SYMMETRIC",
        row,
        *levels,
        torch.finfo(value.dtype).tiny,
        torch.float32,
        torch.int8,
        True,
    )
    scales, zeros = (call(operator.getitem, chosen, index) for index in (0, 1))
    return call(
        ops.dequantize_affine,
        call(ops.quantize_affine, x, row, scales, zeros, *levels),
        row,
        scales,
        None,
        *levels,
        value.dtype,
    )
