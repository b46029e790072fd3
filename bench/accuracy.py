"""Judges answers by their distance from float32 eager, on inputs other than the example."""

from collections.abc import Callable

import torch

from bench import zoo


class Judge:
    def __init__(self, float32_model: torch.nn.Module, example: zoo.Inputs) -> None:
        self.inputs = tuple(torch.randn_like(x) if x.is_floating_point() else x.flip(-1) for x in example)
        self.want = float32_model(*zoo.in_precision(self.inputs, torch.float32))

    def error(self, function: Callable[..., torch.Tensor]) -> float:
        """The relative L2 distance."""
        return float((function(*self.inputs).float() - self.want).norm() / self.want.norm())


def allowed_error(eager_error: float, dtype: torch.dtype) -> float:
    """An engine may be about as far from float32 as eager is in the same precision."""
    return 1.5 * eager_error + (1e-4 if dtype == torch.float32 else 1e-3)
