"""Random small graphs, for the faults that only show when operators fuse.

A graph is a list of Python expressions. A line is kept if eager PyTorch accepts it and its result is
tame: either exact in any order of evaluation, or a float32 that only continuous operators go on to read.
So a mismatch is never a matter of rounding. `print(generate(seed))` shows a graph.
"""

import copy
import random
import re

import torch

FLOATS = [torch.float32] * 8 + [torch.float16, torch.bfloat16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 17, 33, 70]

# {x} is a value and {y} one that may broadcast with it. {d} and {e} are axes of x, {i} is an index along
# {d}, {at} the subscripts before it, and {k} a small count. Other fields are new weights.
VIEWS = [
    "{x}.transpose({d}, {e})",
    "{x}.permute({order})",
    "{x}.unsqueeze({d})",
    "{x}.select({d}, {i})",
    "{x}[{at}{i}:]",
    "{x}[{at}:-1]",
    "{x}.narrow({d}, {i}, {k} - 1)",
    "{x}[{at}{i}::{k}]",
    "{x}.flatten({d}, {e})",
    "{x}.unflatten({d}, (-1, {k}))",
    "{x}.reshape({k}, -1)",
    "{x}.unsqueeze({d}).expand(*{x}.shape[:{d}], {k}, *{x}.shape[{d}:])",
    "{x}.chunk(2, {d})[-1]",
    "{x}.diagonal(0, {d}, {e})",
    "{x}.unfold({d}, {k}, 2)",
]
MOVES = [
    "{x}.contiguous()",
    "{x}.flip({d})",
    "{x}.roll({k}, {d})",
    "{x}.repeat_interleave({k}, {d})",
    "{x}.tril({k} - 2)",
    "torch.cat([{x}, {y}], {d})",
    "torch.cat([{x}, {x} * 2, {x}[{at}{i}:]], {d})",
    "torch.cat([{x}[{at}:{k}], {x} + 1] * 3, {d})",
    "torch.stack([{x}, {y}], {d})",
    "F.pad({x}, ({k}, 1), value=1)",
    "F.pad({x}, (-1, {k}, {k}, 0))",
    "F.pad({x}, (1, 1, 0, 1), mode='reflect')",
    "F.pad({x}, ({k}, 2), mode='replicate')",
    "F.interpolate({x}, scale_factor=2.0)",
    "{x}.index_select({d}, {indices})",
    "{x}[{at}{indices} - 1]",
    "{x}.gather({d}, {indices}[0].expand({x}.shape))",
]
ARITHMETIC = [
    "{x} + {y}",
    "{x} - {y}",
    "{x} * {y}",
    "{x} * {along}",
    "{x} + {along}",
    "{x} * 0.5",
    "1 - {x}",
    "{x}.relu()",
    "{x}.abs()",
    "{x}.clamp(-1, 2)",
    "torch.maximum({x}, {y})",
    "{x} + torch.arange({x}.shape[-1], device={x}.device) % 3",
]
REDUCTIONS = [
    "{x}.sum({d})",
    "{x}.sum(({d}, {e}), keepdim=True)",
    "{x}.sum()",
    "{x}.amax({d}, keepdim=True)",
    "{x}.amin(({d}, {e}))",
    "{x} - {x}.amax({d}, keepdim=True)",
    "F.max_pool2d({x}, {k}, 2, {k} // 2, ceil_mode=True)",
    "F.max_pool1d({x}, 3, 1, 1)",
    "F.adaptive_max_pool2d({x}, ({k}, 3))",
]
PRODUCTS = [
    "{x} @ {y}",
    "{x} @ {x}.mT",
    "F.linear({x}, {matrix})",
    "F.linear({x}, {matrix}, {bias}).relu()",
    "{x} @ {square} + {x}",
    "F.conv1d({x}, {filters1}, {bias}, padding={k}, dilation=2)",
    "F.conv2d({x}, {filters2}, {bias}, stride={k}, padding=1)",
    "F.conv2d({x}, {filters2}, padding=(1, {k})).relu()",
    "F.conv2d({x}, {depthwise}, padding=1, groups={x}.shape[1]) + {x}",
    "F.conv_transpose2d({x}, {filters2}.transpose(0, 1), {bias}, stride=2, padding=1)",
]
# These jump, so they read exact values alone.
DISCRETE = [
    "{x} > {y}",
    "{x} == {along}",
    "torch.where({x} > 0, {x}, {y})",
    "{x}.masked_fill({along} > 0, 1)",
    "{x}.to({dtype})",
    "{x}.floor()",
    "{x} % 3",
    "{x}.any({d})",
    "{x}[None][{x}[None] > 0].sum() + {x}",
    "{x}.nonzero().sum(0) % 5",
    "{x}.float().scatter_reduce({d}, ({x} > 0).long(), {x}.float(), 'amax')",
    "{x}.argmax({d})",
    "{x}.float().cumsum({d})",
    "{x}.sort(dim={d}, stable=True)[{k} % 2]",
    "{x}.topk({k}, {d})[0]",
    "F.max_pool2d({x}, 2, 1, return_indices=True)[1]",
    "{x}.float().index_add({d}, {indices}, {x}.float().index_select({d}, {indices}))",
]
MUTATIONS = [
    "{x}.add_({y}.clone())",
    "{x}.mul_(2)",
    "{x} + {along}.add_(1)",
    "{along}.clone() + {along}.copy_({x}.amax())",
    "{x}.relu_()",
    "{x}.select({d}, {i}).fill_(1)",
    "{x}[{at}{i}::{k}].neg_()",
    "{x}.transpose({d}, {e})[0].zero_()",
    "{x}[{at}:1].copy_({x}[{at}-1:].clone())",
    "{x}.index_fill_({d}, {indices}, 2)",
    "{x}.masked_fill_({x} > 0, 0)",
]
ROUNDING = [
    "{x}.tanh()",
    "{x}.sigmoid()",
    "F.gelu({x})",
    "{x} / 3",
    "{x}.mean({d}, keepdim=True)",
    "{x}.softmax({d})",
    "{x}.log_softmax({d})",
    "F.layer_norm({x}, {x}.shape[-{k}:], eps=0.5)",
    "F.group_norm({x}, {k}, eps=0.5)",
    "F.avg_pool2d({x}, 3, {k}, 1, count_include_pad=False)",
    "F.adaptive_avg_pool2d({x}, (3, {k}))",
    "F.scaled_dot_product_attention({x} / 8, {x} / 8, {x}, is_causal={k} > 1)",
]
FAMILIES = [VIEWS, VIEWS, MOVES, MOVES, ARITHMETIC, ARITHMETIC, REDUCTIONS, PRODUCTS, PRODUCTS]
FAMILIES += [DISCRETE, MUTATIONS, ROUNDING]


