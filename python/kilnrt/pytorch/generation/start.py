"""How the decoder of an encoder-decoder model starts, by its generation config."""

import copy
from typing import Any, NamedTuple
from unittest import mock

import torch

from .decoder import refuse

_LANGUAGE = -1


class Start(NamedTuple):
    tokens: list[int]
    chosen: int  # how many more tokens of its prompt the decoder chooses
    allowed: Any  # bool [positions, vocabulary]: what may follow each, and the last all later ones; or None


def start_of(model: Any, vocabulary: int) -> Start:
    if not model.config.is_encoder_decoder:
        return Start([], 0, None)
    config, prompt = model.generation_config, _prompt(model)
    allowed = torch.ones(len(prompt) + 1, vocabulary, dtype=torch.bool)
    for rows, tokens in ((allowed, config.suppress_tokens), (allowed[-2:-1], config.begin_suppress_tokens)):
        rows[:, [token for token in tokens or () if token < vocabulary]] = False
    forced = [*prompt[1:], config.forced_bos_token_id if len(prompt) == 1 else None]
    for row, token in zip(allowed, forced, strict=False):
        if token is not None:
            row[:] = False
            row[list(config.lang_to_id.values()) if token == _LANGUAGE else token] = True
    given = [*prompt, _LANGUAGE].index(_LANGUAGE)
    return Start(prompt[:given], len(prompt) - given, None if allowed.all() else allowed.to(model.device))


def _prompt(model: Any) -> list[int]:
    config = copy.deepcopy(model.generation_config)
    if config.decoder_start_token_id is None:
        config.decoder_start_token_id = config.bos_token_id
    if not isinstance(config.decoder_start_token_id, int):
        refuse(model, "its generation config has no decoder_start_token_id")
    if not hasattr(model, "detect_language"):
        return [config.decoder_start_token_id]
    # Whisper's has a language, a task and a token that turns timestamps off.
    config.return_timestamps = False
    with mock.patch.object(model, "detect_language", return_value=torch.tensor([_LANGUAGE])):
        return list(model._retrieve_init_tokens(None, 1, config, model.config, None, {})[0].tolist())
