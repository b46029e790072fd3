"""Runs a model on packed tokens, and finds out whether that is right for it.

The tokens of several sequences go in as one, each with its own position. That gives the model's own
answers if attention is the only place where tokens meet.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from ...errors import UnsupportedError
from .attention import Call, Mask, attending, changed, configs_of

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# Of those that the attention function is given. A sliding window is read from the mask, as eager does.
_KNOWN_SETTINGS = {
    *("scaling", "softcap", "s_aux", "position_bias", "dropout", "sliding_window", "is_causal"),
    *("position_ids", "use_cache", "output_attentions", "output_hidden_states", "output_router_logits"),
    *("return_dict", "logits_to_keep"),
}


class Layer(NamedTuple):
    """One use of attention."""

    key_shape: tuple[int, ...]  # for one token
    value_shape: tuple[int, ...]
    dtype: Any
    is_cross: bool
    window: int | None
    bias_module: Any  # that works out a relative position bias, as T5's does


def refuse(model: Any, reason: str) -> NoReturn:
    raise UnsupportedError(f"cannot generate with {type(model).__name__}: {reason}")


def logits_of(model: Any, tokens: Any, positions: Any, encoded: Any, handler: Callable[[Call], Any]) -> Any:
    """`encoded` is the encoder's result, or None if there is no encoder."""
    # Without a mask, transformers would look for the sequences' bounds in the positions.
    arguments = {"input_ids": tokens[None], "attention_mask": torch.ones_like(tokens, dtype=torch.bool)[None]}
    prefix = "" if encoded is None else "decoder_"
    if f"{prefix}position_ids" in inspect.signature(model.forward).parameters:
        arguments["position_ids"] = positions[None]
    arguments = {prefix + name: value for name, value in arguments.items()}
    if encoded is not None:
        arguments["encoder_outputs"] = (encoded,)
    with attending(model, handler):
        return model(**arguments, use_cache=False, return_dict=True).logits[0]


def alone(call: Call, is_cross: bool) -> Any:
    """What attention would give if each query saw only one key."""
    value = call.value[:1] if is_cross else call.value
    value = value.repeat_interleave(call.query.shape[1] // value.shape[1], 1)
    return value.expand(call.query.shape[0], -1, -1)


def bias_by_distance(module: Any, max_length: int) -> Any:
    return module.compute_bias(1, max_length, past_seen_tokens=max_length - 1)[0, :, 0].flip(1)


@contextlib.contextmanager
def traceable(model: Any, max_length: int) -> Iterator[None]:
    """Takes out the branches on data that make no difference, and leaves the model as it was."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(changed(list(model.modules()), "training", False))
        loops = [c for c in configs_of(model) if c._experts_implementation == "eager"]
        stack.enter_context(changed(loops, "_experts_implementation_internal", "grouped_mm"))
        for module in model.modules():
            kind = getattr(module, "rope_type", None)
            if kind not in ("dynamic", "longrope"):
                continue
            limit = module.original_max_seq_len
            if kind == "longrope":
                limit = module.config.rope_parameters["original_max_position_embeddings"]
            if max_length > limit:
                refuse(
                    model,
                    f"its {kind} rotary embedding changes after {limit} tokens: give max_length={limit}",
                )
            stack.enter_context(changed([module], "rope_type", "default"))
            stack.enter_context(changed([module], "inv_freq", module.original_inv_freq.clone()))
        yield


def examine(model: Any, max_length: int, encoded: Any) -> tuple[list[Layer], int]:
    """The model's uses of attention, and how many logits it gives. It may raise UnsupportedError."""
    if not model.can_generate():
        refuse(model, "it has no language-model head")
    kinds = set(getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ())
    if kinds - _ATTENTION_LAYERS or model._is_stateful:
        others = ", ".join(sorted(kinds - _ATTENTION_LAYERS)) or "recurrent"
        refuse(model, f"its {others} layers keep other state than keys and values")
    if not model._can_set_attn_implementation():
        refuse(model, "its attention does not go through transformers' AttentionInterface")

    # Each token comes twice, with the same position but with other neighbours.
    tokens = (
        torch.tensor([1, 2, 3, 3, 2, 1], device=model.device) % model.get_input_embeddings().num_embeddings
    )
    calls: list[Call] = []

    def record(call: Call) -> Any:
        calls.append(call)
        return alone(call, len(call.key) != len(call.query))

    try:
        logits = logits_of(model, tokens, tokens % max_length, encoded, record)
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        refuse(model, f"it does not run with KilnRT's attention function ({type(error).__name__}: {error})")
    if not calls:
        refuse(model, "it has no attention")
    layers: list[Layer] = []
    for call in calls:
        layers.append(_layer_of(model, call, max_length, len(tokens), layers))
    seen = [logits, *(call.query for call in calls)]
    seen += [x for call, layer in zip(calls, layers, strict=True) if not layer.is_cross for x in call[2:4]]
    if not all(map(_is_mirrored, seen)):
        refuse(model, "it ignores position_ids, or its tokens meet outside attention")
    return layers, logits.shape[-1]


def _is_mirrored(x: Any) -> bool:
    """One pair is enough: rounding may send another's tokens to different experts."""
    tolerance = 1e-3 if x.element_size() > 2 else 5e-2
    x = x.flatten(1).float()
    return not ((x - x.flip(0)).norm(dim=1) > tolerance * x.norm(dim=1)).all()


def _layer_of(model: Any, call: Call, max_length: int, count: int, earlier: list[Layer]) -> Layer:
    if unknown := [k for k, v in call.settings.items() if v is not None and k not in _KNOWN_SETTINGS]:
        refuse(model, f"its attention takes {', '.join(unknown)}")
    is_cross = len(call.key) != count
    if call.query.ndim != 3 or len(call.query) != count or (is_cross and not model.config.is_encoder_decoder):
        refuse(model, "its attention does not have one query and one key for each token")

    bias, bias_module = call.settings.get("position_bias"), None
    if bias is not None and not (is_cross and not bias.any()):
        owners = [layer.bias_module for layer in earlier if layer.bias_module]
        owners += [call.module] if getattr(call.module, "has_relative_attention_bias", False) else []
        known = bias_by_distance(bias_module := owners[-1], count) if owners and not is_cross else None
        if known is None or not torch.equal(known, bias[0, :, -1].flip(1)):
            refuse(model, "its attention has a bias that depends on more than a key's distance")
    window = None if is_cross else _window_of(model, call.mask, max_length)
    return Layer(call.key.shape[1:], call.value.shape[1:], call.query.dtype, is_cross, window, bias_module)


def _window_of(model: Any, mask: Any, max_length: int) -> int | None:
    if not isinstance(mask, Mask):
        refuse(model, "its attention's mask is not one that transformers.masking_utils made")
    keys = torch.arange(max_length, device=model.device)
    queries = torch.cat([keys[:: -(-max_length // 61)], keys[-1:]])[:, None]
    visible = mask.is_visible(keys[0], keys[0], queries, keys).expand(len(queries), max_length)
    window = int(visible[-1].sum())
    if not torch.equal(visible, (keys <= queries) & (keys > queries - window)):
        refuse(model, f"over {max_length} tokens, its attention is neither causal nor a sliding window")
    return window if window < max_length else None