class Graph(torch.nn.Module):
    """Value number i is called vi: first the arguments, then the lines. Weights are called wi."""

    def __init__(self, argument_sets, dynamic):
        super().__init__()
        self.argument_sets, self.dynamic = argument_sets, dynamic
        self.lines, self.outputs = [], []
        self.eval()

    def values(self, *arguments):
        names = {"torch": torch, "F": torch.nn.functional, **dict(self.named_buffers())}
        values = list(arguments)
        for line in self.lines:
            values.append(eval(line, names | {f"v{i}": value for i, value in enumerate(values)}))
        return values

    def forward(self, *arguments):
        values = self.values(*arguments)
        return tuple(values[i] for i in self.outputs)

    def __str__(self):
        tensors = [(f"v{i}", x) for i, x in enumerate(self.argument_sets[0])] + list(self.named_buffers())
        text = [f"{name}: {x.dtype}{list(x.shape)}" for name, x in tensors]
        text += [f"v{i} = {line}" for i, line in enumerate(self.lines, len(self.argument_sets[0]))]
        return "\n".join([*text, f"outputs {self.outputs}, dynamic axes {self.dynamic}"])


def is_exact(x):
    """Whether sums of products of such values are exact in float32."""
    limit, steps = (16, 4) if x.dtype in (torch.float16, torch.bfloat16) else (64, 16)
    x = x.double()
    return bool((x.abs() <= limit).all() and (x * steps == (x * steps).round()).all())


