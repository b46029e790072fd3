"""Finds the model that a folder or a hub name stands for."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.utils import cached_file

from ...errors import FormatError, UnsupportedError
from . import checkpoints

# In the order that they are tried. Some encoder-decoder families also have a decoder that stands alone.
_KINDS = (
    (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, True),
    (transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, True),
    (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, False),
)


def model_and_device(model: Any, device: Any, precision: Any) -> tuple[Any, Any]:
    """The default device is where the model is, or the best one if it is yet to be loaded."""
    if isinstance(model, str | os.PathLike):
        model, device = _load(model, precision), device or ("cuda" if torch.cuda.is_available() else "cpu")
        # A build runs the model once, and the host would be slow to unpack its weights.
        is_narrow = any(isinstance(module, checkpoints.NarrowLinear) for module in model.modules())
        return model.to(device) if is_narrow and device != "cuda-emulated" else model, device
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"expected a transformers model, a folder or a hub name, got {type(model).__name__}")
    return model, model.device if device is None else device


def _load(name: Any, precision: Any) -> Any:
    """In the checkpoint's own type, the weights stay in the mapped files until the build reads them."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    for classes, has_encoder in _KINDS:
        if type(config) not in classes or config.is_encoder_decoder != has_encoder:
            continue
        if getattr(config, "quantization_config", None):
            return _load_quantized(
                classes[type(config)], name, config, precision or config.dtype or "float16"
            )
        return classes[type(config)].from_pretrained(name, dtype=precision or "auto")
    raise UnsupportedError(f"{name} is no language model: its type is {config.model_type!r}")


def _tensors_in(name: Any) -> dict[str, Any]:
    index = cached_file(name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    files = (
        set(json.loads(Path(index).read_text())["weight_map"].values()) if index else ["model.safetensors"]
    )
    return {key: tensor for file in files for key, tensor in load_file(cached_file(name, file)).items()}


def _load_quantized(kind: Any, name: Any, config: Any, dtype: Any) -> Any:
    """transformers loads the rest, with weights that take no memory where the narrow layers will go."""
    quantization, dtype = config.quantization_config, getattr(torch, str(dtype).removeprefix("torch."))
    checkpoints.check_method(quantization)
    del config.quantization_config
    tensors = _tensors_in(name)
    layers = checkpoints.take_narrow_layers(tensors, quantization)
    stand_ins = {key: torch.zeros((), dtype=dtype).expand(layer.shape) for key, layer in layers.items()}
    tensors |= {f"{key}.weight": weight for key, weight in stand_ins.items()}
    model, report = kind.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if report["missing_keys"]:
        raise FormatError(f"{name} lacks the weights {', '.join(sorted(report['missing_keys']))}")
    # It may have given them other names.
    keys = {weight.data_ptr(): key for key, weight in stand_ins.items()}
    for path, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear and (key := keys.pop(module.weight.data_ptr(), None)):
            layers[key].bias = module.bias
            model.set_submodule(path, layers[key])
    if keys:
        raise UnsupportedError(
            f"the quantised layer {min(keys.values())} is not a plain nn.Linear in the model"
        )
    with contextlib.suppress(OSError):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model
