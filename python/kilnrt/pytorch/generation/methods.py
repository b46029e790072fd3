"""Exports a generator's methods. src/kilnrt/generate/runner.cpp calls them."""

import math
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch

from ...errors import InputError
from ...generation.generator import SETTINGS_METHOD
from ..quantization.schemes import quantized
from ..serializer import with_sizes
from ..tracing import export
from .attention import PAGE_SIZE, Call
from .calibration import checked_prompts, steps_on
from .decoder import Layer, alone, bias_by_distance, examine, logits_of, refuse, traceable
from .sampling import dimension, export_samplers
from .start import start_of
from .truncation import SMALL_TOP_K


class Wishes(NamedTuple):
    """The arguments of compile_generator."""

    max_length: int | None
    max_batch: int
    cache_tokens: int | None
    chunk_size: int
    device: str
    precision: Any
    quantize: str | None
    calibration: Any


class Source(NamedTuple):
    """What an encoder takes."""

    example: Any
    max_length: int  # of its result
    vocabulary: int = 0  # if it takes tokens


class Method(torch.nn.Module):
    """The model's weights have the same names in every method, and so are held once."""

    def __init__(self, model: Any, layers: list[Layer]) -> None:
        super().__init__()
        self.model, self.layers, self.training = model, layers, False

    def with_pages(self, cache: list[Any], attend: Callable[..., Any]) -> Callable[[Call], Any]:
        """Gives `attend` each call with its layer, and that layer's keys and values."""
        uses = iter(zip(self.layers, _places(self.layers), strict=True))

        def handler(call: Call) -> Any:
            layer, place = next(uses)
            return attend(call, layer, cache[2 * place], cache[2 * place + 1])

        return handler


def _places(layers: list[Layer]) -> list[int]:
    """Where each layer has its pages. A source's tokens and the decoder's own take turns in one tensor."""
    places: list[int] = []
    for i, layer in enumerate(layers):
        shares = i > 0 and layer.is_cross and not layers[i - 1].is_cross and layer[:3] == layers[i - 1][:3]
        places.append(places[-1] + (not shares) if places else 0)
    return places


def _write(call: Call, keys: Any, values: Any, slots: Any) -> None:
    keys.index_copy_(0, slots, call.key.to(keys.dtype))
    values.index_copy_(0, slots, call.value.to(values.dtype))


class Step(Method):
    """Adds the packed tokens of several sequences to the cache, and gives the logits after each one's last.

    The token -1 - r stands for chosen[r], so a step can be queued before the one ahead of it has run.
    """

    def __init__(self, model: Any, layers: list[Layer], max_length: int, encoded: Any, allowed: Any) -> None:
        super().__init__(model, layers)
        self.max_length, self.encoded = (
            max_length,
            None if encoded is None else (encoded.shape, encoded.dtype),
        )
        self.register_buffer("allowed", allowed)

    def forward(
        self,
        tokens: Any,
        positions: Any,
        slots: Any,
        lengths: Any,
        ends: Any,
        longest: Any,
        chosen: Any,
        table: Any,
        source: list[Any],
        cache: list[Any],
    ) -> Any:
        def attend(call: Call, layer: Layer, keys: Any, values: Any) -> Any:
            if not layer.is_cross:
                _write(call, keys, values, slots)
            scale = call.settings.get("scaling")
            return torch.ops.kilnrt.paged_attention(
                call.query,
                keys,
                values,
                *(source[::-1] if layer.is_cross else (table, lengths)),
                ends,
                longest.shape[0],
                PAGE_SIZE,
                call.query.shape[2] ** -0.5 if scale is None else scale,
                not layer.is_cross,
                layer.window,
                call.settings.get("softcap"),
                bias_by_distance(layer.bias_module, self.max_length) if layer.bias_module else None,
                call.settings.get("s_aux"),
            )

        def last_of_each(_: Any, arguments: tuple[Any, ...]) -> Any:
            return arguments[0].index_select(1, ends - 1)

        tokens = torch.where(
            tokens < 0, chosen.index_select(0, (-1 - tokens).clamp(min=0)).clamp(min=0), tokens
        )
        # The cache has the keys that the model would make of this.
        encoded = self.encoded and tokens.new_zeros(self.encoded[0], dtype=self.encoded[1])
        with self.model.get_output_embeddings().register_forward_pre_hook(last_of_each):
            logits = logits_of(self.model, tokens, positions, encoded, self.with_pages(cache, attend))
        if self.allowed is None:
            return logits
        return logits.masked_fill(~self.allowed[(lengths - 1).clamp(max=len(self.allowed) - 1)], -torch.inf)


