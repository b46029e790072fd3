"""Generates on the CPU with KilnRT and with llama.cpp, in 16, 8 and 4 bits, at the same threads.

    python -m bench.llama_cpp FOLDER_OF_LLAMA_BENCH [--model NAME] [--threads N]

It needs the `gguf` package, and a model of Llama's architecture. Each side makes 64 tokens from an empty
cache, in alternate rounds. KilnRT's time includes choosing the tokens, and llama-bench's does not.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers

import kilnrt
from bench import timing

TOKENS = 64
SCHEMES: dict[str, dict[str, Any]] = {
    "F16": {"precision": "float16"},
    "Q8_0": {"precision": "float32", "quantize": "int8"},
    "Q4_0": {"precision": "float32", "quantize": "int4"},
}


def write_gguf(name: str, path: Path) -> None:
    """Fit for timing alone: it has no tokenizer, and its heads keep transformers' order."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        data = weight.detach() if weight.ndim == 2 else weight.detach().float()
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), data.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    def run(program: str, *arguments: object) -> bytes:
        command = [options.programs / program, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        wide, narrow = Path(folder, "wide.gguf"), Path(folder, "narrow.gguf")
        write_gguf(options.model, wide)
        for scheme, settings in SCHEMES.items():
            run("llama-quantize", wide, narrow, scheme)
            llm = kilnrt.compile_generator(options.model, device="cpu", max_length=256, **settings)
            ours, theirs = [], []
            for first in range(timing.ROUNDS):
                _, seconds = timing.seconds(lambda: llm.generate([[first]], TOKENS, stop_tokens=[]))  # noqa: B023
                ours.append(TOKENS / seconds)
                flags = "-p", 0, "-n", TOKENS, "-r", 1, "-t", options.threads, "-o", "json"
                theirs.append(json.loads(run("llama-bench", "-m", narrow, *flags))[0]["avg_ts"])
            rates = map(statistics.median, (ours, theirs))
            print("{}: KilnRT {:.1f}, llama.cpp {:.1f} tokens a second".format(scheme, *rates), flush=True)


if __name__ == "__main__":
    main()
