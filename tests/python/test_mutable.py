"""kilnrt.MutableModule, and what a user sees of a build: its errors, its log and its progress."""

import copy
import inspect
import io
import logging
import sys
import time

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import kilnrt
from harness import Call, assert_close, torch_device
from kilnrt import MutableModule, progress

pytestmark = pytest.mark.filterwarnings("error::kilnrt.FallbackWarning")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("shift", randn(4), persistent=False)
        self.table, self.scales = randn(4), {"default": 2.0}
        self.eval()

    def forward(self, x, extra=None, *, repeat=1, gain=1.0):
        y = self.norm(self.linear(x)) * self.scales["default"] + self.shift + self.table
        y = -y if x.shape[0] == 1 else y
        return {"y": (y if extra is None else y + extra["bias"]) * repeat * gain}

    def twice(self, x):
        return self(self(x)["y"])


def check(module, *args, engines, **kwargs):
    got = module(*args, **kwargs)
    assert len(module.compiled_modules) == engines
    assert_close(got, module.original_model(*args, **kwargs))


def test_it_is_the_model_in_all_but_forward():
    model, x = Model(), randn(2, 4)
    module = MutableModule(model)
    assert isinstance(module, Model) and isinstance(module, kilnrt.MutableTorchTensorRTModule)
    assert type(module).__name__ == "Model" and module.state_dict().keys() == model.state_dict().keys()
    assert inspect.signature(module.forward) == inspect.signature(model.forward)
    module.note = "shared"
    assert model.note == "shared"
    seen = []
    module.register_forward_hook(lambda *_: seen.append(1))
    got = module.twice(x)
    assert len(seen) == 2 and len(module.compiled_modules) == 1
    assert_close(got, model.twice(x))


def test_what_it_sees_change_becomes_dynamic():
    module = MutableModule(Model())
    for rows, engines in (2, 1), (3, 2), (7, 2), (2, 2), (1, 3), (5, 3):
        check(module, randn(rows, 4), engines=engines)
    x = randn(2, 4)
    module.compile()
    for repeat, engines in (2, 1), (3, 2), (9, 2), (-1, 3):
        check(module, x, {"bias": randn(4)}, gain=0.5, repeat=repeat, engines=engines)
    check(module, x, {"bias": x}, repeat=9, gain=0.25, engines=4)


def test_expected_ranges():
    module = MutableModule(Model())
    rows = Dim("rows", max=8)
    module.set_expected_dynamic_shape_range(({0: rows},), {"extra": {"bias": {0: rows}}, "gain": None})
    for count, engines in (1, 1), (3, 2), (8, 2), (9, 3):
        check(module, randn(count, 4), extra={"bias": randn(count, 4)}, engines=engines)


REFITS = {
    "state_dict": lambda m: m.load_state_dict(Model().state_dict()),
    "in_place": lambda m: m.norm.running_var.mul_(3),
    "through_data": lambda m: m.linear.weight.data.add_(1),
    "assigned_data": lambda m: setattr(m.linear.weight, "data", torch.randn_like(m.linear.weight)),
    "transposed_data": lambda m: setattr(m.linear.weight, "data", m.linear.weight.data.t()),
    "new_parameter": lambda m: setattr(m.linear, "bias", nn.Parameter(torch.randn_like(m.linear.bias))),
    "other_tensors": lambda m: (m.shift.data.neg_(), m.table.data.zero_()),
}