class Encode(Method):
    """Runs the encoder, and adds the keys and values that the decoder makes of its result to the cache."""

    def forward(self, source: Any, slots: Any, cache: list[Any]) -> Any:
        def attend(call: Call, layer: Layer, keys: Any, values: Any) -> Any:
            if layer.is_cross:
                _write(call, keys, values, slots)
            return alone(call, layer.is_cross)

        token = slots.new_zeros(1)
        logits_of(self.model, token, token, _encode(self.model, source), self.with_pages(cache, attend))
        return token


class Constants(torch.nn.Module):
    def __init__(self, lists: list[list[int]]) -> None:
        super().__init__()
        for i, numbers in enumerate(lists):
            self.register_buffer(f"generator_settings_{i}", torch.tensor(numbers, dtype=torch.int64))

    def forward(self) -> Any:
        return [numbers.clone() for numbers in self.buffers()]


def _encode(model: Any, source: Any) -> Any:
    return model.get_encoder()((source.to(model.dtype) if source.is_floating_point() else source)[None])[0]


def _max_length(model: Any, wanted: int | None) -> int:
    """Rotary and relative positions go on for ever, but a table of them ends."""
    config = model.config.get_text_config(decoder=True)
    limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    if wanted is None:
        return min(4096, limit or 4096)
    if limit is None or wanted <= limit or getattr(config, "rope_parameters", None):
        return wanted
    warnings.warn(f"max_length is {limit}, not {wanted}: the model has no more positions", stacklevel=4)
    return int(limit)


def _source_of(model: Any, max_length: int) -> Source | None:
    if not model.config.is_encoder_decoder:
        return None
    encoder = model.get_encoder()
    if model.main_input_name == "input_ids":
        example = torch.zeros(2, dtype=torch.int64, device=model.device)
        return Source(example, max_length, encoder.get_input_embeddings().num_embeddings)
    if not hasattr(encoder, "num_mel_bins"):
        refuse(model, f"its encoder takes {model.main_input_name} of a shape that is not fixed")
    frames = encoder.max_source_positions * encoder.conv1.stride[0] * encoder.conv2.stride[0]
    return Source(
        torch.zeros(encoder.num_mel_bins, frames, device=model.device), encoder.max_source_positions
    )


