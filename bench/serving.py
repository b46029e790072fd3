"""Measures MiniLM behind Triton Inference Server, beside direct calls on the same requests.

    python -m bench.serving [--device cuda] [--clients 16] [--requests 1024]

Each request is one sentence of 3 to 48 words. The clients are threads of this process, and share the machine
with the server.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tritonclient.grpc as grpc

import kilnrt
from examples.serving import demo
from examples.serving.server import serving


def rate(work: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


@torch.no_grad()
def main(device: str, clients: int, requests: int, rounds: int) -> None:
    model = demo.Embedder().eval()
    fast, sentences = demo.compile_embedder(model, device), demo.sentences(model, requests)
    arrays = [[x.numpy() for x in sentence] for sentence in sentences]
    with tempfile.TemporaryDirectory() as folder:
        kilnrt.save_triton(fast, Path(folder, "minilm"))
        with serving(Path(folder)) as (address, _), grpc.InferenceServerClient(address) as client:
            demo.check_embeddings(model, sentences, demo.embed_all(address, arrays, clients))
            print(f"All {requests} answers to {clients} clients match PyTorch's.")
            ways = {
                "direct calls": lambda: [fast(*inputs) for inputs in arrays],
                "Triton, 1 client": lambda: demo.embed_all(address, arrays, 1),
                f"Triton, {clients} clients": lambda: demo.embed_all(address, arrays, clients),
            }
            # In turns, so that a slow spell of the machine's falls on all alike.
            rates = [[rate(work, requests) for work in ways.values()] for _ in range(rounds)]
            (served,) = client.get_inference_statistics("minilm").model_stats
    for name, column in zip(ways, zip(*rates, strict=True), strict=True):
        print(
            f"{name:20}{statistics.median(column):8.0f} requests/s  ({min(column):.0f} to {max(column):.0f})"
        )
    print(f"Triton's largest batch had {max(batch.batch_size for batch in served.batch_stats)} requests.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--clients", type=int, default=demo.CLIENTS)
    parser.add_argument("--requests", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
