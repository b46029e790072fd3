"""Classifies images with the pretrained timm/resnet18.a1_in1k, which is downloaded from huggingface.co.

Usage: python examples/classify_images.py [IMAGE...]. With no images it draws a few.
"""

import sys

import timm
import torch
from PIL import Image

import kilnrt


def load_model() -> torch.nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def drawings() -> dict[str, Image.Image]:
    return {
        "fractal": Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 50),
        "glow": Image.radial_gradient("L"),
        "board": Image.frombytes("1", (8, 8), b"\x55\xaa" * 4).resize((256, 256)),
    }


@torch.no_grad()
def classify(model: torch.nn.Module, images: dict[str, Image.Image], device: str) -> None:
    model.to(device)
    any_batch = kilnrt.Input(
        min_shape=(1, 3, 224, 224), opt_shape=(4, 3, 224, 224), max_shape=(16, 3, 224, 224)
    )
    fast = kilnrt.compile(model, [any_batch], device=device)

    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batches = torch.stack([prepare(image.convert("RGB")) for image in images.values()]).to(device).split(16)
    ours, theirs = (torch.cat([f(batch) for batch in batches]).softmax(-1) for f in (fast, model))

    label = timm.data.ImageNetInfo().index_to_description
    for name, *answers in zip(images, ours, theirs, strict=True):
        best = [f"{label(int(scores.argmax()))} ({scores.max():.1%})" for scores in answers]
        print(f"{name}: {best[0]}; PyTorch says {best[1]}")
    assert torch.equal(ours.argmax(-1), theirs.argmax(-1))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=5e-3)


if __name__ == "__main__":
    given: dict[str, Image.Image] = {path: Image.open(path) for path in sys.argv[1:]}
    classify(load_model(), given or drawings(), "cuda" if torch.cuda.is_available() else "cpu")
