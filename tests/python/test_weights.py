"""An engine keeps its weights only as kernels read them, and gives them back for saving and refitting."""

import copy
import ctypes
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import kilnrt
from harness import assert_close, assert_matches_eager, run_python, torch_device


class Forms(nn.Module):
    """Has a weight for each way of holding one: plain, packed, joined, reordered, sliced and folded away."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(37, 24), nn.Linear(24, 37, bias=False)
        self.head.weight = self.table.weight
        self.q, self.k = nn.Linear(24, 70), nn.Linear(24, 70, bias=False)
        self.columns = nn.Parameter(torch.randn(24, 19) / 5)
        self.strided = nn.Parameter(torch.randn(48, 24).t()[:, ::2] / 5)
        self.halves = nn.Parameter(torch.randn(24, 40) / 5)
        self.patched = nn.Parameter(torch.randn(4, 24))
        self.convolution, self.before_norm = nn.Conv1d(24, 32, 3), nn.Conv1d(24, 32, 1)
        self.norm = nn.BatchNorm1d(32)
        self.norm.running_var.uniform_(1, 2)
        self.register_buffer("rows", torch.tensor([2]))
        self.register_buffer("nothing", torch.empty(0, 24))

    def forward(self, ids):
        x = self.table(ids)
        return (
            self.head(x),
            self.q(x) @ self.k(x).t(),
            (x + 1) @ self.columns,
            (x + 2) @ self.strided,
            (x + 3) @ self.halves[:, 20:],
            torch.cat([x, self.nothing]) * self.patched.index_fill(0, self.rows, 1),
            self.convolution(x.t()[None]),
            self.norm(self.before_norm(x.t()[None])),
        )


def scramble(model):
    for weight in model.parameters():
        weight.normal_(0, 0.2)


@pytest.mark.emulated
def test_weights_are_read_back_for_saving_and_refitting(device, tmp_path):
    place = torch_device(device)
    model, ids = Forms().to(place).eval(), torch.tensor([3, 36, 0, 7], device=place)
    fast, twin = kilnrt.compile(model, [ids], device=device), copy.deepcopy(model)
    scramble(model)
    assert_close(fast(ids), twin(ids))

    # What is joined or folded with these has to be made again, from weights that the engine reads back.
    names = "k.weight", "norm.weight", "strided", "rows"
    model.rows.fill_(1)
    changed = {name: model.state_dict()[name] for name in names}
    kilnrt.refit(fast, changed)
    twin.load_state_dict(changed, strict=False)
    scramble(model)
    assert_close(fast(ids), twin(ids))

    kilnrt.save(fast, tmp_path / "forms.kiln")
    assert_close(kilnrt.load(tmp_path / "forms.kiln", device=device)(ids), twin(ids))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_weights_are_stored_narrow_and_refitted_wide(device, dtype, tmp_path):
    model = nn.Sequential(nn.Linear(128, 250), nn.ReLU(), nn.Linear(250, 128)).to(torch_device(device)).eval()
    x = torch.randn(3, 128, device=torch_device(device))
    fast = kilnrt.compile(model, [x], device=device, precision=dtype)
    assert fast.info["memory"]["weights"] == sum(2 * weight.numel() for weight in model.parameters())
    kilnrt.save(fast, tmp_path / "narrow.kiln")
    if device == "cpu":  # a GPU's file has kernels too
        assert (tmp_path / "narrow.kiln").stat().st_size < 1.1 * fast.info["memory"]["weights"]
    loaded = kilnrt.load(tmp_path / "narrow.kiln", device=device)
    assert torch.equal(loaded(x), fast(x))

    scramble(model)
    kilnrt.refit(loaded, model.state_dict())
    assert torch.equal(loaded(x), kilnrt.compile(model, [x], device=device, precision=dtype)(x))
    assert_close(loaded(x).to(dtype), model.to(dtype)(x.to(dtype)))


def test_a_weight_that_is_also_read_in_full_stays_wide(device):
    class Both(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight.t().exp()

    model, x = Both(8, 8).to(torch_device(device)).eval(), torch.randn(2, 8, device=torch_device(device))
    assert_close(kilnrt.compile(model, [x], device=device, precision="bfloat16")(x)[1], model(x)[1])


class Tied(nn.Module):
    """Its table is large enough that the CPU looks rows up in the copy that it packs for the product."""

    def __init__(self, rows, width=66):
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, width) / 5)
        self.eval()

    def forward(self, ids):
        x = nn.functional.embedding(ids, self.table)
        return x, x[-3:] @ self.table.t()


# The last panel is whole, narrower, or narrower and padded, whatever the instruction set.
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(8192, torch.float32), (8193, torch.float32), (8237, torch.float16), (8211, torch.bfloat16)],
)
def test_every_row_of_a_tied_table_is_looked_up(rows, dtype, tmp_path):
    model, ids = Tied(rows).to(dtype), torch.randperm(rows)

    def check(fast):
        for some in (ids, torch.arange(rows - 70, rows), ids[:4]):
            assert torch.equal(fast(some)[0], model(some)[0])
            assert_close(fast(some), model(some))

    fast = assert_matches_eager(model, ids[:9], device="cpu", dynamic=[{0: torch.export.Dim("n", min=4)}])
    for bad in (rows, -1):
        with pytest.raises(kilnrt.InputError, match="out of range"):
            fast(torch.tensor([0, 1, bad, 2]))
    check(fast)
    kilnrt.save(fast, tmp_path / "tied.kiln")
    loaded = kilnrt.load(tmp_path / "tied.kiln", device="cpu")
    check(loaded)
    scramble(model)
    kilnrt.refit(loaded, {"function.table": model.table})
    check(loaded)


class Lookups(Tied):
    """Looks up in an epilogue, in a reduction, under a mask, by column and across rows."""

    def forward(self, ids):
        x, table = self.table[ids], self.table
        return (
            x @ table.t(),
            x.t() @ x.cos() + table[ids[:66]],
            nn.functional.layer_norm(table[ids.flip(0)], [66]),
            nn.functional.pad(table[ids - 1][:, 3::2], (2, 1, 1, 2)),
            table[-80:, ids % 66],
            table.flatten()[ids * 66 + ids % 66],
            table.view(-1, 11)[ids * 6 + 5],
        )


class AlsoWhole(Tied):
    def forward(self, ids):
        return super().forward(ids), self.table * ids[0]


class InBranch(Tied):
    def forward(self, ids):
        branches = (lambda i: self.table[i], lambda i: -self.table[i])
        return super().forward(ids), torch.cond(ids[0] > 5, *branches, (ids,))


@pytest.mark.parametrize("kind", [Lookups, AlsoWhole, InBranch])
def test_a_tied_table_has_other_readers(kind):
    assert_matches_eager(kind(4099), torch.arange(4098, 4000, -1), device="cpu", more=[(torch.arange(98),)])


def memory(field="VmRSS:"):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024


def tied(dtype):
    return Tied(32771, 2048 // dtype.itemsize).to(dtype), torch.arange(8)


def normed_filters(dtype):
    """The 3x3 filters are large, and meet enough pixels, for Winograd's method."""
    layers = [(nn.Conv2d(256, 256, k, padding=k // 2), nn.BatchNorm2d(256), nn.ReLU()) for k in [3, 1] * 40]
    return nn.Sequential(*sum(layers, ())).to(dtype).eval(), torch.randn(1, 256, 8, 8, dtype=dtype)


@torch.no_grad()
def resident_memory(make, dtype):
    """After a call, at the peak of a refit and after it, as multiples of the weights."""
    model, x = make(dtype)
    size = sum(weight.nbytes for weight in model.parameters())
    program = torch.export.export(model, (x,))
    kilnrt.compile(program, device="cpu")(x)  # what a first build loads does not count
    want, before = model(x), memory()
    fast = kilnrt.compile(program, device="cpu")
    assert_close(fast(x), want)
    called = memory()

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    kilnrt.refit(fast, model.state_dict())
    peak = memory("VmHWM:")
    assert_close(fast(x), want)
    return [(each - before) / size for each in (called, peak, memory())]


@pytest.mark.parametrize(
    ("make", "dtype"), [("tied", torch.float32), ("tied", torch.bfloat16), ("normed_filters", torch.float32)]
)
def test_resident_memory_is_that_of_the_weights(make, dtype):
    """In a new process: this one may grow by itself, as Linux fills heap that NumPy wanted huge pages for."""
    script = f"from test_weights import *; torch.manual_seed(0); print(*resident_memory({make}, {dtype}))"
    called, peak, refitted = map(float, run_python("-c", script, cwd=Path(__file__).parent).split())
    assert called < 1.15
    assert peak < 2.2
    assert refitted < 1.15
