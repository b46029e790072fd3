"""Small models that together use all that an engine file can hold.

As a script, it saves them with whichever kilnrt it imports, beside what eager PyTorch gives:

    python tests/python/saved_engines.py tests/data/version2

A folder is written once, by the first release of its format, and test_saved_engines.py opens it ever after.
The models are seeded, so eager's results are kept only in the first folder that has the model.
"""

import copy
import pickle
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import kilnrt

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2)
        self.norm, self.up = nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 2, 2, stride=2, bias=False)

    def forward(self, x):
        y = self.norm(self.conv(F.pad(x, (1, 2), value=0.5)))
        peaks = F.max_pool2d(y, 2, padding=1, return_indices=True)
        return self.up(y).flip(3)[..., ::3], peaks, F.avg_pool2d(y, 2), F.adaptive_avg_pool2d(y, (2, 3))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head, self.unused = nn.Embedding(11, 8), nn.Linear(8, 11), nn.Linear(1, 1)
        self.head.weight = self.embedding.weight
        self.first, self.second = nn.LayerNorm(8, eps=0.25), nn.RMSNorm(8, eps=0.5)

    def forward(self, ids):
        x = self.first(self.embedding(ids) + torch.arange(ids.shape[1])[:, None] % 3)
        q = x.unflatten(2, (2, 4)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.75)
        y = F.scaled_dot_product_attention(y, q, q, attn_mask=(ids > 0)[:, None, None])
        scores = self.head(self.second(y.transpose(1, 2).flatten(2))) / 8
        return scores.log_softmax(2), scores.softmax(1)


class Ordering(nn.Module):
    def forward(self, x, y, index):
        both = torch.cat([x, y])
        noise = torch.rand_like(x)
        return (
            both.sort(0).indices,
            both.topk(2, 1).values,
            (both.cumsum(0), both.cumprod(1), both.amax(0), both.sum((0, 1))),
            (x.index_add(0, index, y[:2]), x.index_put((index,), y[:2])),
            (noise >= 0) & (noise < 1),
            (y[1:4], y[::2], y.roll(1, 0), y * (y.shape[0] % 3) * max(y.shape[0] - 6, 0)),
        )


class Control(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        torch._assert_async((x < 1000).all(), "x must be below 1000")
        torch._check(x.shape[0] != 7)
        y = torch.cond(x.sum() > 0, lambda x: self.linear(x), lambda x: x * 3, (x,))
        start = torch.zeros((), dtype=torch.int64), y
        return torch.while_loop(lambda n, y: y.abs().max() > 0.3, lambda n, y: (n + 1, y / 2), start), x[
            x > 0
        ]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(64, 4))
        self.register_buffer("unreached", torch.zeros(3))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("total", randn(4))

    def forward(self, x, tally):
        self.cache.index_copy_(0, self.position, x[None])
        self.unreached.mul_(x[:3].abs())
        self.position += 1
        self.total += x
        tally.add_(self.total)
        return self.cache.sum(0) * self.total


class Types(nn.Module):
    def __init__(self):
        super().__init__()
        for dtype in DTYPES:
            self.register_buffer(f"of_{str(dtype).removeprefix('torch.')}", (torch.rand(3) * 9).to(dtype))
        self.register_buffer("empty", torch.zeros(0))

    def forward(self, *xs):
        return [x * weight for x, weight in zip(xs, self.buffers(), strict=False)], self.empty + 1


