"""Serves MiniLM and SmolLM2 with Triton Inference Server, to several clients at once: `make serve`.

The models are downloaded from huggingface.co. Every answer is checked against PyTorch's.
"""

import argparse
import random
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import tritonclient.grpc as grpc
from transformers import AutoModelForCausalLM, AutoTokenizer

import kilnrt

from ..embed_sentences import ANSWERS, Embedder
from .client import infer, stream
from .server import serving

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Name three fruits.",
    "What is a kiln?",
    "Count from one to five.",
]
CLIENTS, NEW_TOKENS = 16, 24


def compile_embedder(model: Embedder, device: str) -> Any:
    sizes = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("length", min=2, max=256)}
    return kilnrt.compile(model, model.tokenize(ANSWERS), dynamic_shapes=(sizes, sizes), device=device)


def sentences(model: Embedder, count: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Requests of one sentence each, of 3 to 48 words."""
    draw, words = random.Random(0), " ".join(ANSWERS).split()
    return [model.tokenize([" ".join(draw.choices(words, k=draw.randint(3, 48)))]) for _ in range(count)]


def embed_all(address: str, requests: list[Any], clients: int = CLIENTS) -> list[Any]:
    """Each client sends its share of the requests, one after another."""
    answers: list[Any] = [None] * len(requests)

    def work(first: int) -> None:
        with grpc.InferenceServerClient(address) as client:
            for index in range(first, len(requests), clients):
                tokens, mask = requests[index]
                answers[index] = infer(client, "minilm", {"tokens": tokens, "mask": mask})["output_0"]

    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(work, range(clients)))
    return answers


def check_embeddings(model: Embedder, requests: list[Any], answers: list[Any]) -> None:
    for request, answer in zip(requests, answers, strict=True):
        torch.testing.assert_close(torch.tensor(answer), model(*request), rtol=0, atol=1e-5)


def chat(address: str, model: Any) -> None:
    tokenizer, arrivals = AutoTokenizer.from_pretrained(CHAT_MODEL), []
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in chats]

    def ask(client: int) -> list[int]:
        tokens = []
        for token in stream(address, "smollm2", input_ids=prompts[client], max_new_tokens=NEW_TOKENS):
            tokens.append(token)
            arrivals.append(client)
        return tokens

    with ThreadPoolExecutor(len(prompts)) as threads:
        answers = list(threads.map(ask, range(len(prompts))))
    for question, prompt, tokens in zip(QUESTIONS, prompts, answers, strict=True):
        want = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        assert tokens == want[0, len(prompt) :].tolist()
        print(f"{question}  {tokenizer.decode(tokens, skip_special_tokens=True)!r}")
    print("The tokens match PyTorch's, and reached the clients in this order:", "".join(map(str, arrivals)))


@torch.no_grad()
def main(device: str, stay: bool = False) -> None:
    embedder, llm = Embedder().eval(), AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        repository = Path(folder)
        kilnrt.save_triton(compile_embedder(embedder, device), repository / "minilm")
        kilnrt.save_triton(
            kilnrt.compile_generator(llm, max_length=512, max_batch=8, device=device), repository / "smollm2"
        )
        with serving(repository) as (address, http):
            requests = sentences(embedder, 8 * CLIENTS)
            check_embeddings(embedder, requests, embed_all(address, requests))
            print(f"{len(requests)} embeddings for {CLIENTS} clients match PyTorch's.")
            chat(address, llm)
            if stay:
                print(f"Serving gRPC at {address} and HTTP at {http}. Stop with Ctrl-C.", flush=True)
                signal.pause()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--stay", action="store_true", help="go on serving afterwards")
    main(**vars(parser.parse_args()))
