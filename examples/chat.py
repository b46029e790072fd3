"""Chats with SmolLM2, which is downloaded from huggingface.co. Type a line; end with Ctrl-D."""

import sys

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer

import kilnrt

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, llm, chat = AutoTokenizer.from_pretrained(NAME), kilnrt.compile_generator(NAME, max_batch=1), []
for line in sys.stdin:
    chat += [{"role": "user", "content": line.strip()}, {"role": "assistant", "content": ""}]
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    decoder = DecodeStream(skip_special_tokens=True)
    for token in llm.stream(prompt, max_new_tokens=256):
        print(text := decoder.step(tokenizer.backend_tokenizer, token) or "", end="", flush=True)
        chat[-1]["content"] += text
    print()