def overlaps_itself(x):
    return x.numel() > torch.arange(1 << 20).as_strided(x.shape, x.stride()).unique().numel()


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = torch.Generator().manual_seed(seed)
        shape = [self.random.choice(SIZES) for _ in range(self.random.choice([1, 2, 3, 3, 4, 4, 4]))]
        while torch.Size(shape).numel() > 20_000:
            shape[shape.index(max(shape))] = 5
        axis = self.random.randrange(len(shape)) if self.random.random() < 0.3 else None
        # The second argument stretches along some axes.
        kept = [[True] * len(shape), [self.random.random() < 0.7 for _ in shape]]
        dtypes = [self.random.choice(FLOATS), self.random.choice(DTYPES)]
        argument_sets = []
        for length in self.random.sample([6, 10, 18, 36], 2):
            sizes = [length if i == axis else size for i, size in enumerate(shape)]
            shapes = [[size if keep else 1 for size, keep in zip(sizes, mask, strict=True)] for mask in kept]
            argument_sets.append(tuple(map(self.tensor, shapes, dtypes)))
        self.graph = Graph(
            argument_sets, [axis if axis is not None and mask[axis] else None for mask in kept]
        )
        self.values = list(argument_sets[0])
        self.exact = [True, True]

    def tensor(self, shape, dtype):
        return torch.randint(0 if dtype == torch.uint8 else -2, 3, shape, generator=self.numbers).to(dtype)

    def weight(self, tensor):
        name = f"w{len(list(self.graph.buffers()))}"
        self.graph.register_buffer(name, tensor)
        return name

    def fill(self, template, number):
        """The template, applied to value `number`."""
        x, choice = self.values[number], self.random.choice
        shape = [max(size, 1) for size in x.shape] or [1]
        d, e = (self.random.randrange(len(shape)) for _ in range(2))
        channels, width = shape[1 % len(shape)], choice([1, 3, 8, 20, 70])
        fields = {"x": f"v{number}", "y": f"v{self.random.randrange(len(self.values))}", "d": d, "e": e}
        fields |= {"i": self.random.randrange(min(shape[d], 4)), "at": ":, " * d, "k": choice([1, 2, 2, 3])}
        fields |= {"order": self.random.sample(range(len(shape)), len(shape)), "dtype": choice(DTYPES)}
        weights = {
            "along": [shape[d]] + [1] * (len(shape) - 1 - d),
            "matrix": [width, shape[-1]],
            "square": [shape[-1], shape[-1]],
            "bias": [width],
            "filters1": [width, channels, 2],
            "filters2": [width, channels, choice([1, 3]), choice([1, 2, 3])],
            "depthwise": [channels, 1, 3, 3],
        }
        for name, sizes in weights.items():
            if f"{{{name}}}" in template:
                fields[name] = self.weight(self.tensor(sizes, torch.int64).sign().to(x.dtype))
        if "{indices}" in template:
            count = [choice([1, 3, 20])]
            fields["indices"] = self.weight(torch.randint(min(shape[d], 6), count, generator=self.numbers))
        return template.format(**fields)

    def accepts(self, family, number, line):
        """Runs the graph with the line at its end, and keeps the values if all is well."""
        exact_operands = all(self.exact[int(i)] for i in re.findall(r"\bv(\d+)", line))
        if family in (DISCRETE, MUTATIONS) and not exact_operands:
            return False
        if family is MUTATIONS and overlaps_itself(self.values[number]):
            return False
        try:
            fresh = copy.deepcopy(self.graph)  # its weights may be state
            runs = [fresh.values(*(x.clone() for x in given)) for given in self.graph.argument_sets]
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return False
        exact = [*self.exact, exact_operands and family is not ROUNDING]
        for values in runs:
            # Eager is not consistent about convolutions with no result.
            if not (1 if "conv" in line else 0) <= values[-1].numel() <= 100_000:
                return False
            # A mutation may have changed any value.
            for x, should_be_exact in list(zip(values, exact, strict=True))[
                0 if family is MUTATIONS else -1 :
            ]:
                if not (
                    is_exact(x) if should_be_exact else x.dtype == torch.float32 and (x.abs() <= 32).all()
                ):
                    return False
        self.values, self.exact = runs[0], exact
        return True

    def add_line(self):
        family = self.random.choice(FAMILIES)
        for _ in range(8):
            weights = set(dict(self.graph.named_buffers()))
            number = max(self.random.randrange(len(self.values)) for _ in range(3))
            self.graph.lines.append(self.fill(self.random.choice(family), number))
            if self.accepts(family, number, self.graph.lines[-1]):
                return
            self.graph.lines.pop()
            for name in set(dict(self.graph.named_buffers())) - weights:
                delattr(self.graph, name)


def generate(seed):
    generator = Generator(seed)
    graph = generator.graph
    for _ in range(generator.random.randint(4, 16)):
        generator.add_line()
    read = set(map(int, re.findall(r"\bv(\d+)", " ".join(graph.lines))))
    graph.outputs = [
        i for i in range(len(generator.values)) if i not in read or generator.random.random() < 0.1
    ]
    return graph
