"""Torch-TensorRT's runtime.weight_streaming, over the weight budgets of engines."""

from collections.abc import Sequence
from typing import Any

from .core.native import as_budget
from .engine import Engine


def automatic_budget(device: str | None, held: int = 0) -> int | None:
    """Three quarters of what the GPU has free, counting `held` bytes as free. The rest is for the work."""
    import torch

    if not torch.cuda.is_available() or device in ("cpu", "cuda-emulated"):
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached + held) * 3 // 4


def shares_of(budget: int, sizes: Sequence[int]) -> list[int]:
    """For the engines of a split model, in proportion to their weights."""
    as_budget(budget)
    return [budget * size // max(sum(sizes), 1) for size in sizes]


class WeightStreaming:
    """A context in which `device_budget` may be set. At its end the engines get their budgets back."""

    def __init__(self, module: Any) -> None:
        parts = getattr(module, "engines", [module])
        self._engines = [getattr(part, "engine", part) for part in parts]
        if not all(isinstance(engine, Engine) for engine in self._engines):
            raise TypeError(
                f"expected what kilnrt.compile or kilnrt.load gave, not a {type(module).__name__}"
            )
        self._earlier = [engine.weight_budget for engine in self._engines]
        self._sizes = [engine.info["memory"]["streamable"] for engine in self._engines]
        self.total_device_budget: int = sum(self._sizes)

    @property
    def device_budget(self) -> int:
        budgets = (engine.weight_budget for engine in self._engines)
        return sum(size if b is None else min(b, size) for b, size in zip(budgets, self._sizes, strict=True))

    @device_budget.setter
    def device_budget(self, budget: int) -> None:
        for engine, share in zip(self._engines, shares_of(budget, self._sizes), strict=True):
            engine.set_weight_budget(share)

    def get_automatic_weight_streaming_budget(self) -> int:
        device = next((engine.device for engine in self._engines if engine.device != "cpu"), "cpu")
        budget = automatic_budget(device, self.device_budget)
        return self.total_device_budget if budget is None else min(budget, self.total_device_budget)

    def __enter__(self) -> "WeightStreaming":
        return self

    def __exit__(self, *_: Any) -> None:
        for engine, budget in zip(self._engines, self._earlier, strict=True):
            engine.set_weight_budget(budget)
