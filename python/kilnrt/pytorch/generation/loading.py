"""Finds the model that a folder or a hub name stands for."""

import os
from typing import Any

import torch
import transformers

from ...errors import UnsupportedError

# In the order that they are tried. Some encoder-decoder families also have a decoder that stands alone.
_KINDS = (
    (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, True),
    (transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, True),
    (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, False),
)


def model_and_device(model: Any, device: Any, precision: Any) -> tuple[Any, Any]:
    """The default device is where the model is, or the best one if it is yet to be loaded."""
    if isinstance(model, str | os.PathLike):
        return _load(model, precision), device or ("cuda" if torch.cuda.is_available() else "cpu")
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"expected a transformers model, a folder or a hub name, got {type(model).__name__}")
    return model, model.device if device is None else device


def _load(name: Any, precision: Any) -> Any:
    """In the checkpoint's own type, the weights stay in the mapped files until the build reads them."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if quantization := getattr(config, "quantization_config", None):
        raise UnsupportedError(
            f"cannot read {name}, whose weights are quantised by {quantization.get('quant_method')!r}"
        )
    for classes, has_encoder in _KINDS:
        if type(config) in classes and config.is_encoder_decoder == has_encoder:
            return classes[type(config)].from_pretrained(name, dtype=precision or "auto")
    raise UnsupportedError(f"{name} is no language model: its type is {config.model_type!r}")
