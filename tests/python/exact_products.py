"""Products of small whole numbers, with scales that are powers of two, so that every sum is exact."""

import torch
import torch.nn.functional as F
from torch import nn

import kilnrt
import kilnrt.pytorch.quantization.operators
from harness import copies_on, torch_device


class Each(nn.Module):
    """Cases are (function, input, constants...)."""

    def __init__(self, cases):
        super().__init__()
        self.cases = [(case[0], len(case) - 2) for case in cases]
        for i, case in enumerate(cases):
            for j, constant in enumerate(case[2:]):
                self.register_buffer(f"c{i}_{j}", constant)

    def forward(self, inputs):
        return [
            function(x, *(getattr(self, f"c{i}_{j}") for j in range(count)))
            for i, ((function, count), x) in enumerate(zip(self.cases, inputs, strict=True))
        ]


def check_exactly(cases, tmp_path, narrow=None, device="cpu"):
    """Also after saving, which reads the weights back. `narrow` is a type that each step must read."""
    model, inputs = Each(cases).eval(), [case[1] for case in cases]
    want = model(inputs)
    model, inputs = model.to(torch_device(device)), copies_on(device, inputs)
    fast = kilnrt.compile(model, [inputs], device=device, require_full_compilation=True)
    kilnrt.save(fast, tmp_path / "each.kiln")
    for engine in (fast, kilnrt.load(tmp_path / "each.kiln", device=device)):
        torch.testing.assert_close(copies_on("cpu", engine(inputs)), want, rtol=0, atol=0, equal_nan=True)
    steps = fast.describe("plan").replace("  convolution\n", "  matmul\n").split("  matmul\n")[1:]
    assert len(steps) == len(cases)
    assert narrow is None or all(narrow in step.split("    to ")[0] for step in steps)


def levels(*shape, most=128):
    return torch.randint(-most, most, shape, dtype=torch.int8)


def powers(*shape):
    return 2.0 ** torch.randint(-2, 1, shape)


def weight_only(draw, kind, dtype, rows, columns, group, groups):
    x = levels(rows, group * groups, most=3).to(dtype)
    q, scale = (
        levels(columns, x.size(1), most=8 if kind != "int8" else 128),
        powers(columns, groups).to(draw.choice([dtype, torch.float32])),
    )
    zero = levels(columns, groups, most=4) if isinstance(kind, str) else None
    zero = draw.choice([None, zero, levels(columns, groups, most=4).to(scale.dtype)])
    if kind == "int4":
        q = (q[:, ::2] + 8).byte() | (q[:, 1::2] + 8).byte() << 4
    elif kind != "int8":
        q = q.to(kind)

    def multiply(x, q, scale, zero=None):
        weight = torch.ops.kilnrt.dequantize(q, scale, zero, dtype, kind == "int4")
        # Eager may round partial sums of half types.
        return (
            F.linear(x, weight)
            if torch.compiler.is_exporting()
            else F.linear(x.float(), weight.float()).to(dtype)
        )

    return multiply, x, q, scale, *([] if zero is None else [zero])
