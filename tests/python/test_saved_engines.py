"""The files of each version in tests/data, which saved_engines.py wrote, open whole."""

import copy
import pickle
import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_structure

import kilnrt
from harness import ROOT, assert_close, copies_on
from saved_engines import DTYPES, Notebook

FOLDERS = sorted(path for path in (ROOT / "tests" / "data").glob("version*") if path.is_dir())

LAYERS = """input constant state literal size iota seed map reshape permute slice broadcast pad concat
    gather scatter reduce scan sort pool softmax normalization matmul convolution attention bind check if
    while result"""
SINCE_VERSION_2 = "quantize dequantize grouped_matmul"
FUNCTIONS = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc lgamma ceil floor trunc round abs neg bit_not cast bitcast add sub mul div
    rem pow atan2 min max bit_and bit_or bit_xor shl shr eq ne lt le select"""


def files(pattern, but=None):
    paths = [path for folder in FOLDERS for path in sorted(folder.glob(pattern)) if path.name != but]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.name}")


def includes(now, then):
    """Whether a later description has all that an earlier one had."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == then


def check_calls(engine, record, calls, device):
    for arguments, want, after in record[calls]:
        arguments = copies_on(device, arguments)
        got = engine(*arguments, **record["keywords"])
        assert tree_structure(got) == tree_structure(want)
        for ours, theirs in zip(tree_leaves((got, arguments)), tree_leaves((want, after)), strict=True):
            if not isinstance(theirs, torch.Tensor):
                assert (type(ours), ours) == (type(theirs), theirs)
            elif record["precision"]:
                # Eager ran the model in that type, while the engine's results stay float32.
                assert ours.dtype == (torch.float32 if theirs.is_floating_point() else theirs.dtype)
                assert_close(ours.to(theirs.dtype), theirs)
            else:
                assert_close(ours, theirs)


def check_whole(engine, record, device):
    assert includes(engine.info, record["info"])
    for _ in range(2):
        assert_close([engine.state()[name] for name in record["state"]], list(record["state"].values()))
        check_calls(engine, record, "calls", device)
        engine.reset_state()
    for arguments, words in record["refused"]:
        with pytest.raises(kilnrt.InputError, match=words):
            engine(*copies_on(device, arguments), **record["keywords"])
            engine.synchronize()
    kilnrt.refit(engine, record["new_weights"])
    check_calls(engine, record, "calls_after_refit", device)


@pytest.fixture
def record(path):
    (found,) = path.parents[1].glob(f"*/{path.name.split('.')[0]}.pt")
    return torch.load(found)


@files("*.kiln", but="methods.kiln")
def test_a_file_opens_whole_and_saves_again(path, record, device, tmp_path):
    # The files allow TF32 in convolutions, as PyTorch does, but their answers were recorded on a CPU.
    engine = kilnrt.load(path, device, allow_tf32=False)
    kilnrt.save(engine, tmp_path / "again.kiln")
    again = kilnrt.load(tmp_path / "again.kiln", device, allow_tf32=False)
    assert again.describe("network") == engine.describe("network")
    check_whole(engine, record, device)
    check_whole(again, record, device)


@files("methods.kiln")
def test_methods_share_their_weight_and_their_state_of_zeros(path, device):
    engine, model, x = kilnrt.load(path, device), Notebook(), torch.linspace(-1, 1, 32)
    assert path.read_bytes().count(model.weight.detach().numpy().tobytes()) == 1
    assert path.stat().st_size < model.pages.nbytes / 50
    assert list(engine.methods) == ["write", "read"]
    assert engine.info["signature"]["input_layouts"]
    for name in ("read", "write", "read"):
        assert_close(engine.methods[name](*copies_on(device, [x])), getattr(model, name)(x))


@files("*.pickle")
def test_a_pickle_opens_whole(path, record):
    engine = pickle.loads(path.read_bytes())
    assert isinstance(engine, torch.nn.Module if "module" in path.name else kilnrt.Engine)
    check_whole(copy.deepcopy(engine), record, "cpu")
    check_whole(engine, record, "cpu")


@files("language_*.kiln")
def test_weights_stay_tied(path, record):
    engine, weights = kilnrt.load(path, "cpu"), record["new_weights"]
    with pytest.raises(kilnrt.InputError, match="tied"):
        kilnrt.refit(engine, weights | {"head.weight": weights["head.weight"] + 1})
    del weights["head.weight"]
    kilnrt.refit(engine, weights)
    check_calls(engine, record, "calls_after_refit", "cpu")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_files_cover_the_format(folder):
    text = "".join(kilnrt.load(path, "cpu").describe("network") for path in folder.glob("*.kiln"))
    assert len(LAYERS.split()) == 30
    layers = LAYERS if folder.name == "version1" else f"{LAYERS} {SINCE_VERSION_2}"
    assert set(re.findall(r"%\d+ = (\w+)", text)) >= set(layers.split())
    assert set(re.findall(r"= map (\w+)", text)) >= set(FUNCTIONS.split())
    for dtype in DTYPES:
        assert re.search(rf"= constant .*\b{str(dtype).removeprefix('torch.')}\[", text)
    attributes = ["pool sum", "pool max", "pool argmax", "(adaptive)", "transposed", "groups 2", "dilation 2"]
    attributes += [" down", " log", " centered", " causal", "scatter add", "guard", "update"]
    assert [word for word in attributes if word not in text] == []
