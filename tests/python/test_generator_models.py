"""A generator gives transformers' own greedy tokens, for each family, or says why it cannot."""

import pytest
import torch
import transformers

import kilnrt
from harness import download
from tiny_generators import VOCABULARY, expected, prompts_of, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.slow_on_gpu]

GEMMA = {"num_hidden_layers": 2, "sliding_window": 7, "query_pre_attn_scalar": 8}
FAMILIES = {
    "qwen3": {},
    "mistral": {"sliding_window": 19},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "phi": {},
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "t5": {"d_ff": 48, "d_kv": 8, "num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    | {"num_hidden_layers": 2, "initializer_factor": 3.0},
}
MORE_FAMILIES = {
    "gemma3_text": {**GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {
        "num_hidden_layers": 2,
        "sliding_window": 7,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "mixtral": {"num_local_experts": 4},
    "phi3": {},
}


def small_generator(model, device):
    return kilnrt.compile_generator(model, max_length=64, max_batch=4, chunk_size=24, device=device)


# test_generator.py has Llama.
@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(f, marks=pytest.mark.slow) for f in MORE_FAMILIES)]
)
def test_greedy_tokens_alone_and_in_a_mixed_batch(family, device):
    model = tiny(family, device, **(FAMILIES | MORE_FAMILIES)[family])
    llm, prompts = small_generator(model, device), prompts_of(1, 5, 44, 17, 32)
    want = [expected(model, prompt, 18) for prompt in prompts]
    assert len({token for tokens in want for token in tokens}) > 9
    assert llm.generate(prompts, max_new_tokens=18) == want
    assert [list(llm.stream(prompt, max_new_tokens=18)) for prompt in prompts] == want


@pytest.mark.slow_on_gpu(False)
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_float16_takes_the_likeliest_token_but_for_rounding(family, device):
    """A GPU has other kernels for soft caps and experts in a half type."""
    model = tiny(family, device, **FAMILIES[family]).half()
    prompts = prompts_of(1, 30, 17)
    answers = small_generator(model, device).generate(prompts, max_new_tokens=6)
    for prompt, tokens in zip(prompts, answers, strict=True):
        ids = torch.tensor(prompt + tokens, device=model.device)
        logits = model.float()(ids[None]).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits.gather(1, ids[len(prompt) :, None])[:, 0]).max() < 0.05


def test_whisper_detects_the_language_and_transcribes(device):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    sizes |= {"decoder_attention_heads": 4, "num_mel_bins": 6, "max_source_positions": 20, "init_std": 0.5}
    model = tiny("whisper", device, decoder_start_token_id=90, max_target_positions=64, **sizes)
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=90,
        eos_token_id=89,
        pad_token_id=89,
        lang_to_id={"<|en|>": 91, "<|de|>": 92, "<|fr|>": 93},
        task_to_id={"transcribe": 94, "translate": 95},
        forced_decoder_ids=[[1, None], [2, 94]],
        no_timestamps_token_id=96,
        is_multilingual=True,
        suppress_tokens=[*range(40), *range(89, VOCABULARY)],
        begin_suppress_tokens=[*range(40, 80)],
    )
    llm, clips = small_generator(model, device), torch.randn(5, 6, 40, device=model.device) * 3
    assert llm.generate(clips, max_new_tokens=15) == model.generate(clips, max_new_tokens=15).tolist()
    with pytest.raises(kilnrt.InputError, match=r"float32\[6, 40\], got float32\[6, 39\]"):
        llm.stream(clips[0, :, 1:].cpu().numpy())
    with pytest.raises(kilnrt.InputError, match="got token ids"):
        llm.stream([1, 2])


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("mamba", {}, "keep other state than keys and values"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "its conv layers"),
        ("bloom", {}, "does not go through transformers' AttentionInterface"),
        (
            "bart",
            {"decoder_layers": 1, "decoder_ffn_dim": 8, "decoder_attention_heads": 4},
            "ignores position_ids",
        ),
        ("llama", {"is_causal": False}, "neither causal nor a sliding window"),
        ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": LONGROPE}, "give max_length=32"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(family, settings, reason):
    model = tiny(family, **settings).train()
    with pytest.raises(kilnrt.UnsupportedError, match=reason):
        small_generator(model, "cpu")
    assert model.training
    assert model.config._attn_implementation == "eager"


def test_a_model_that_cannot_be_exported_is_refused():
    model = tiny("llama")
    model.model.norm.register_forward_hook(lambda _, __, y: y if y.sum() > 0 else -y)
    with pytest.raises(
        kilnrt.UnsupportedError, match="LlamaForCausalLM: .*depends on the contents of a tensor"
    ):
        small_generator(model, "cpu")


def test_compile_says_what_to_do_about_a_cache():
    with pytest.raises(kilnrt.UnsupportedError, match=r"use_cache=False.*compile_generator"):
        kilnrt.compile(tiny("llama"), [torch.tensor([[1, 2, 3]])])


def test_bad_arguments():
    with pytest.raises(TypeError, match="a transformers model, a folder or a hub name"):
        kilnrt.compile_generator(torch.nn.Linear(1, 1))
    with pytest.raises(kilnrt.InputError, match="max_batch must be a positive integer, got 0"):
        kilnrt.compile_generator(tiny("llama"), max_batch=0)
    with pytest.raises(kilnrt.InputError, match="cache_tokens must hold one request"):
        kilnrt.compile_generator(tiny("llama"), max_length=64, cache_tokens=32)
    with pytest.raises(kilnrt.UnsupportedError, match="no language-model head"):
        kilnrt.compile_generator(tiny("llama").model)


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-small"]
)
def test_pretrained_text_models(name, device):
    kind = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    model = download(lambda: kind.from_pretrained(name, dtype=torch.float32)).to(device)
    texts = "The potter opened the kiln and", "Translate to German: How old are you? " * 7, "Why"
    prompts = transformers.AutoTokenizer.from_pretrained(name)(list(texts)).input_ids
    llm = kilnrt.compile_generator(name, max_length=256, max_batch=4, device=device, precision="float32")
    want = [expected(model, prompt, 24) for prompt in prompts]
    assert [list(llm.stream(prompt, max_new_tokens=24)) for prompt in prompts] == want
    assert llm.generate(prompts, max_new_tokens=24) == want


@pytest.mark.network
@pytest.mark.slow
def test_pretrained_whisper(device):
    name = "openai/whisper-tiny"
    model = download(lambda: transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)).to(device)
    time = torch.arange(48_000) / 16_000
    sounds = [(900 * time**2).sin(), torch.randn(48_000) * (9 * time).sin(), (2000 * time).sin() * (time % 1)]
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    clips = extract([s.numpy() for s in sounds], sampling_rate=16_000, return_tensors="pt").input_features
    llm, end = kilnrt.compile_generator(model, max_batch=4), model.generation_config.eos_token_id
    # Whisper's own generate leaves out the stop token.
    want = [model.generate(clip[None].to(device), max_new_tokens=16)[0].tolist() for clip in clips]
    for got in (llm.generate(clips, max_new_tokens=16), [list(llm.stream(clip, 16)) for clip in clips]):
        assert [[token for token in tokens if token != end] for tokens in got] == want
