"""`quantize=`: checks the request, and applies it to programs."""

import importlib.util
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ...errors import InputError, UnsupportedError
from .subclasses import is_quantized, with_plain_weights

# With how far, as a relative L2 distance, kilnrt.compare lets a layer stray from the original's.
TOLERANCES = {"fp8": 0.1, "int8": 0.05, "int4": 0.25}


def quantized(
    programs: Mapping[str, Any],
    scheme: str | None,
    calibrations: Mapping[str, Iterable[Any] | None],
    device: Any,
) -> dict[str, Any]:
    """Programs on plain tensors, quantised if there is a scheme. They share the weights that these do."""
    programs = {name: with_plain_weights(program) for name, program in programs.items()}
    if scheme is None:
        return dict(programs)
    if not isinstance(scheme, str) or scheme not in TOLERANCES:
        raise InputError(f"quantize must be one of {list(TOLERANCES)}, not {scheme!r}")
    if importlib.util.find_spec("torchao") is None:
        raise UnsupportedError("quantize= needs torchao: pip install 'kilnrt[quantization]'")
    from .layers import Cache, Quantizer

    cache, results, count = Cache(), dict(programs), 0
    # A shared weight is quantised once, so the methods with calibration go first.
    for name in sorted(programs, key=lambda name: calibrations.get(name) is None):
        if (calibration := calibrations.get(name)) is not None and not (calibration := list(calibration)):
            raise InputError("calibration is empty: give the arguments of one call at least")
        quantizer = Quantizer(programs[name], scheme, cache, device)
        results[name] = quantizer.run(calibration)
        count += quantizer.count
    if count == 0:
        warnings.warn(
            f"quantize={scheme!r} changed nothing: no linear layer is large enough to gain, and convolutions "
            "need 'int8' and calibration=",
            stacklevel=4,
        )
    return results


def check_enabled_precisions(model: Any, enabled: Any) -> None:
    """Torch-TensorRT's setting only allows the narrow types that a model already has."""
    names = {
        str(one).removeprefix("torch.") for one in (enabled if isinstance(enabled, Collection) else [enabled])
    }
    scheme = "int8" if "int8" in names else "fp8" if any("float8" in name for name in names) else None
    if scheme is None:
        return
    held = getattr(model, "state_dict", {})
    weights = {**getattr(model, "constants", {}), **(held() if callable(held) else held)}
    # ModelOpt keeps wide weights, and the largest magnitude beside them.
    if not any(
        is_quantized(x) or getattr(x, "itemsize", 0) == 1 or "amax" in name for name, x in weights.items()
    ):
        warnings.warn(
            f"enabled_precisions does not quantise a model: add quantize={scheme!r}, and calibration= for "
            "convolutions, or quantise it with torchao or ModelOpt first",
            stacklevel=3,
        )
