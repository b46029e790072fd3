"""Chooses the devices and the tests to run. docs/install.md describes the options."""

import os
import random
import re

import pytest
import torch

pytest.register_assert_rewrite("harness")


def allow_tf32(is_allowed):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed


def pytest_configure():
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    if workers > 1:
        threads = max(1, len(os.sched_getaffinity(0)) // workers)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
        torch.set_num_threads(threads)
    allow_tf32(False)
    # Where this package is installed, tracing an einsum fixes its sizes.
    torch.backends.opt_einsum.enabled = False


def pytest_ignore_collect(collection_path, config):
    # These have only the CPU's tests, so a run on another device can do without their packages.
    if collection_path.stem in ("test_onnx", "test_targets", "test_triton"):
        return "cpu" not in (config.getoption("device") or ["cpu"]) or None
    return None


def pytest_collectstart():
    # Tables draw their tensors on import: give a file the same ones whatever was collected before it.
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    devices = ["cpu", "cuda"]
    marker = metafunc.definition.get_closest_marker
    if marker("emulated") or (metafunc.config.getoption("device") and not marker("heavy")):
        devices.append("cuda-emulated")
    metafunc.parametrize("device", devices, indirect=True)


def device_of(item):
    """A test that takes no device counts as one of the CPU's, unless it is marked gpu."""
    if "device" in getattr(item, "fixturenames", ()):
        return item.callspec.params["device"]
    return "cuda" if item.get_closest_marker("gpu") else "cpu"


def is_slow(item):
    on_gpu = item.get_closest_marker("slow_on_gpu")
    return item.get_closest_marker("slow") or (on_gpu and all(on_gpu.args) and device_of(item) == "cuda")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    devices = config.getoption("device")
    kept = [item for item in items if not devices or device_of(item) in devices]
    kept = [item for item in kept if device_of(item) == "cuda" or not item.get_closest_marker("gpu")]
    if not config.getoption("slow"):
        kept = [item for item in kept if not is_slow(item)]
    if (count := config.getoption("sample")) is not None:
        # By a hash of the name, so that adding tests leaves most of the sample as it was.
        chosen = set(sorted(kept, key=lambda item: random.Random(item.nodeid).random())[:count])
        kept = [item for item in kept if item in chosen]
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_runtest_setup(item):
    if device_of(item) == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def device(request):
    """The name that kilnrt takes. harness.torch_device gives the place for its tensors."""
    return request.param


HOPPERS_KERNELS = (
    "wgmma|single|shared|ping-pong|finishers|split|sliding|direct|keeping|in terms|warpgroups|pipeline"
)


def has_hoppers_kernels():
    return torch.cuda.get_device_capability() == (9, 0) and not os.environ.get("KILNRT_CUDA_ARCHITECTURE")


@pytest.fixture
def prefer(monkeypatch, capfd):
    """Makes steps take the candidate with this text in its name, and checks that one did."""

    chosen = []

    def choose(text):
        if re.search(HOPPERS_KERNELS, text) and not has_hoppers_kernels():
            pytest.skip("only Hopper has this kernel")
        chosen.append(text)
        monkeypatch.setenv("KILNRT_PREFER", text)
        monkeypatch.setenv("KILNRT_LOG_TUNING", "1")

    allow_tf32(True)
    yield choose
    assert not chosen or "| preferred" in capfd.readouterr().err


@pytest.fixture
def watch_for_tuning(monkeypatch, tmp_path, capfd):
    """From the call of this on, there is no disk cache, and compiling or tuning fails the test."""
    sources = tmp_path / "sources"
    sources.mkdir()

    def start():
        monkeypatch.delenv("KILNRT_PREFER", raising=False)
        monkeypatch.setenv("KILNRT_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setenv("KILNRT_SOURCE_DIR", str(sources))
        monkeypatch.setenv("KILNRT_LOG_TUNING", "1")
        capfd.readouterr()

    yield start
    assert not list(sources.iterdir())
    assert capfd.readouterr().err == ""


@pytest.fixture(autouse=True)
def tf32_ends_with_its_test():
    """Float32 must be float32 for the comparisons with eager to be tight.

    A test just assigns PyTorch's flags: monkeypatch would undo that by deleting them, which PyTorch refuses.
    """
    yield
    allow_tf32(False)


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
