"""Generates text with the pretrained GPT-2, which is downloaded from huggingface.co."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import kilnrt

NAME = "openai-community/gpt2"
PROMPT = "The potter opened the kiln and"


def load_model() -> tuple[PreTrainedModel, AutoTokenizer]:
    return AutoModelForCausalLM.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)


def generate(model: PreTrainedModel, tokenizer: AutoTokenizer, device: str, count: int = 24) -> None:
    prompt = tokenizer.encode(PROMPT)
    llm = kilnrt.compile_generator(model.to(device), max_length=128)
    tokens = prompt + llm.generate([prompt], max_new_tokens=count)[0]
    print(tokenizer.decode(tokens))

    ids = torch.tensor([prompt], device=device)
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    assert tokens == expected[0].tolist()
    print("The tokens match PyTorch's.")


if __name__ == "__main__":
    generate(*load_model(), "cuda" if torch.cuda.is_available() else "cpu")
