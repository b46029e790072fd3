"""Chooses the layers that `quantize=` applies to, and rewrites them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from ...errors import InputError
from . import levels
from .editor import Editor

aten = torch.ops.aten

# The positions of a product's input and weight, and whether the weight has a row for each input.
_PRODUCTS = {
    aten.linear.default: (0, 1, False),
    aten.addmm.default: (1, 2, True),
    aten.mm.default: (0, 1, True),
    aten.matmul.default: (0, 1, True),
}
_CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
_SUMS = {aten.add.Tensor, aten.add_.Tensor}
_MAX_POOLS = {aten.max_pool1d, aten.max_pool2d, aten.max_pool3d}
_POOLS = {*_MAX_POOLS, aten.avg_pool2d, aten.adaptive_avg_pool2d}
_TYPES = torch.float32, torch.float16, torch.bfloat16

# Below these, quantising costs accuracy and gains nothing.
_LEAST_SIDE, _LEAST_WEIGHTS, _LEAST_CHANNELS, _LEAST_WINDOW = 32, 4096, 16, 128


class Cache:
    """By a weight's memory, so that methods and tied layers get the same tensors."""

    def __init__(self) -> None:
        self.weights: dict[tuple[Any, ...], levels.Weight] = {}  # and by what is done to it
        self.factors: dict[tuple[Any, ...], torch.Tensor] = {}  # of its inputs


