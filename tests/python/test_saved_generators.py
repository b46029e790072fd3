"""The generators that each release saved still give transformers' tokens.

Running this file with a folder, such as tests/data/generators1, writes them. The number is that of the
settings method, and a folder is written once.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import kilnrt
from harness import ROOT
from saved_engines import without_folders
from tiny_generators import expected, prompts_of, tiny

FAMILIES = {"llama": {}, "t5": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}}
# One for each method that draws. They all keep the likeliest token alone.
NARROWEST = [{"top_k": 1}, {"top_p": 0}, {"top_k": 80, "top_p": 0}, {"temperature": 1e-9}]


@pytest.mark.heavy
@pytest.mark.slow_on_gpu
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/data/generators*/*.kiln")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_a_saved_generator_gives_its_tokens(path, device):
    llm, (prompts, want) = kilnrt.load(path, device), json.loads(path.with_suffix(".json").read_text())
    assert llm.generate(prompts, len(want[0])) == want
    for settings in NARROWEST:
        assert llm.generate(prompts[:1], len(want[0]), **{"temperature": 1} | settings) == want[:1]


if __name__ == "__main__":
    folder, export = Path(sys.argv[1]), torch.export.export
    folder.mkdir()
    for family, settings in FAMILIES.items():
        with torch.no_grad():
            model, prompts = tiny(family, initializer_factor=3.0, **settings), prompts_of(21, 3, 9)
            want = [expected(model, prompt, 10) for prompt in prompts]
        with mock.patch("torch.export.export", lambda *a, **k: without_folders(export(*a, **k))):
            llm = kilnrt.compile_generator(model, max_length=48, max_batch=4, chunk_size=16)
        kilnrt.save(llm, folder / f"{family}.kiln")
        (folder / f"{family}.json").write_text(json.dumps([prompts, want]) + "\n")
