"""kilnrt.compare, which finds where accuracy is lost."""

import torch
from torch import nn, randn

import kilnrt
from custom_ops import custom, opaque
from harness import Call, copies_on, torch_device


def test_a_right_engine_agrees_everywhere(device):
    model = nn.Sequential(
        nn.Linear(4, 8), nn.ELU(inplace=True), Call(opaque), Call(lambda x: x.log().topk(2))
    )
    program = torch.export.export(model.to(torch_device(device)), copies_on(device, (randn(3, 4),)))
    comparison = kilnrt.compare(program, device=device)
    assert [layer.target.split(".")[1] for layer in comparison.layers][:5] == [
        "linear",
        "elu",
        "opaque",
        "log",
        "topk",
    ]
    assert comparison.first_difference is None
    assert "agree" in str(comparison)


def test_it_names_the_first_operator_that_differs(device):
    careless = custom("(Tensor x) -> Tensor", lambda x: x.expm1(), lambda net, x: net.exp(x) - 1)

    class Model(nn.Module):
        def forward(self, x):
            return (careless(x * 1e-7) * 1e7).sin()

    comparison = kilnrt.compare(Model(), copies_on(device, [randn(50)]), device=device)
    assert [layer.differs for layer in comparison.layers] == [False, True, True, True]
    assert comparison.first_difference.target.startswith("converted.op")
    assert "test_compare.py" in str(comparison).splitlines()[-1]


def test_it_finds_an_overflow_of_lowered_precision(device):
    model = Call(lambda x: (x.abs() @ x.abs().t()) / 1e6)
    inputs = copies_on(device, [randn(8, 8) * 1000])
    assert kilnrt.compare(model, inputs, device=device, precision="bfloat16").first_difference is None
    first = kilnrt.compare(model, inputs, device=device, precision="float16").first_difference
    assert (first.target, first.error) == ("aten.matmul.default", float("inf"))
