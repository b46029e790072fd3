"""What `quantize=` costs in accuracy, on trained weights and real data. docs/quantization.md has the figures.

python -m bench.quantization perplexity TEXT_FILE
python -m bench.quantization embeddings TEXT_FILE
python -m bench.quantization classifier FASHION_MNIST_FOLDER
"""

import argparse
import gzip
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import kilnrt


class Tokens(nn.Module):
    """The first result of a transformers model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, use_cache=False)[0]


def variants(
    model: nn.Module, calibration: list[torch.Tensor], *names: str
) -> Iterator[tuple[str, Callable[..., Any]]]:
    yield "float32", model
    program = torch.export.export(model, (calibration[0],))
    for name in names:
        scheme, _, calibrates = name.partition(", ")
        yield name, kilnrt.compile(program, quantize=scheme, calibration=calibration if calibrates else None)


def pieces(name: str, text: Path, count: int, length: int) -> torch.Tensor:
    """Runs of tokens from evenly spaced places, since a model may know a text's opening by heart."""
    from transformers import AutoTokenizer

    words = text.read_text().split()
    starts = [len(words) * (i + 1) // (count + 1) for i in range(count)]
    passages = [" ".join(words[start : start + length]) for start in starts]
    tokens = AutoTokenizer.from_pretrained(name)(passages, add_special_tokens=False).input_ids
    return torch.tensor([row[:length] for row in tokens])


def perplexity(text: Path) -> None:
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    passages = pieces(name, text, 20, 256).split(1)
    calibration, batches = list(passages[::5]), [x for i, x in enumerate(passages) if i % 5]
    model = Tokens(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    for scheme, run in variants(model, calibration, "int8", "fp8", "int4", "int4, calibrated"):
        losses = [nn.functional.cross_entropy(run(x)[0, :-1], x[0, 1:]) for x in batches]
        print(f"{scheme}: perplexity {torch.stack(losses).mean().exp():.3f}", flush=True)


def embeddings(text: Path) -> None:
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    calibration, x = pieces(name, text, 128, 32).view(64, 2, 32).transpose(0, 1).contiguous()
    model = Tokens(AutoModel.from_pretrained(name))
    want = model(x).mean(1)
    for scheme, run in variants(
        model, [calibration], "int8", "int8, calibrated", "fp8", "int4", "int4, calibrated"
    ):
        cosines = nn.functional.cosine_similarity(run(x).mean(1), want)
        print(f"{scheme}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}", flush=True)


def classifier(folder: Path) -> None:
    from torchvision.models.resnet import BasicBlock

    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(data[header:]), dtype=torch.uint8)

    def batches(part: str, size: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        images = read(f"{part}-images-idx3", 16).view(-1, 1, 28, 28) / 255
        return list(zip(images.split(size), read(f"{part}-labels-idx1", 8).long().split(size), strict=True))

    torch.manual_seed(0)
    shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, 2), nn.BatchNorm2d(32))
    blocks = BasicBlock(16, 16), BasicBlock(16, 32, 2, shortcut)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 4, 2, 1),
        nn.ReLU(),
        *blocks,
        nn.Flatten(),
        nn.Linear(32 * 49, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
    training, test = batches("train", 100)[:300], batches("t10k", 100)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with torch.enable_grad():
        for x, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
    for scheme, run in variants(model.eval(), [x for x, _ in training[:5]], "int8, calibrated"):
        correct = sum(int((run(x).argmax(1) == labels).sum()) for x, labels in test)
        print(f"{scheme}: {correct / 100:.2f}% correct", flush=True)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (perplexity, embeddings, classifier)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    with torch.no_grad():
        tasks[arguments.task](arguments.data)
