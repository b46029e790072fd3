"""A generator's calibration, which runs its step in PyTorch."""

import pytest
import torch
from torch import randn

import kilnrt
from harness import assert_close, assert_matches_eager
from kilnrt.pytorch.generation import calibration, decoder, methods
from tiny_generators import VOCABULARY, prompts_of, tiny


@pytest.mark.parametrize(
    ("causal", "window", "softcap", "has_extras"),
    [(True, None, None, False), (True, 5, 2.0, True), (False, None, None, False)],
)
def test_paged_attention_in_pytorch_and_in_an_engine(causal, window, softcap, has_extras, device):
    def attend(query, keys, values, table, lengths, ends, bias, sinks):
        extras = (bias, sinks) if has_extras else (None, None)
        settings = 6, 4, 0.4, causal, window, softcap, *extras
        return torch.ops.kilnrt.paged_attention(query, keys, values, table, lengths, ends, *settings)

    tensors = randn(10, 4, 8), randn(48, 2, 8), randn(48, 2, 8)
    sequences = torch.randperm(12).view(3, 4), torch.tensor([13, 6, 7]), torch.tensor([1, 7, 10])
    assert_matches_eager(attend, *tensors, *sequences, randn(4, 16), randn(4), device=device)


def test_the_steps_see_what_the_model_would():
    model, (prompt,) = tiny("mistral", num_hidden_layers=2, sliding_window=7), prompts_of(50)
    layers, _ = decoder.examine(model, 64, None)
    step, cache = methods.Step(model, layers, 64, None, None), [torch.empty(0, 2, 8)] * 4
    pieces = prompt[:40], prompt[40:]
    for piece, arguments in zip(pieces, calibration.steps_on([prompt], 40, 4, cache), strict=True):
        ends = arguments[4]
        assert len(ends) == 4 and ends[-1] == len(piece)
        assert_close(step(*arguments), model(torch.tensor([piece])).logits[0, ends - 1])


@pytest.mark.heavy
def test_int4_spares_the_busiest_inputs(device):
    model = tiny("llama", device, vocab_size=2000, hidden_size=128, initializer_range=0.02)
    model.model.norm.weight[::32] = 30
    model.get_input_embeddings().weight.mul_(100)  # so that the head's error is all that counts
    tokens = torch.arange(2000, device=model.device)[:, None]
    want = model(tokens).logits.argmax(2).tolist()

    def mistakes(**settings):
        llm = kilnrt.compile_generator(model, max_length=64, quantize="int4", **settings)
        return sum(got != right for got, right in zip(llm.generate(tokens.tolist(), 1), want, strict=True))

    assert mistakes(calibration=prompts_of(100, 1, 30, vocabulary=2000)) < mistakes()


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([], "is empty"),
        (["some text"], "each a list of token ids"),
        ([1, 2], "each a list of token ids"),
        ([[1], []], r"calibration\[1\] must have some tokens"),
        ([[VOCABULARY]], "from 0 to 96"),
    ],
)
def test_bad_prompts(prompts, message):
    with pytest.raises(kilnrt.InputError, match=message):
        kilnrt.compile_generator(tiny("llama"), max_length=16, quantize="int4", calibration=prompts)


def test_an_encoder_takes_none():
    with pytest.raises(kilnrt.InputError, match="encoder-decoder"):
        kilnrt.compile_generator(tiny("t5", num_layers=1), quantize="int4", calibration=[[3]])
