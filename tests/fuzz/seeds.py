"""Writes each fuzzer's first inputs, from real files: python seeds.py FOLDER."""

import json
import re
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.export import Dim

import kilnrt


class Vision(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 2, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        y = F.max_pool2d(F.pad(self.conv(x), (1, 1)), 2).flatten(1)
        return y.softmax(-1)[:, ::2].cumsum(1), y.sort().indices


class Sequence(torch.nn.Module):
    def forward(self, x, y):
        z = F.layer_norm(torch.cat([x, y]), (4,))[None, None]
        return {"seen": F.scaled_dot_product_attention(z, z, z), "kept": x[x > 0], "none": None}


class Branch(torch.nn.Module):
    def forward(self, x, y):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x @ y.T,))


def programs():
    yield torch.export.export(
        Vision(), (torch.randn(2, 1, 8, 8),), dynamic_shapes=({0: Dim.AUTO, 3: Dim.AUTO},)
    )
    rows = Dim("rows", max=9)
    for model in (Sequence(), Branch()):
        example = torch.randn(2, 4), torch.randn(5, 4)
        yield torch.export.export(model, example, dynamic_shapes=({0: rows}, {0: 2 * rows + 1}))


def seeds(scratch):
    for array in (np.zeros(()), np.ones((2, 3), ">i2", order="F"), np.ones((0, 4), bool), np.ones(3, "f2")):
        np.save(scratch / "array.npy", array)
        yield "npy", (scratch / "array.npy").read_bytes()
    for program in programs():
        torch.export.save(program, scratch / "model.pt2")
        yield "archive", (scratch / "model.pt2").read_bytes()
        with zipfile.ZipFile(scratch / "model.pt2") as archive:
            texts = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
        for text in texts:
            yield "program", text
            formulas = {
                *re.findall(r'"expr_str": "([^"]*)"', text.decode()),
                *json.loads(text).get("guards_code", []),
            }
            yield from (("formula", formula.encode()) for formula in sorted(formulas))
        kilnrt.save(kilnrt.compile(program), scratch / "model.kiln")
        engine = (scratch / "model.kiln").read_bytes()
        (size,) = struct.unpack_from("<Q", engine, 24)
        yield from (("engine", engine), ("engine", engine[32 : 32 + size]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for index, (parser, contents) in enumerate(seeds(Path(scratch))):
            folder = Path(sys.argv[1], parser)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"seed-{index}").write_bytes(contents)
