"""Compiles ResNet-50, checks it against PyTorch, and times both. The weights are random."""

import statistics
import time

import torch
import torchvision

import kilnrt


def milliseconds(model: torch.nn.Module, image: torch.Tensor) -> float:
    samples = []
    for _ in range(15):
        start = time.perf_counter()
        model(image)
        if image.is_cuda:
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


@torch.no_grad()
def main() -> None:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval().to(device, dtype)
    example, image = torch.randn(2, 1, 3, 224, 224, device=device, dtype=dtype)

    start = time.perf_counter()
    fast = kilnrt.compile(model, [example])
    print(f"Compiled ResNet-50 for {device} in {dtype} in {time.perf_counter() - start:.1f} s")

    got, want = fast(image).float(), model(image).float()
    error = float((got - want).norm() / want.norm())
    if not error < (1e-2 if dtype == torch.float16 else 1e-4):
        raise SystemExit(f"The answer differs from PyTorch's: relative error {error:.1e}")
    print(f"The answer matches PyTorch's: relative error {error:.1e}")

    theirs, ours = milliseconds(model, image), milliseconds(fast, image)
    print(f"PyTorch {theirs:.2f} ms, KilnRT {ours:.2f} ms: {theirs / ours:.1f}x as fast")


if __name__ == "__main__":
    main()
