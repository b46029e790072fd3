"""Generates text with the pretrained GPT-2, which is downloaded from huggingface.co.

The keys and values of past tokens are buffers of the model. The engine keeps them between calls and
updates them in place. One engine takes the whole prompt, and then one token at a time.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Cache, PreTrainedModel

import kilnrt

NAME = "openai-community/gpt2"
PROMPT = "The potter opened the kiln and"
LONGEST = 128


class Decoder(torch.nn.Module):
    """Gives the next token, for tokens that stand at the given positions."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        config = model.config
        shape = (1, config.n_head, LONGEST, config.n_embd // config.n_head)
        for layer in range(config.n_layer):
            self.register_buffer(f"keys_{layer}", torch.zeros(shape))
            self.register_buffer(f"values_{layer}", torch.zeros(shape))

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        visible = torch.arange(LONGEST, device=tokens.device) <= positions[:, None]
        logits = self.model(
            input_ids=tokens,
            position_ids=positions[None],
            attention_mask=visible[None, None],
            past_key_values=BufferCache(self, positions),
            logits_to_keep=1,
        ).logits
        return logits.argmax(-1)


class BufferCache(Cache):
    """Writes each layer's new keys and values into the decoder's buffers."""

    def __init__(self, decoder: Decoder, positions: torch.Tensor) -> None:
        super().__init__(layers=[])
        self.decoder, self.positions = decoder, positions

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return (
            getattr(self.decoder, f"keys_{layer}").index_copy_(2, self.positions, keys),
            getattr(self.decoder, f"values_{layer}").index_copy_(2, self.positions, values),
        )


def load_model() -> tuple[PreTrainedModel, AutoTokenizer]:
    return AutoModelForCausalLM.from_pretrained(NAME).eval(), AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def generate(model: PreTrainedModel, tokenizer: AutoTokenizer, device: str, count: int = 24) -> None:
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)
    positions = torch.arange(prompt.shape[1], device=device)
    length = torch.export.Dim("length", min=1, max=LONGEST)
    decoder = Decoder(model).to(device)
    step = kilnrt.compile(decoder, (prompt, positions), dynamic_shapes=({1: length}, {0: length}))

    pieces = [prompt]
    for _ in range(count):
        pieces.append(step(pieces[-1], positions))
        positions = positions[-1:] + 1
    tokens = torch.cat(pieces, dim=1)
    print(tokenizer.decode(tokens[0]))

    mask = torch.ones_like(prompt)
    expected = model.generate(
        prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    torch.testing.assert_close(tokens, expected)
    print("The tokens match PyTorch's.")


if __name__ == "__main__":
    generate(*load_model(), "cuda" if torch.cuda.is_available() else "cpu")