def _operator(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def _arguments(node: Node) -> dict[str, Any]:
    names = [argument.name for argument in node.target._schema.arguments]
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Quantizer:
    def __init__(self, program: Any, scheme: str, cache: Cache, device: Any) -> None:
        """`device` is where the engine is to run, or None for where the weights are."""
        self._editor, self._scheme, self._cache, self._device = Editor(program), scheme, cache, device
        self._nodes: list[Any] = list(self._editor.graph.nodes)
        self._parts: dict[tuple[Any, ...], list[Node]] = {}
        self._factors: dict[int, Node] = {}
        self._lookups = defaultdict(list)
        for node in self._nodes:
            if node.target is aten.embedding.default and (table := self._weight(node, 0)) is not None:
                self._lookups[_place(table)].append(node)
        self.count = 0  # of the layers that are quantised

    @torch.no_grad()
    def run(self, calibration: Iterable[Any] | None) -> Any:
        products = [node for node in self._nodes if self._is_large_product(node)]
        operands = [(node, _PRODUCTS[node.target][0]) for node in products]
        convolutions = []
        if self._scheme == "fp8":
            self._quantize_inputs(operands, calibration)
        elif calibration is not None and self._scheme == "int4":
            self._choose_factors(products, calibration)
        elif calibration is not None:
            convolutions = [node for node in self._nodes if self._is_large_convolution(node)]
            self._quantize_inputs(self._image_operands(convolutions), calibration)
            # One scale for all tokens would lose much more.
            self._quantize_inputs(operands, None)
        self._quantize_matrices(products)
        for node in convolutions:
            self._quantize_filters(node)
        self.count = len(products) + len(convolutions)
        return self._editor.finish()

    def _weight(self, node: Any, position: int) -> torch.Tensor | None:
        weight = self._editor.weight(node.args[position]) if position < len(node.args) else None
        is_plain = weight is not None and weight.dtype in _TYPES and type(weight) is torch.Tensor
        return weight if is_plain else None

    def _is_large_product(self, node: Any) -> bool:
        weight = self._weight(node, _PRODUCTS[node.target][1]) if node.target in _PRODUCTS else None
        if weight is None or weight.ndim != 2:
            return False
        return min(weight.shape) >= _LEAST_SIDE and weight.numel() >= _LEAST_WEIGHTS

    def _is_large_convolution(self, node: Any) -> bool:
        weight = self._weight(node, 1) if _operator(node) in _CONVOLUTIONS else None
        if weight is None or _arguments(node).get("groups", 1) != 1 or len(weight) < _LEAST_CHANNELS:
            return False
        # A GPU's kernel takes the channels of one pixel at a time, and the CPU's a whole window.
        on_cpu = weight.is_cpu if self._device is None else str(self._device) == "cpu"
        return weight.size(1) >= _LEAST_CHANNELS or (on_cpu and weight[0].numel() >= _LEAST_WINDOW)

    def _image_operands(self, convolutions: list[Any]) -> list[tuple[Any, int]]:
        """The inputs of the convolutions, and those of other layers that would else need a wide copy."""
        operands = [(node, 0) for node in convolutions]
        narrow = {node.args[0] for node in convolutions}
        results = set(convolutions)  # and what follows from them element by element
        for node in self._nodes:
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            if (is_pointwise or _operator(node) is aten.batch_norm) and node.args[0] in results:
                results.add(node)
            if node.target in _SUMS:
                # An in-place sum must keep the tensor that it writes to.
                free = [
                    i for i in ((0, 1) if node.target is aten.add.Tensor else (1,)) if node.args[i] in narrow
                ]
                meet = node.args[0] in results and node.args[1] in results
                operands += [(node, i) for i in free or ([1] if meet else [])]
            elif _operator(node) in _POOLS and (
                node.args[0] in narrow or (_operator(node) in _MAX_POOLS and node in narrow)
            ):
                operands.append((node, 0))
        return operands

    def _quantize_inputs(self, operands: list[tuple[Any, int]], calibration: Iterable[Any] | None) -> None:
        narrow = {node.args[position] for node, position in operands}

        def source_of_scale(node: Any, position: int) -> Node:
            # With its result's scale, a max pool's input is rounded just as the result would be.
            shares = _operator(node) in _MAX_POOLS and node in narrow and len(node.args[0].users) == 1
            return node if shares else node.args[position]

        sources = [source_of_scale(*operand) for operand in operands]
        scales: dict[Node, float] = {}
        if calibration is not None:
            observers = {node: levels.new_observer(self._scheme) for node in sources}
            self._editor.observe(calibration if observers else (), observers)
            for node, seen in observers.items():
                if not (seen.min_val.isfinite() and seen.max_val.isfinite()):
                    raise InputError(f"the calibration gives no finite range for '{node.name}'")
                scales[node] = levels.observed_scale(seen, self._scheme)
        for (node, position), source in zip(operands, sources, strict=True):
            x = levels.quantized_activation(
                self._editor, node, node.args[position], self._scheme, scales.get(source)
            )
            node.update_arg(position, x)

    def _dequantized(self, user: Node, name: str, weight: torch.Tensor, scheme: str, key: Any) -> Node:
        key = key, scheme
        if key not in self._cache.weights:
            if not weight.isfinite().all():
                raise InputError(f"the weight '{name}' cannot be quantised: it is not finite")
            factors = self._cache.factors.get(_place(weight))
            balanced = weight if factors is None else weight.float() / factors
            self._cache.weights[key] = levels.quantize_weight(balanced, scheme)
        if key not in self._parts:
            parts = self._cache.weights[key]._asdict().items()
            self._parts[key] = [
                self._editor.add_weight(f"{name}_{part}", x) for part, x in parts if x is not None
            ]
        return levels.dequantized_weight(self._editor, user, self._parts[key], weight.dtype)

    def _matrix(self, product: Any) -> torch.Tensor:
        """With a row for each output."""
        _, position, is_transposed = _PRODUCTS[product.target]
        weight = self._weight(product, position)
        assert weight is not None
        return weight.t() if is_transposed else weight

    def _choose_factors(self, products: list[Any], calibration: Iterable[Any]) -> None:
        """Layers with one input share their factors, so that whatever makes it can apply them."""
        readers: dict[Node, list[torch.Tensor]] = defaultdict(list)
        for node in products:
            weight = self._matrix(node)
            if levels.has_groups(weight) and not self._lookups[_place(weight)]:
                readers[node.args[_PRODUCTS[node.target][0]]].append(weight)
        seen: dict[Node, list[torch.Tensor]] = {x: [] for x in readers}
        self._editor.observe(calibration, {x: values.append for x, values in seen.items()})
        for x, weights in readers.items():
            weights = [weight for weight in weights if _place(weight) not in self._cache.factors]
            if not weights or not seen[x]:
                continue
            inputs = torch.cat([rows.reshape(-1, rows.shape[-1]) for rows in seen.pop(x)])
            if not inputs.isfinite().all():
                raise InputError(f"the calibration gives no finite range for '{x.name}'")
            factors = levels.balancing_factors(torch.cat(weights), inputs)
            self._cache.factors |= dict.fromkeys(map(_place, weights), factors)

    def _scale_input(self, node: Any, name: str, factors: torch.Tensor) -> None:
        if id(factors) not in self._factors:
            self._factors[id(factors)] = self._editor.add_weight(f"{name}_factors", factors)
        position = _PRODUCTS[node.target][0]
        x = self._editor.call(node, aten.mul.Tensor, node.args[position], self._factors[id(factors)])
        node.update_arg(position, x)

    def _quantize_matrices(self, products: list[Any]) -> None:
        for node in products:
            _, position, is_transposed = _PRODUCTS[node.target]
            name, weight = self._editor.name_of(node.args[position]), self._matrix(node)
            if (factors := self._cache.factors.get(_place(weight))) is not None:
                self._scale_input(node, name, factors)
            # A tied embedding reads the same narrow table, for which four bits are too few.
            tied = self._lookups[_place(weight)] if factors is None else []
            scheme = "int8" if tied and self._scheme == "int4" else self._scheme
            for lookup in (each for each in tied if each.args[0].op == "placeholder"):
                lookup.update_arg(0, self._dequantized(lookup, name, weight, scheme, _place(weight)))
            wide = self._dequantized(node, name, weight, scheme, _place(weight))
            node.update_arg(
                position, self._editor.call(node, aten.t.default, wide) if is_transposed else wide
            )

    def _quantize_filters(self, node: Any) -> None:
        name, weight = self._editor.name_of(node.args[1]), self._weight(node, 1)
        assert weight is not None
        key = _place(weight)
        if len(node.args[1].users) == 1 and (folded := self._fold_batch_norm(node, name, weight)) is not None:
            weight, key = folded, (key, node.name)
        node.update_arg(1, self._dequantized(node, name, weight, self._scheme, key))

    def _fold_batch_norm(self, node: Any, name: str, weight: torch.Tensor) -> torch.Tensor | None:
        """Gives the scaled weight. The node then has the new bias, and stands for the norm."""
        norm = next(iter(node.users), None)
        if norm is None or len(node.users) != 1 or norm.target is not aten.batch_norm.default:
            return None
        given = _arguments(norm)
        nodes = [
            _arguments(node).get("bias"),
            *map(given.get, ("running_mean", "running_var", "weight", "bias")),
        ]
        tensors: list[Any] = [self._editor.weight(each) for each in nodes]
        is_known = all((each is None) == (x is None) for each, x in zip(nodes, tensors, strict=True))
        if given["training"] or not is_known or "bias" in node.kwargs:
            return None
        bias, mean, variance, gain, shift = tensors
        weight, bias = torch.nn.utils.fuse_conv_bn_weights(
            weight, bias, mean, variance, given["eps"], gain, shift
        )
        node.args = (*node.args[:2], self._editor.add_weight(f"{name}_bias", bias.detach()), *node.args[3:])
        norm.replace_all_uses_with(node)
        self._editor.graph.erase_node(norm)
        node.name = norm.name
        return weight.detach()