def _page_count(model: Any, wishes: Wishes, request_pages: int, page_bytes: int) -> int:
    """By default enough for max_batch requests of max_length, if that leaves room for much else."""
    if wishes.cache_tokens is not None:
        if (count := -(-wishes.cache_tokens // PAGE_SIZE)) < request_pages:
            raise InputError(f"cache_tokens must hold one request of max_length: {request_pages * PAGE_SIZE}")
        return count
    if wishes.device in ("cpu", "cuda-emulated"):
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    else:
        device = int(wishes.device) if wishes.device.isdigit() else wishes.device
        room = (torch.cuda.mem_get_info(device)[0] - sum(p.nbytes for p in model.parameters())) // 2
    return max(request_pages, min(request_pages * wishes.max_batch, room // page_bytes))


def _export_step(step: Step, cache: list[Any], wishes: Wishes, widths: list[int]) -> Any:
    """`widths` are the most pages of a sequence, and of its source."""

    def example(*axes: Any) -> tuple[Any, dict[int, Any]]:
        sizes = [axis if isinstance(axis, int) else 2 for axis in axes]
        tensor = torch.zeros(
            sizes, dtype=torch.int64 if all(sizes) else torch.uint8, device=step.model.device
        )
        return tensor, {i: axis for i, axis in enumerate(axes) if not isinstance(axis, int)}

    rows = dimension("rows", wishes.max_batch) if wishes.max_batch > 1 else 1
    count = dimension("tokens", wishes.chunk_size)
    longest = dimension("longest", wishes.chunk_size)
    tables = [(rows, dimension(f"pages{i}", width)) for i, width in enumerate(widths)]
    own = [(count,)] * 3 + [(rows,), (rows,), (longest, 0), (wishes.max_batch,), tables[0]]
    inputs, shapes = zip(*(example(*axes) for axes in own), strict=True)
    source = [example(*axes) for table in tables[1:] for axes in ((rows,), table)]
    return export(
        step,
        (*inputs, [tensor for tensor, _ in source], cache),
        dynamic_shapes=(*shapes, [shape for _, shape in source], [{}] * len(cache)),
    )


def _lengths(program: Any, *names: str) -> list[Any]:
    inputs = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    return [sympy.sympify(inputs[name].shape[0]) for name in names]


def _special_cases(step: Any, samplers: dict[str, Any], wishes: Wishes) -> dict[str, Any]:
    """The same programs with fewer sizes that vary."""
    count, longest, rows = _lengths(step, "tokens", "longest", "ends")
    # With one token of each sequence, attention reads the pages in place.
    programs = {"decode": with_sizes(step, {count: rows, longest: sympy.S.One})}
    # On a GPU a lone stream waits for each launch, and small kernels of fixed sizes share one.
    if wishes.max_batch > 1 and wishes.device != "cpu":
        programs["decode_one"] = with_sizes(step, dict.fromkeys((count, longest, rows), sympy.S.One))
        for name, sampler in samplers.items():
            programs[f"{name}_one"] = with_sizes(
                sampler, dict.fromkeys(_lengths(sampler, "logits"), sympy.S.One)
            )
    return programs


def _export_encoder(encode: Encode, source: Source, cache: list[Any]) -> Any:
    length = {0: dimension("source", source.max_length)} if source.vocabulary else {}
    slots = source.example.new_zeros(2 if length else source.max_length, dtype=torch.int64)
    return export(encode, (source.example, slots, cache), None, (length, length, [{}] * len(cache)))


def _example_cache(model: Any, layers: list[Layer], wishes: Wishes, request_pages: int) -> list[Any]:
    """Keys and values in turn. Tracing never touches their memory."""
    narrow = getattr(torch, str(wishes.precision or "float32").removeprefix("torch."))
    kinds = [
        (shape, narrow if layer.dtype == torch.float32 else layer.dtype)
        for layer in dict(zip(_places(layers), layers, strict=True)).values()
        for shape in (layer.key_shape, layer.value_shape)
    ]
    page_bytes = PAGE_SIZE * sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
    rows = (_page_count(model, wishes, request_pages, page_bytes) + 1) * PAGE_SIZE
    return [torch.empty(rows, *shape, dtype=dtype, device=model.device) for shape, dtype in kinds]


@torch.no_grad()
def export_all(model: Any, wishes: Wishes) -> dict[str, Any]:
    max_length = _max_length(model, wishes.max_length)
    prompts = None if wishes.calibration is None else checked_prompts(model, wishes.calibration)
    wishes = wishes._replace(chunk_size=max(wishes.chunk_size, wishes.max_batch))
    with traceable(model, max_length):
        source = _source_of(model, max_length)
        encoded = source and _encode(model, source.example)[:, :2]
        layers, vocabulary = examine(model, max_length, encoded)
        start = start_of(model, vocabulary)
        lengths = [max_length, source.max_length] if source else [max_length]
        widths = [math.ceil(length / PAGE_SIZE) for length in lengths]
        cache = _example_cache(model, layers, wishes, sum(widths))
        step = Step(model, layers, max_length, encoded, start.allowed)
        programs = {"step": _export_step(step, cache, wishes, widths)}
        if source:
            programs["encode"] = _export_encoder(Encode(model, layers), source, cache)
    pages = len(cache[0]) // PAGE_SIZE - 1
    longest = min(wishes.chunk_size, max_length)
    steps = None if prompts is None else list(steps_on(prompts, longest, wishes.max_batch, cache))
    # The real cache needs their room.
    for program in programs.values():
        program.example_inputs = None
    del cache
    torch.cuda.empty_cache()
    programs = quantized(programs, wishes.quantize, {"step": steps}, wishes.device)

    logits = programs["step"].graph.output_node().args[0][-1].meta["val"]
    numbers = [PAGE_SIZE, pages, max_length, wishes.max_batch, wishes.chunk_size, vocabulary, SMALL_TOP_K]
    numbers += [*(source[1:] if source else (0, 0)), start.chosen]
    stops = model.generation_config.eos_token_id
    features = list(source.example.shape) if source and not source.vocabulary else []
    lists = [numbers, start.tokens, [stops] if isinstance(stops, int) else list(stops or ()), features]
    samplers = export_samplers(vocabulary, wishes.max_batch, logits.dtype)
    programs |= _special_cases(programs["step"], samplers, wishes)
    return {**programs, **samplers, SETTINGS_METHOD: export(Constants(lists), ())}
