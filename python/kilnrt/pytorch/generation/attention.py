"""KilnRT's attention operator, and how a transformers model is made to call it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers

PAGE_SIZE = 16
_NAME = "kilnrt_paged"

# Attention for the packed tokens of B sequences, over keys and values that are already in a paged cache.
#
#   query [T, H, D]      sequence b has the queries from ends[b - 1] up to ends[b]: 1 to `longest` of them
#   keys [N, G, D], values [N, G, E]
#                        position p of sequence b is row table[b, p // page_size] * page_size + p % page_size
#   lengths [B]          how many keys each has. No other row affects the result, even if it holds NaN.
#   causal               the queries are a sequence's last tokens, and see no later key; else they see all
#   window               a query sees only its own key and the window - 1 before it
#   softcap              a scaled score s becomes softcap * tanh(s / softcap)
#   bias [H, R]          is then added, by the distance from the key to the query
#   sinks [H]            one more score in each softmax, for no value
#
# It gives [T, H, E], worked out in the cache's type. convert/operators/paged.cpp has an engine's form.
_library = torch.library.Library("kilnrt", "FRAGMENT")
_library.define(
    "paged_attention(Tensor query, Tensor keys, Tensor values, Tensor table, Tensor lengths, Tensor ends, "
    "SymInt longest, int page_size, float scale, bool causal, int? window, float? softcap, Tensor? bias, "
    "Tensor? sinks) -> Tensor"
)


@torch.library.register_fake("kilnrt::paged_attention", lib=_library)
def _result(query: Any, keys: Any, values: Any, *_: Any) -> Any:
    return query.new_empty(*query.shape[:2], values.shape[2])


@torch.library.impl("kilnrt::paged_attention", "CompositeExplicitAutograd", lib=_library)
def _in_pytorch(query: Any, keys: Any, values: Any, table: Any, lengths: Any, ends: Any, *rest: Any) -> Any:
    """Calibration runs a step this way."""
    _, page_size, scale, causal, window, softcap, bias, sinks = rest
    results = []
    for q, pages, length in zip(query.tensor_split(ends[:-1].tolist()), table, lengths.tolist(), strict=True):
        positions = torch.arange(length, device=query.device)
        rows = pages[positions // page_size] * page_size + positions % page_size
        k, v = (x[rows].float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
        scores = torch.einsum("thd,shd->hts", q.float(), k) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if causal:
            distances = positions[length - len(q) :, None] - positions
            if bias is not None:
                scores += bias[:, distances.clamp(min=0)]
            scores.masked_fill_((distances < 0) | (distances >= (window or length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
        results.append(torch.einsum("hts,she->the", scores.softmax(2)[..., :length], v))
    return torch.cat(results).to(query.dtype)


class Mask(NamedTuple):
    """What the model is given in place of a mask."""

    is_visible: Callable[..., Any]  # of the batch, the head, the query's position and the key's


class Call(NamedTuple):
    """One use of attention by a model. The tensors are [tokens, heads, head_dim]."""

    module: Any
    query: Any
    key: Any
    value: Any
    mask: Any
    settings: dict[str, Any]


_handler: ContextVar[Callable[[Call], Any]] = ContextVar("handler")


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **settings: Any
) -> Any:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return _handler.get()(Call(module, query, key, value, attention_mask, settings))[None], None


transformers.AttentionInterface.register(_NAME, _attend)
transformers.AttentionMaskInterface.register(_NAME, lambda mask_function, **_: Mask(mask_function))


@contextlib.contextmanager
def changed(owners: Any, name: str, value: Any) -> Iterator[None]:
    old = [(owner, getattr(owner, name)) for owner in owners]
    try:
        for owner, _ in old:
            setattr(owner, name, value)
        yield
    finally:
        for owner, previous in old:
            setattr(owner, name, previous)


def configs_of(model: Any) -> list[Any]:
    configs = (getattr(module, "config", None) for module in model.modules())
    return list({id(c): c for c in configs if isinstance(c, transformers.PreTrainedConfig)}.values())


@contextlib.contextmanager
def attending(model: Any, handler: Callable[[Call], Any]) -> Iterator[None]:
    """The model's attention is `handler`, which gives [tokens, heads, head_dim]."""
    token = _handler.set(handler)
    try:
        with changed(configs_of(model), "_attn_implementation_internal", _NAME):
            yield
    finally:
        _handler.reset(token)
