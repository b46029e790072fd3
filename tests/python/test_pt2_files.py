""".pt2 files as users save them, files that are something else, and damaged ones."""

import io
import json
import pickle
import random
import struct
import zipfile

import numpy as np
import pytest
import torch
from torch import nn, randn

import kilnrt
from harness import ROOT, assert_close, copies_on, torch_device, torchscript
from kilnrt.pytorch.serializer import to_json
from saved_model import Model, export

GRAPH, INDEX = "models/model.json", "data/weights/model_weights_config.json"


def check(path, device="cpu"):
    x = randn(5, 6)
    assert_close(kilnrt.load(path, device=device)(copies_on(device, x)), Model()(x))


@pytest.fixture(scope="module")
def saved():
    file = io.BytesIO()
    torch.export.save(export(), file)
    return file.getvalue()


def entries_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(entries, folder="model/", compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(folder + name, data)
    return file.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(data):
        path = tmp_path / "mon modèle.pt2"
        path.write_bytes(data)
        return path

    return write


def edited(data, entry, edit):
    entries = entries_of(data)
    tree = json.loads(entries[entry])
    edit(tree)
    return zipped(entries | {entry: json.dumps(tree)})


@pytest.mark.parametrize("decomposed", [False, True])
def test_exported_on_either_device(decomposed, device, tmp_path):
    program = export(torch_device(device))
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "model.pt2")
    for target in {device, "cpu"}:
        check(tmp_path / "model.pt2", target)


def test_a_program_in_memory_is_written_as_its_file_is():
    class EveryKind(nn.Module):
        def forward(self, x):
            y = torch.ones(2, 6, dtype=torch.half, layout=torch.strided, device="cpu").sum([0], True)
            z = nn.functional.gelu(torch.cat([x, y]) * 0.5, approximate="tanh").clamp(None, torch.inf)
            return z.clone(memory_format=torch.contiguous_format).view(-1, 2).max(1)[1], x[:, x[0].long()]

    def nodes_of(text):
        nodes = json.loads(text)["graph_module"]["graph"]["nodes"]
        return [(node["target"], node["inputs"], node["outputs"]) for node in nodes]

    program, file = torch.export.export(EveryKind(), (randn(3, 6),)), io.BytesIO()
    torch.export.save(program, file)
    assert nodes_of(to_json(program)) == nodes_of(entries_of(file.getvalue())["models/model.json"])


def test_the_same_weights_without_a_file(device):
    program, x = export(torch_device(device)), randn(5, 6)
    for target in {device, "cpu"}:
        assert_close(kilnrt.compile(program, device=target)(copies_on(target, x)), Model()(x))


@pytest.mark.parametrize("version", ["2.9", "2.16"])
def test_saved_by_other_versions(version, device):
    check(ROOT / f"tests/data/torch-{version}.pt2", device)


@pytest.mark.parametrize("folder", ["", "my files/été/model/"])
def test_zipped_again(folder, saved, write):
    entries = dict(reversed(entries_of(saved).items()))
    check(write(zipped(entries, folder, zipfile.ZIP_DEFLATED)))


def test_pickles_are_not_read(saved, write):
    check(write(zipped(entries_of(saved) | {"data/sample_inputs/model.pt": b"not a pickle"})))
    pickled = edited(saved, INDEX, lambda index: index["config"]["turned"].update(use_pickle=True))
    with pytest.raises(kilnrt.UnsupportedError, match="turned.*pickle"):
        kilnrt.load(write(pickled), device="cpu")


def test_other_minor_versions(saved, write):
    def edit(program):
        program["schema_version"]["minor"] = 99
        for node in program["graph_module"]["graph"]["nodes"]:
            node.pop("name", None)
            node["a_later_field"] = [1]

    check(write(edited(saved, GRAPH, edit)))


