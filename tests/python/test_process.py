"""KilnRT beside the rest of a Python program: signals, callbacks, warnings and torch's use of the GPU."""

import contextlib
import os
import pickle
import signal
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.while_loop import while_loop

import kilnrt
from harness import Call, assert_close, run_python
from kilnrt.core import hooks, session


@contextlib.contextmanager
def alarm(handler):
    earlier = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def counter():
    """An engine that counts as far as it is told to."""

    def count(limit):
        return while_loop(lambda n: n < limit, lambda n: (n + 1,), (torch.zeros_like(limit),))[0]

    return kilnrt.compile(Call(count), [torch.tensor(1)], require_full_compilation=True)


def test_ctrl_c_stops_a_call_that_would_never_end():
    fast = counter()
    for limit in (torch.tensor(2**62), torch.tensor(2**62), np.array(2**62)):
        with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler):
            fast(limit)
        assert fast(torch.tensor(3)) == 3


def test_a_signal_handler_cannot_call_into_the_work_that_it_interrupts():
    fast = counter()
    with pytest.raises(kilnrt.Error, match="signal handler"), alarm(lambda *_: fast(torch.tensor(1))):
        fast(torch.tensor(2**62))
    assert fast(torch.tensor(3)) == 3


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, MemoryError, ZeroDivisionError])
def test_an_exception_in_a_callback_arrives_as_itself(kind, monkeypatch):
    def fail(*_, **__):
        raise kind("from the callback")

    class FullFile:
        write = fail

    x = np.ones(3, "f4")
    fast = kilnrt.compile(Call(torch.neg), [torch.ones(3)])
    for owner, name, broken, work in [
        (np, "empty", fail, lambda: fast(x)),
        (session.io, "BytesIO", FullFile, lambda: pickle.dumps(fast)),
    ]:
        with pytest.raises(kind, match="from the callback"), monkeypatch.context() as patch:
            patch.setattr(owner, name, broken)
            work()
        assert_close(fast(x), -x)


def test_ctrl_c_in_a_converter_stops_the_build():
    library = torch.library.Library("test_process", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.clone, "CompositeExplicitAutograd")
    kilnrt.converter(torch.ops.test_process.same.default)(lambda net, x: signal.raise_signal(signal.SIGINT))
    earlier = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job starts by ignoring it
    with pytest.raises(KeyboardInterrupt):
        kilnrt.compile(Call(torch.ops.test_process.same), [torch.ones(3)])
    signal.signal(signal.SIGINT, earlier)


def test_a_daemon_thread_may_be_calling_at_exit(tmp_path):
    kilnrt.save(kilnrt.compile(Call(torch.neg), [torch.ones(3)]), tmp_path / "m.kiln")
    script = """
import threading, time, numpy, kilnrt
engine = kilnrt.load("m.kiln")
def serve():
    while True:
        engine(numpy.ones(3, "f4"))
for _ in range(4):
    threading.Thread(target=serve, daemon=True).start()
time.sleep(0.05)
"""
    run_python("-c", script, cwd=tmp_path, timeout=60)


def test_the_librarys_warnings_point_at_the_caller():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            hooks._warn(b"using the CPU")
    assert [(str(each.message), each.filename) for each in shown] == [("KilnRT: using the CPU", __file__)]


# --- On a GPU


def perceptron(width=256, hidden=256, most=64):
    model = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval().cuda()
    rows = kilnrt.Input(min_shape=(2, width), opt_shape=(8, width), max_shape=(most, width))
    return model, kilnrt.compile(model, [rows])


@pytest.mark.gpu
def test_calls_in_the_callers_cuda_graph():
    model, fast = perceptron()
    x, graph = torch.randn(256, 40, device="cuda").T, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # The first call of all, one at a new size, and a repeated one.
        y = fast(fast(fast(x)[:9])) + 1
    del fast
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(y, model(model(model(x)[:9])) + 1)


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="fills the GPU, so it runs only with -n 0")
@pytest.mark.parametrize("is_pinned", [False, True], ids=["released", "lent"])
def test_working_memory_comes_out_of_torchs_cache(is_pinned):
    if is_pinned and "expandable_segments:True" in os.environ.get("PYTORCH_ALLOC_CONF", ""):
        pytest.skip("an expandable segment gives back whatever part is free")
    model, fast = perceptron(64, 4096, 1 << 17)
    x = torch.randn(1 << 17, 64, device="cuda")
    want = model(x[:8])
    torch.cuda.empty_cache()
    try:
        torch.empty(torch.cuda.mem_get_info()[0] - (1 << 30), dtype=torch.uint8, device="cuda")
        # A block of which some part is in use cannot go back to the driver.
        pin = torch.empty(is_pinned << 26, dtype=torch.uint8, device="cuda")
        if not is_pinned:
            x = x.cpu().numpy()  # so that no result lands in the block either
        assert_close(fast(x)[:8], want)
        assert bool(hooks._loans) == is_pinned
        del fast, pin
        assert not hooks._loans
    finally:
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_cuda_means_torchs_current_device(tmp_path):
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        fast = kilnrt.compile(Call(torch.neg), [torch.ones(3)], device="cuda")
        kilnrt.save(fast, tmp_path / "m.kiln")
        assert fast.device == kilnrt.load(tmp_path / "m.kiln", "cuda").device == f"cuda:{last}"
