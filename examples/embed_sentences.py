"""Embeds sentences with the pretrained all-MiniLM-L6-v2, which is downloaded from huggingface.co.

One engine serves any batch of up to 64 sentences of up to 256 tokens.
"""

import torch
from transformers import AutoModel, AutoTokenizer

import kilnrt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How hot does it get when pottery is fired?"
ANSWERS = [
    "The night train to Vienna leaves at ten.",
    "A kiln takes stoneware clay to about 1,250 degrees, and then cools slowly for a whole day.",
    "Cats sleep a lot.",
]


class Embedder(torch.nn.Module):
    """The mean of the tokens' states, scaled to unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.encoder = AutoModel.from_pretrained(NAME)

    def tokenize(self, sentences: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = self.tokenizer(sentences, padding=True, truncation=True, max_length=256, return_tensors="pt")
        return batch.input_ids.to(self.encoder.device), batch.attention_mask.to(self.encoder.device)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask.unsqueeze(-1)).sum(1))


def load_model() -> Embedder:
    return Embedder().eval()


@torch.no_grad()
def search(model: Embedder, device: str) -> None:
    model.to(device)
    sizes = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("length", min=2, max=256)}
    fast = kilnrt.compile(model, model.tokenize(ANSWERS[::2]), dynamic_shapes=(sizes, sizes))

    def embed(sentences: list[str]) -> torch.Tensor:
        inputs = model.tokenize(sentences)
        embeddings = fast(*inputs)
        torch.testing.assert_close(embeddings, model(*inputs), rtol=0, atol=1e-5)
        return embeddings

    similarities = embed(ANSWERS) @ embed([QUESTION])[0]
    print(QUESTION)
    for similarity, answer in sorted(zip(similarities.tolist(), ANSWERS, strict=True), reverse=True):
        print(f"{similarity:6.2f}  {answer}")
    print("The embeddings match PyTorch's.")


if __name__ == "__main__":
    search(load_model(), "cuda" if torch.cuda.is_available() else "cpu")