def bytes_from(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


ARCHIVE = {"archive_format": "pt2"}
FOREIGN = {
    "TorchScript": lambda: bytes_from(lambda f: torchscript().save(torch.jit.trace(nn.ReLU(), randn(1)), f)),
    "state dict": lambda: bytes_from(lambda f: torch.save(nn.Linear(1, 1).state_dict(), f)),
    "a pickle": lambda: pickle.dumps({"weight": 1}),
    "ONNX": lambda: b"\x08\x0a\x12\x07pytorch\x1a\x062.11.0",
    "safetensors": lambda: struct.pack("<Q", 19) + b'{"__metadata__":{}}',
    "NumPy": lambda: bytes_from(lambda f: np.save(f, np.zeros(2))),
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "2.7 or older": lambda: zipped({"serialized_exported_program.json": "{}"}, ""),
    "PyTorch 2.8": lambda: zipped(ARCHIVE | {GRAPH: "{}", "data/weights/model.pt": ""}),
    "AOTInductor": lambda: zipped(ARCHIVE | {"data/aotinductor/model/a.so": ""}),
    "empty": lambda: b"",
}


@pytest.mark.parametrize("what", FOREIGN)
def test_foreign_file_is_named(what, write):
    with pytest.raises(kilnrt.FormatError, match=f"{what}.*torch.export.save"):
        kilnrt.load(write(FOREIGN[what]()), device="cpu")


def graph_of(program):
    return program["graph_module"]["graph"]


def nest(program):
    argument = {"as_int": 1}
    for _ in range(40):
        argument = {"as_sym_ints": [argument]}
    graph_of(program)["nodes"][0]["inputs"][0]["arg"] = argument


def reshape_weight(**fields):
    wrapped = {name: [{"as_int": n} for n in numbers] for name, numbers in fields.items()}
    return lambda index: index["config"]["turned"]["tensor_meta"].update(wrapped)


@pytest.mark.parametrize(
    ("entry", "edit", "message"),
    [
        (GRAPH, lambda p: p["schema_version"].update(major=9), "version 9"),
        (
            GRAPH,
            lambda p: graph_of(p)["tensor_values"]["x"].update(sizes=[{"as_int": 1}] * 33),
            "rank 33.*limit",
        ),
        (GRAPH, lambda p: graph_of(p).update(nodes=[0] * 250_001), "nodes, the limit"),
        (GRAPH, nest, "nesting.*limit"),
        (GRAPH, lambda p: graph_of(p)["nodes"].reverse(), "without defining"),
        (INDEX, reshape_weight(sizes=[2**31, 2**31], strides=[0, 0]), "GiB, the limit"),
        (INDEX, reshape_weight(strides=[1, 7]), "too little data for weight turned"),
        (INDEX, reshape_weight(strides=[-1, 6]), "impossible"),
        (INDEX, reshape_weight(sizes=[6, 5]), "not what the graph takes"),
        (INDEX, lambda index: index["config"].pop("turned"), "lacks its weight turned"),
    ],
)
def test_limits_and_contradictions(entry, edit, message, saved, write):
    with pytest.raises(kilnrt.FormatError, match=message):
        kilnrt.load(write(edited(saved, entry, edit)), device="cpu")


def test_arguments_of_the_wrong_kind_are_refused(saved, write):
    def edit(program):
        (cat,) = (node for node in graph_of(program)["nodes"] if node["target"].endswith("cat.default"))
        cat["inputs"][0]["arg"] = {"as_optional_tensors": [{"as_none": True}]}

    with pytest.raises(kilnrt.UnsupportedError, match="holds a None"):
        kilnrt.load(write(edited(saved, GRAPH, edit)), device="cpu")


def test_damage_gives_an_error_or_the_right_answer(saved, write):
    generator = random.Random(0)
    for length in generator.sample(range(len(saved)), 50):
        with pytest.raises(kilnrt.FormatError):
            kilnrt.load(write(saved[:length]), device="cpu")

    # The directory at the end is small, and the part that no checksum covers.
    places = generator.sample(range(len(saved)), 150) + generator.sample(range(len(saved))[-1200:], 250)
    refused = 0
    for place in places:
        data = bytearray(saved)
        data[place] ^= 1 << generator.randrange(8)
        try:
            check(write(data))
        except kilnrt.FormatError:
            refused += 1
    assert refused > 100


@pytest.mark.slow
def test_over_four_gigabytes(tmp_path):
    model = nn.Sequential(
        nn.Embedding(2**20 + 2**10, 2**10, _weight=torch.zeros(2**20 + 2**10, 2**10)), nn.Linear(2**10, 2)
    )
    model[0].weight[-1] = 3
    rows = torch.tensor([0, 2**20 + 2**10 - 1])
    want = model(rows)
    path = tmp_path / "large.pt2"
    torch.export.save(torch.export.export(model, (rows,)), path)
    del model
    try:
        assert path.stat().st_size > 2**32
        assert_close(kilnrt.load(path, device="cpu")(rows), want)
    finally:
        path.unlink()
