"""What a user who makes a mistake is told, and that the engine stays usable."""

import inspect

import pytest
import torch
from torch import nn, randn

import kilnrt
from custom_ops import address, opaque
from harness import Call, assert_close, copies_on, torch_device


def test_one_error_lists_every_unsupported_operator_with_its_line():
    class Model(nn.Module):
        def forward(self, x):
            y = opaque(x.sin())
            return address(y.cos())

    with pytest.raises(kilnrt.UnsupportedError) as raised:
        kilnrt.compile(Model().eval(), [randn(3)], require_full_compilation=True)
    first = inspect.getsourcelines(Model.forward)[1]
    for part in ("tests.opaque", f"bad_input.py:{first + 1}", "tests.address", f"bad_input.py:{first + 2}"):
        assert part in str(raised.value)


class Scale(nn.Module):
    def forward(self, rows, scales):
        return rows * scales[:, None]


def test_a_bad_call_names_the_input_and_leaves_the_engine_usable(device):
    model, sizes = Scale().eval(), {0: torch.export.Dim("n", min=2, max=8)}
    rows, scales = copies_on(device, (randn(9, 3), randn(9)))
    fast = kilnrt.compile(model, [rows[:4], scales[:4]], dynamic_shapes=[sizes, sizes], device=device)
    elsewhere = "cpu" if device == "cuda" else "meta"
    for arguments, message in [
        ((rows[:4],), "expected 2 .*got 1"),
        ((rows[:4], scales[:4], scales), "expected 2 .*got 3"),
        ((rows[:4], scales[:4].double()), "'scales'.*float32.*float64"),
        ((rows[:4], rows[:4]), "'scales'.*rank"),
        ((rows[:4], scales[:4].to(elsewhere)), f"'scales'.*{elsewhere}"),
        ((rows[:4, :2], scales[:4]), r"'rows'.*\[4, 2\].*must be 3"),
        ((rows, scales), r"'rows'.*\[9, 3\].*to 8"),
        ((rows[:4], scales[:5]), r"'scales'.*\[5\].*must be 4"),
        ((rows[:4], "two"), "'scales'.*str"),
    ]:
        with pytest.raises(kilnrt.InputError, match=message):
            fast(*arguments)
        assert_close(fast(rows[:5], scales[:5]), model(rows[:5], scales[:5]))


def test_inputs_may_have_any_strides(device):
    model, big = Scale().eval(), copies_on(device, randn(9, 9))
    fast = kilnrt.compile(model, copies_on(device, [randn(4, 3), randn(4)]), device=device)
    for rows in (big[:3, :4].t(), big[1::2, 1::3], big[0, :3].expand(4, 3), big.view(-1)[1:13].view(4, 3)):
        assert_close(fast(rows, big[:4, 2]), model(rows, big[:4, 2]))


def test_training_mode():
    with pytest.raises(kilnrt.UnsupportedError, match=r"training mode.*model.eval\(\).*dropout"):
        kilnrt.compile(nn.Dropout(), [randn(3)])
    with pytest.raises(kilnrt.UnsupportedError, match="training mode.*batch_norm"):
        kilnrt.compile(nn.BatchNorm1d(3), [randn(2, 3)])
    with pytest.warns(UserWarning, match="training mode"):
        kilnrt.compile(nn.Linear(3, 3), [randn(3)])


@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
@pytest.mark.parametrize("function", [torch.sin, opaque], ids=["whole", "split"])
def test_an_input_that_needs_a_gradient(function, device):
    x = randn(3, device=torch_device(device), requires_grad=True)
    fast = kilnrt.compile(Call(function), [x], device=device)
    assert_close(fast(x), function(x))
    with torch.enable_grad(), pytest.raises(kilnrt.InputError, match="needs a gradient.*no_grad"):
        fast(x)
