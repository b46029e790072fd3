"""Quantised checkpoints, against what their formats' own libraries packed: see data/quantized_layers.py."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kilnrt
from harness import ROOT, assert_close
from kilnrt.pytorch.generation.loading import model_and_device
from tiny_generators import expected, prompts_of, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.slow_on_gpu]

LAYERS = ROOT / "tests/data/quantized_layers.safetensors"
CONFIGS = {name: json.loads(text) for name, text in sorted(safe_open(LAYERS, "pt").metadata().items())}
OWNER = "model.layers.0.mlp.down_proj"


def write_checkpoint(folder, name, without=None, **changes):
    """One layer of it is quantised. Gives the same model with that layer unpacked."""
    own = {key.split("/")[1]: value for key, value in load_file(LAYERS).items() if key.startswith(f"{name}/")}
    model = tiny("llama", intermediate_size=64, mlp_bias=True, tie_word_embeddings=True)
    model.get_submodule(OWNER).weight.copy_(own.pop("unpacked"))
    model.get_submodule(OWNER).bias.normal_()
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{OWNER}.weight"]
    tensors |= {f"{OWNER}.{part}": value for part, value in own.items()}
    save_file({key: value.clone() for key, value in tensors.items() if key != without}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CONFIGS[name] | changes}))
    return model


@pytest.mark.parametrize("name", CONFIGS)
def test_a_layer_is_read_as_its_library_reads_it(name, device, tmp_path):
    want = write_checkpoint(tmp_path, name).get_submodule(OWNER)
    layer = model_and_device(tmp_path, "cpu", None)[0].get_submodule(OWNER)
    assert layer.q.nbytes == 32 * 64 // (2 if "4" in name or name == "awq" else 1)
    x = torch.randn(5, 64)
    fast = kilnrt.compile(layer.eval().to(device), [x.to(device)], require_full_compilation=True)
    assert_close(fast(x.to(device)), want(x))


def test_generating_from_a_quantised_checkpoint(device, tmp_path):
    model, prompts = write_checkpoint(tmp_path, "gptq4_reordered"), prompts_of(3, 20)
    llm = kilnrt.compile_generator(tmp_path, max_length=64, max_batch=4, device=device)
    assert llm.generate(prompts, 12) == [expected(model, prompt, 12) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, kilnrt.UnsupportedError, "the method 'bitsandbytes'"),
        ("awq", {"version": "gemv"}, kilnrt.UnsupportedError, "'gemv' layout"),
        ("awq", {"group_size": 32}, kilnrt.UnsupportedError, r"scales of \[32, 4\]"),
        ("gptq4", {"bits": 3}, kilnrt.UnsupportedError, "3-bit weights"),
        ("gptq4", {"without": f"{OWNER}.scales"}, kilnrt.UnsupportedError, "no 'scales'"),
        (
            "gptq4",
            {"without": "model.norm.weight"},
            kilnrt.FormatError,
            "lacks the weights model.norm.weight",
        ),
        ("packed4", {"format": "nvfp4-pack-quantized"}, kilnrt.UnsupportedError, "nvfp4"),
        ("packed4", {"transform_config": {"config_groups": {}}}, kilnrt.UnsupportedError, "transforms"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(name, changes, error, message, tmp_path):
    write_checkpoint(tmp_path, name, **changes)
    with pytest.raises(error, match=message):
        kilnrt.compile_generator(tmp_path, device="cpu")
