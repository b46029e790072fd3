"""Serves requests of mixed lengths with a generator, and with transformers' batched `generate`.

python -m bench.generation [--model NAME] [--random-weights] [--requests 256] [--at-once 64] [--json FILE]
"""

import argparse
import itertools
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import kilnrt

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
PROMPT_LENGTHS, NEW_TOKENS = (16, 512), (16, 128)
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature": {"temperature": 0.8},
    "top_p": {"temperature": 0.8, "top_p": 0.9},
    "top_k": {"temperature": 0.8, "top_p": 0.9, "top_k": 40},
    "large_top_k": {"temperature": 0.8, "top_p": 0.9, "top_k": 200},
}
Request = tuple[list[int], int]


def load(name: str | None, device: str, random_weights: bool = False) -> Any:
    if name and not random_weights:
        return transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    config = transformers.AutoConfig.from_pretrained(name) if name else transformers.LlamaConfig(**LLAMA_1B)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def make_requests(count: int, vocabulary: int, seed: int = 0) -> list[Request]:
    draw = random.Random(seed)
    return [
        (draw.choices(range(vocabulary), k=draw.randint(*PROMPT_LENGTHS)), draw.randint(*NEW_TOKENS))
        for _ in range(count)
    ]


def serve(llm: kilnrt.Generator, requests: list[Request], at_once: int, **settings: Any) -> dict[str, float]:
    """Each of `at_once` threads sends its next request when its last has ended."""

    def times_of(request: Request) -> list[float]:
        sent = time.perf_counter()
        return [sent, *(time.perf_counter() for _ in llm.stream(*request, stop_tokens=[], **settings))]

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        times = list(pool.map(times_of, requests))
    seconds = time.perf_counter() - start
    gaps = [after - before for each in times for before, after in itertools.pairwise(each[1:])]
    return {
        "tokens_per_second": sum(len(each) - 1 for each in times) / seconds,
        "first_token_ms": 1e3 * statistics.median(each[1] - each[0] for each in times),
        "between_tokens_ms": 1e3 * statistics.median(gaps),
        "between_tokens_p99_ms": 1e3 * statistics.quantiles(gaps, n=100)[-1],
    }


def steps_by_sampling(llm: kilnrt.Generator, vocabulary: int) -> dict[str, float]:
    """Microseconds between the tokens of one stream, with about 128 in use."""
    draw = random.Random(2)
    requests = [(draw.choices(range(vocabulary), k=96), 64) for _ in range(4)]
    return {
        name: 1e3 * serve(llm, requests, 1, seed=0, **settings)["between_tokens_ms"]
        for name, settings in SAMPLINGS.items()
    }


def serve_with_transformers(model: Any, requests: list[Request], at_once: int) -> dict[str, float]:
    """A batch is padded to its longest prompt, and runs until its last request ends."""
    start = time.perf_counter()
    for first in range(0, len(requests), at_once):
        prompts, counts = zip(*requests[first : first + at_once], strict=True)
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        limits = {"min_new_tokens": max(counts), "max_new_tokens": max(counts)}
        model.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, do_sample=False, pad_token_id=0, **limits
        ).cpu()
    return {"tokens_per_second": sum(count for _, count in requests) / (time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a hub name; by default Llama 3.2 1B with random weights")
    parser.add_argument("--random-weights", action="store_true", help="read only the model's config.json")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--at-once", type=int, default=64)
    parser.add_argument("--json", type=Path, help="write the results to this file")
    options = parser.parse_args()

    model, at_once = load(options.model, options.device, options.random_weights), options.at_once
    start = time.perf_counter()
    llm = kilnrt.compile_generator(model, max_length=1024, max_batch=at_once)
    results = {"build": {"seconds": time.perf_counter() - start}}
    vocabulary = llm.status()["vocabulary"]
    requests = make_requests(options.requests, vocabulary)
    results["kilnrt"] = serve(llm, requests, at_once)
    results["kilnrt, one stream"] = serve(llm, make_requests(4, vocabulary, seed=1), 1)
    results["kilnrt, microseconds a token"] = steps_by_sampling(llm, vocabulary)
    # Its first call loads libraries.
    serve_with_transformers(model, [(prompt, 2) for prompt, _ in requests[:at_once]], at_once)
    results["transformers"] = serve_with_transformers(model, requests, at_once)
    for name, figures in results.items():
        print(f"{name}: " + ", ".join(f"{key} {value:,.2f}" for key, value in figures.items()))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