def test_changed_weights_are_refitted(device):
    model, x = Model().to(torch_device(device)), randn(2, 4).to(torch_device(device))
    model.table = model.table.to(x.device)
    modules = [MutableModule(model, device=device) for _ in range(2)]
    built = [(module(x), module.compiled_modules)[1] for module in modules]
    for name, change in REFITS.items():
        change(model)
        assert_close([module(x) for module in modules], [model(x)] * 2)
        assert [module.compiled_modules for module in modules] == built, name

    # On a GPU, eager's batch norm opens its statistics for writing, which costs one refit.
    for module in modules:
        module(x)
    logged = io.StringIO()
    with kilnrt.logging.info(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress.logger, "handlers", [logging.StreamHandler(logged)])
        for module in modules * 2:
            module(x)
    assert not logged.getvalue()


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_weights_in_memory_that_is_not_pytorchs(as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr("kilnrt.pytorch.watch.watcher", lambda *_: None)
    model, x = Model(), randn(2, 4)
    array = randn(4, 4).numpy().copy()
    model.linear.weight.data = torch.from_numpy(array)
    module = MutableModule(model)
    module(x)
    array += 1
    check(module, x, engines=1)


def test_a_write_from_outside_needs_refit_gm():
    module, x = MutableModule(Model()), randn(2, 4)
    array = module.norm.weight.detach().numpy()
    module(x)
    array *= 2
    module.refit_gm()
    check(module, x, engines=1)


def test_other_changes_compile_again():
    module, x = MutableModule(Model()), randn(2, 4)
    module(x)
    for change in (
        lambda: module.scales.update(default=3.0),
        lambda: setattr(module, "norm", nn.Tanh().eval()),
        lambda: module.linear.register_forward_hook(lambda _, __, y: y + 1),
    ):
        change()
        check(module, x, engines=1)
    check(module.double(), x.double(), engines=1)


def test_autocast_and_inference_mode():
    module, x = MutableModule(nn.Linear(4, 4).eval()), randn(2, 4)
    with torch.inference_mode():
        check(module, x.clone(), engines=1)
    with torch.autocast("cpu"):
        check(module, x, engines=2)


def test_it_can_still_be_trained_and_traced():
    module, x = MutableModule(nn.Linear(4, 4)), randn(2, 4)
    with torch.enable_grad():
        module(x).sum().backward()
    assert module.weight.grad is not None and not module.compiled_modules
    assert_close(torch.export.export(module.eval(), (x,)).module()(x), module(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return x + self.count.add_(1)


@pytest.mark.parametrize(
    ("model", "extra", "why"),
    [
        (Counting().eval(), (), "writes to its own buffers"),
        (Call(lambda x: x if x.sum() > 0 else -x), (), "cannot export"),
        (Call(lambda x, _: x + 1), (io.StringIO(),), "an argument is a StringIO"),
    ],
)
def test_what_no_engine_can_do_runs_in_pytorch(model, extra, why):
    eager, module, x = copy.deepcopy(model), MutableModule(model), randn(3)
    with pytest.warns(kilnrt.FallbackWarning, match=why) as caught:
        assert_close([module(x, *extra) for _ in range(2)], [eager(x, *extra) for _ in range(2)])
    assert len(caught) == 1
    with pytest.raises(kilnrt.UnsupportedError, match=why):
        MutableModule(model, require_full_compilation=True)(x, *extra)


def test_what_always_changes_is_not_compiled_for_ever():
    module, x = MutableModule(Call(lambda x, gain: x * gain)), randn(3)
    with pytest.warns(kilnrt.FallbackWarning, match="Pass numbers that vary as tensors"):
        for step in range(10):
            check(module, x, step / 2, engines=min(step + 1, 8))
    module.compile()
    with pytest.warns(kilnrt.FallbackWarning, match="step changes between all calls"):
        for module.step in range(12):
            assert_close(module(x, 2.0), x * 2)


def test_a_bad_call_is_the_callers_error():
    module = MutableModule(Model())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        module(randn(2, 5))
    check(module, randn(2, 4), engines=1)

    module = MutableModule(nn.Embedding(3, 2).eval())
    module(torch.tensor([0, 1]))
    with pytest.raises(kilnrt.InputError):
        module(torch.tensor([0, 3]))
    assert len(module.compiled_modules) == 1


def test_saving_and_copying(tmp_path):
    module, x = MutableModule(Model()), randn(2, 4)
    module(x)
    module.linear.weight.data.neg_()
    MutableModule.save(module, tmp_path / "module.pkl")
    for other in MutableModule.load(tmp_path / "module.pkl"), copy.deepcopy(module):
        built = other.compiled_modules
        assert_close(other(x), module(x))
        other.linear.weight.data.mul_(2)
        check(other, x, engines=1)
        assert other.compiled_modules == built
        check(module, x, engines=1)


def test_a_compiled_module_has_the_plain_attributes_and_no_weight():
    model, x = Model(), randn(2, 4)
    fast = copy.deepcopy(kilnrt.compile(model, [x]).session())
    assert fast.scales == model.scales and fast.norm.eps == model.norm.eps
    assert not hasattr(fast, "table") and not hasattr(fast.linear, "weight") and not hasattr(fast, "twice")
    assert_close(fast(x, extra=None, gain=1.0), model(x))
    with pytest.raises(kilnrt.InputError, match="gain="):
        fast(x, gain=2.0)


# --- Errors, the log and progress


def branches_on_data(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("function", "shapes", "words"),
    [
        (branches_on_data, None, r"(?s)contents of a tensor.*test_mutable.py.*if x.sum\(\) > 0.*torch.cond"),
        (lambda x: x.view(3, 2), (({0: Dim("n")},),), r"(?s)given as dynamic: .*\bn\b.*Dim.AUTO"),
        (lambda x: io.StringIO(), None, "a result is a _io.StringIO"),
        (lambda x: x.numpy(), None, "outside PyTorch"),
        (lambda x: x[None] @ x[None], None, r"(?s)x\[None\] @ x\[None\].*runs on these inputs"),
    ],
)
def test_a_failed_export_takes_a_few_lines(function, shapes, words, capfd):
    with pytest.raises(kilnrt.ExportError, match=words) as caught:
        kilnrt.compile(Call(function), [randn(6)], dynamic_shapes=shapes)
    assert len(str(caught.value).splitlines()) <= 4 and caught.value.__suppress_context__
    assert isinstance(caught.value.original, Exception)
    assert capfd.readouterr().err == ""


def test_the_models_own_error_stays_its_own():
    def refuses(x):
        raise RuntimeError("mine")

    with pytest.raises(RuntimeError, match="^mine$"):
        kilnrt.compile(Call(refuses), [randn(6)])


def test_the_log(tmp_path):
    with kilnrt.dynamo.Debugger("info", logging_dir=tmp_path, save_layer_info=True):
        kilnrt.compile(Model(), [randn(2, 4)])
    log = (tmp_path / "kilnrt.log").read_text()
    assert all(words in log for words in ("exporting Model took", "building the engine", "plan of forward"))
    assert progress.logger.level == logging.NOTSET and not progress.logger.handlers


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setenv("TERM", "xterm")

    def slow(x):
        while is_terminal and "exporting" not in stream.getvalue():
            time.sleep(0.01)
        return x + 1

    kilnrt.compile(Call(slow), [randn(2)])
    assert stream.getvalue().endswith("\r\x1b[K") if is_terminal else stream.getvalue() == ""
