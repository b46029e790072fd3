"""The least work that a model needs, and how fast this machine does such work."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import kilnrt
from bench import timing, zoo


class WeightReads(TorchDispatchMode):
    """Finds how many bytes of each weight a call reads. A table lookup reads only its rows."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.bytes = {w.untyped_storage().data_ptr(): 0 for w in (*model.parameters(), *model.buffers())}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = [] if op.is_view else [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        for x in tensors:
            if (key := x.untyped_storage().data_ptr()) in self.bytes:
                looks_up = op.__name__.lstrip("_").startswith("embedding") and x is args[0]
                size = min(x.nbytes, args[1].numel() * x[0].nbytes) if looks_up else x.nbytes
                self.bytes[key] = max(self.bytes[key], size)
        return result


def work_of(model: Callable[..., torch.Tensor], inputs: zoo.Inputs) -> dict[str, int]:
    """Bytes of weights, inputs and outputs, each moved once, and the products' floating-point operations."""
    # Attention is spelled out as products, because the counter does not know every fused kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, WeightReads(model) as reads:
        output = model(*inputs)
    moved = sum(reads.bytes.values()) + sum(x.nbytes for x in (*inputs, output))
    return {"bytes": moved, "flops": counter.get_total_flops()}


def peak_rates(device: str, dtype: torch.dtype) -> dict[str, float]:
    """Measured on a large copy and a large matrix product."""
    source, target = torch.ones(2, 2**30 if device == "cuda" else 2**28, dtype=torch.uint8, device=device)
    side = 8192 if device == "cuda" else 2048
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    products: dict[str, timing.Call] = {"torch": lambda: a @ b}
    if device == "cpu":
        # PyTorch's product is far from the peak on AMD processors, where whole models would beat its floor.
        engine = kilnrt.compile(torch.nn.Linear(side, side, dtype=dtype).eval(), [a], device=device)
        products["kilnrt"] = lambda: engine(a)
    us = timing.race({"copy": lambda: target.copy_(source), **products}, device)
    product_us = min(us[name] for name in products)
    return {"bytes_per_us": 2 * source.nbytes / us["copy"], "flops_per_us": 2 * side**3 / product_us}


def floor_us(work: dict[str, int], rates: dict[str, float]) -> float:
    return max(work["bytes"] / rates["bytes_per_us"], work["flops"] / rates["flops_per_us"])
