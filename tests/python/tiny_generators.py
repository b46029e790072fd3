"""Tiny language models with random weights, and transformers' own tokens for them."""

import torch
import transformers

from harness import torch_device

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def tiny(family, device="cpu", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    kinds = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}
    # Only eager attention has every feature: the default leaves out soft-capping.
    model = kinds.get(family, transformers.AutoModelForCausalLM).from_config(
        config, attn_implementation="eager"
    )
    return model.eval().to(torch_device(device))


def prompts_of(*lengths, vocabulary=VOCABULARY):
    return [torch.randint(3, vocabulary, (length,)).tolist() for length in lengths]


def expected(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return tokens[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
