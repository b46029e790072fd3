"""Turns typical prompts into the arguments of a step, which `quantize=` then observes."""

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...errors import InputError
from .attention import PAGE_SIZE


def checked_prompts(model: Any, calibration: Iterable[Any]) -> list[list[int]]:
    if model.config.is_encoder_decoder:
        raise InputError("an encoder-decoder model takes no calibration")
    vocabulary = model.get_input_embeddings().num_embeddings
    try:
        prompts = [list(map(operator.index, prompt)) for prompt in calibration]
    except TypeError as error:
        raise InputError(
            f"calibration must be a list of prompts, each a list of token ids: {error}"
        ) from None
    for index, prompt in enumerate(prompts):
        if not prompt or not all(0 <= token < vocabulary for token in prompt):
            raise InputError(f"calibration[{index}] must have some tokens, each from 0 to {vocabulary - 1}")
    return prompts


def steps_on(
    prompts: list[list[int]], longest: int, max_batch: int, cache: list[Any]
) -> Iterator[tuple[Any, ...]]:
    """Arguments of methods.Step, with a small cache of that kind. Each `longest` tokens stand alone."""
    for tokens in (piece for prompt in prompts for piece in torch.tensor(prompt).split(longest)):
        count = len(tokens)
        positions, chosen = torch.arange(count), tokens.new_zeros(max_batch)
        # Only a sequence's last token reaches the head, so many sequences share the piece and its pages.
        ends = torch.arange(count, 0, -math.ceil(count / max_batch)).flip(0)
        table = torch.arange(math.ceil(count / PAGE_SIZE)).expand(len(ends), -1)
        pages = [torch.empty(count, *x.shape[1:], dtype=x.dtype) for x in cache]
        yield tokens, positions, positions, ends, ends, torch.empty(count, 0).byte(), chosen, table, [], pages