class Functions(nn.Module):
    UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh
        atanh erf erfc lgamma ceil floor trunc round abs neg"""
    BINARY = "add sub mul div fmod pow atan2 minimum maximum eq ne lt le"
    BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"

    def forward(self, x, y, i, j):
        floats = [getattr(torch, name)(x) for name in self.UNARY.split()]
        floats += [getattr(torch, name)(x, y).float() for name in self.BINARY.split()]
        floats += [(x + 1).acosh(), torch.where(x < y, x, -torch.inf)]
        integers = [getattr(torch, name)(i, j) for name in self.BITWISE.split()]
        return torch.stack(floats), torch.stack([*integers, ~i, x.view(torch.int32)]), i.long() - 2**62


class Nested(nn.Module):
    def forward(self, pair, count, mode, *, options):
        x = pair[0] * options["gain"] + pair[1]["bias"] * count
        return {"value": x, "more": [(x.sum(), None), x.shape[0] * count, 7], "mode": mode == "größe"}


class Notebook(nn.Module):
    """Its two methods share a weight, and a large state that starts as zeros."""

    def __init__(self, method="write"):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(1024.0).reshape(32, 32) % 7 / 8)
        self.register_buffer("pages", torch.zeros(4096, 32))
        self.forward = getattr(self, method)

    def write(self, x):
        self.pages[7] += x @ self.weight
        return x.as_strided((4,), (2,)) * 2  # the signature says which layout this needs

    def read(self, x):
        return (self.pages.sum(0) + x) @ self.weight


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrices = nn.Parameter(randn(3, 8, 8).bfloat16())

    def forward(self, x, ends):
        ops, levels = torch.ops.quantized_decomposed, (0.25, 3, -128, 127, torch.int8)
        x = ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *levels), *levels)
        return torch._grouped_mm(x.bfloat16(), self.matrices, ends)


@dataclass
class Example:
    model: nn.Module
    calls: list  # the first is traced
    dynamic: object = None
    keywords: dict = field(default_factory=dict)
    precision: str | None = None
    refused: list = field(default_factory=list)  # arguments, and the error's words


def examples():
    torch.manual_seed(0)
    rows, auto = Dim("rows", min=2, max=9), Dim.AUTO
    ids, index = torch.randint(1, 11, (3, 9)), torch.tensor([1, 0])
    yield "vision", Example(Vision(), [(randn(2, 2, 7, 6),), (randn(3, 2, 7, 6),)], ({0: rows},))
    for precision in (None, "float16", "bfloat16"):
        calls = [(ids[:2, :5].clone(),), (ids,)]
        name = f"language_{precision or 'float32'}"
        yield name, Example(Language(), calls, ({0: rows, 1: Dim("length", max=32)},), precision=precision)
    yield (
        "ordering",
        Example(
            Ordering(),
            [(randn(n, 3), randn(2 * n + 1, 3), index) for n in (4, 5)],
            ({0: rows}, {0: 2 * rows + 1}, None),
            refused=[
                ((randn(10, 3), randn(21, 3), index), "9"),
                ((randn(4, 3), randn(11, 3), index), "'y'"),
                ((randn(4, 3), randn(9, 3), index + 4), "out of range"),
            ],
        ),
    )
    yield (
        "control",
        Example(
            Control(),
            [(randn(3, 4) + 1,), (randn(5, 4) - 1,)],
            ({0: auto},),
            refused=[((torch.full((2, 4), 1e4),), "x must be below 1000"), ((randn(7, 4),), "7")],
        ),
    )
    yield "stateful", Example(Stateful(), [(randn(4), randn(4)) for _ in range(3)])
    yield "types", Example(Types(), [tuple((torch.rand(3) * 9).to(dtype) for dtype in DTYPES)])
    unit, small = torch.rand(2, 4) * 0.8 + 0.1, torch.randint(9, (2, 4), dtype=torch.int32)
    yield "functions", Example(Functions(), [(*map(torch.clone, unit), *map(torch.clone, small))])
    yield (
        "nested",
        Example(
            Nested(),
            [((randn(n, 2), {"bias": randn(2)}), n + 2, "größe") for n in (3, 4)],
            (
                ({0: rows}, {"bias": None}),
                Dim.DYNAMIC,
                None,
                dict.fromkeys(["gain", "flag", "none", "whole"]),
            ),
            keywords={"options": {"gain": 1.5, "flag": True, "none": None, "whole": -3}},
            refused=[(((randn(3, 2), {"bias": randn(2)}), 5, "other"), "other")],
        ),
    )
    calls = [(randn(n, 8), torch.tensor([1, 1, n], dtype=torch.int32)) for n in (3, 7)]
    yield "experts", Example(Experts(), calls, ({0: rows}, None))


def export(example):
    program = torch.export.export(
        example.model.eval(),
        copy.deepcopy(example.calls[0]),
        example.keywords,
        dynamic_shapes=example.dynamic,
    )
    return without_folders(program)


def without_folders(program):
    """Its traces would name the folders that it was made in."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            if trace := node.meta.get("stack_trace"):
                node.meta["stack_trace"] = re.sub(r'File "[^"]*/', 'File "', trace)
    return program


def run(model, example):
    """For each call: its arguments, its results, and the arguments as it left them."""
    if example.precision:
        model = copy.deepcopy(model).to(getattr(torch, example.precision))
    calls = []
    for arguments in example.calls:
        after = copy.deepcopy(arguments)
        calls.append((arguments, copy.deepcopy(model(*after, **example.keywords)), after))
    return calls


def write(folder, name, example):
    fast = kilnrt.compile(
        export(example), device="cpu", precision=example.precision, require_full_compilation=True
    )
    model = copy.deepcopy(example.model)
    # The file holds the state as a call left it.
    for each in (fast, model):
        each(*copy.deepcopy(example.calls[0]), **example.keywords)
    kilnrt.save(fast, folder / f"{name}.kiln")
    if name == "nested":
        (folder / "nested.engine.pickle").write_bytes(pickle.dumps(fast.engine))
        (folder / "nested.module.pickle").write_bytes(pickle.dumps(fast))

    record = {"keywords": example.keywords, "precision": example.precision, "refused": example.refused}
    record["info"] = {key: fast.info[key] for key in ("inputs", "outputs", "state", "signature")}
    record["state"] = {key: model.get_buffer(key).clone() for key in fast.state()}
    record["calls"] = run(model, example)
    for weight in [*model.parameters(), *model.buffers()]:
        weight.copy_(torch.rand(weight.shape) * 1.5 + 0.25)
    record["new_weights"] = dict(copy.deepcopy(model.state_dict()))
    record["calls_after_refit"] = run(model, example)
    if not any(folder.parent.glob(f"*/{name}.pt")):
        torch.save(record, folder / f"{name}.pt")


def write_methods(folder):
    programs = {name: export(Example(Notebook(name), [(randn(32),)])) for name in ("write", "read")}
    kilnrt.save(kilnrt.compile(programs, device="cpu"), folder / "methods.kiln")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with torch.no_grad():
        for name, example in examples():
            write(Path(sys.argv[1]), name, example)
        write_methods(Path(sys.argv[1]))
