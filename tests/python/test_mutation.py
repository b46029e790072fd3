"""In-place operators, writes through views, changed inputs, and buffers that keep state."""

import re

import pytest
import torch
from torch import nn, randn, tensor
from torch.export import Dim

import kilnrt
from harness import Case, assert_close, assert_matches_eager, cases, copies_on, torch_device

VIEWS = {
    "slices": lambda x: x[1:, :, 1:4],
    "steps": lambda x: x[::2, 1, 1::3],
    "element": lambda x: x[2, -1, 3],
    "transposed": lambda x: x.transpose(0, 2)[1:],
    "reshaped": lambda x: x.reshape(6, -1)[2:5].t(),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "unfolded": lambda x: x.unfold(2, 2, 3),
    "strided": lambda x: x[1].as_strided((2, 3), (7, 2)),
    "chunk": lambda x: x.chunk(2, dim=2)[1],
    "unbound": lambda x: x.unbind(1)[2].unsqueeze(0).expand(1, -1, -1),
    "detached": lambda x: x.detach().to(x.dtype).contiguous()[0],
    "empty": lambda x: x[2:2],
    # Eager copies for these, so a write must not reach x.
    "reshape_copies": lambda x: x.transpose(0, 1).reshape(-1),
    "flatten_copies": lambda x: x[:, :, :3].flatten(1),
    "ravel_copies": lambda x: x[0, 0, ::2].ravel(),
    "contiguous_copies": lambda x: x[..., 1:].contiguous(),
    "to_copies": lambda x: x.to(x.dtype, copy=True),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_write_through_view(view, device):
    def model(x):
        results = []
        for base in (x, x * 2):
            before, other, part = base + 0, base[1:].permute(2, 0, 1), view(base)
            part.mul_(3).add_(torch.arange(part.numel(), device=x.device).view(part.shape))
            base.sub_(1)
            results += [before, other + 0, part + 0, base + 0]
        return results

    assert_matches_eager(model, randn(3, 4, 6), device=device)


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)
    return kept


def shift(x):
    x[1:] = x[:-1].clone()
    x[0].zero_()
    return x


def augmented(count, flags, half):
    count //= 2
    count <<= 1
    count %= 5
    flags &= count > 1
    half **= 2
    half += count
    return count.gt_(2), half.clamp_(max=4).sqrt_()


def into_out(x, y):
    torch.add(x, 1, out=y[0])
    return torch.sin(x, out=torch.empty(0, device=x.device))


def shape_in_place(x):
    y = x + 1
    view = y.view(3, 2)
    view.t_().unsqueeze_(0)[0, 1].fill_(7)
    return y, view


def assign(x, rows, columns, values):
    y, z = x.clone(), x.clone()
    x[rows, :, columns] = values
    y[:, rows] = 0.5
    z.index_put_((rows * 0,), values[0, :, None], accumulate=True)
    return y, z


def assign_masked(x, values):
    y, z = x.clone(), x.clone()
    y[:, x[0] > 0] = -1.0
    z[x[:, 0] > 0] = values
    x[x < 0] *= 2
    return y, z


def fill_tail(x, y):
    x[:, -y.shape[1] :] = y
    x[-1, 0] = y.shape[1]


def write_to_selection(x):
    rows = x[x[:, 0] > 0].t().contiguous()
    rows.reshape(-1).mul_(2)
    rows.t().reshape(-1).mul_(3)
    return rows


def bits(x):
    y = x + 1
    y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return y


SIGNS = tensor([[1.0, -2, 3], [-1, 2, 3], [4, 5, -6]])


@cases(
    Case("swap", swap, randn(5), randn(5)),
    Case("shift", shift, randn(70, 3)),
    Case("augmented", augmented, tensor([7, -9, 30]), tensor([True, True, False]), randn(3).half()),
    Case("out", into_out, randn(3), randn(2, 3)),
    Case("shape_in_place", shape_in_place, randn(2, 3)),
    Case("indices", assign, randn(3, 4, 5), tensor([2, 0]), tensor([-1, 1]), randn(2, 4)),
    Case("masks", assign_masked, SIGNS, randn(2, 3), more=[(SIGNS.flip(1), randn(2, 3))]),
    Case("size_from_data", write_to_selection, SIGNS),
    Case("bits", bits, randn(6)),
    Case(
        "dynamic",
        fill_tail,
        randn(2, 9),
        randn(2, 3),
        dynamic=(None, {1: Dim("n", min=1, max=8)}),
        more=[(randn(2, 9), randn(2, n)) for n in (1, 8)],
    ),
)
def test_mutation(case, device):
    case.check(device)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("tied", self.total)
        self.register_buffer("calls", tensor(0), persistent=False)
        self.register_buffer("history", torch.zeros(2, 4, 3))
        self.norm = nn.BatchNorm1d(3)

    def train(self, mode=True):
        return self

    def _apply(self, move):
        super()._apply(move)
        self.tied = self.total  # moving a module unties its buffers
        return self

    def forward(self, x):
        before = self.total * 1
        self.total += x.sum(0)
        self.history.index_copy_(1, self.calls[None], x[:, None])
        self.calls += 1
        return before, self.tied * 1, self.history.sum(0), self.norm(x), self.norm.running_var * 1


def test_buffers_keep_their_state(device):
    assert_matches_eager(Counter(), randn(2, 3), device=device, more=[(randn(2, 3),) for _ in range(3)])


def test_functionalized_updates(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(3))

        def forward(self, x):
            self.total[1:] += x[0, 1:]
            x[:, 0] = self.total.sum()
            return x * self.total

    x = randn(2, 3)
    program = torch.export.export(Model().to(torch_device(device)), (copies_on(device, x),))
    compiled, eager = kilnrt.compile(program.run_decompositions({}), device=device), Model()
    for _ in range(2):
        ours, theirs = copies_on(device, x), x.clone()
        assert_close((compiled(ours), ours), (eager(theirs), theirs))


def test_buffers_that_overlap_are_refused(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(4, device=torch_device(device)))
            self.register_buffer("part", self.whole[2:])

        def forward(self, x):
            return self.whole.add_(x) + self.part.sum()

    with pytest.raises(kilnrt.UnsupportedError, match="whole, which shares part of its memory"):
        kilnrt.compile(Model(), copies_on(device, [randn(4)]), device=device, require_full_compilation=True)


def test_static_cache_is_updated_in_place(device):
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    config = LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    model = LlamaForCausalLM(config).eval().to(torch_device(device))
    model.generation_config.update(cache_implementation="static")
    eager = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=4096, device=model.device)

    def step(position):
        return copies_on(
            device, {"input_ids": tensor([[position + 7]]), "cache_position": tensor([position])}
        )

    compiled = kilnrt.compile(eager, kwarg_inputs=step(0), device=device, require_full_compilation=True)
    for position in range(3):
        assert_close(compiled(**step(position)), eager(**step(position)))
    # Only the keys and the values have a buffer of the cache's size, and no kernel goes through them whole.
    plan = compiled.describe("plan")
    assert re.findall(r"^b\d+: (\w+) float32\[1, 2, 4096, 8\]", plan, re.M) == ["state", "state"]
    assert not re.search(r"kernel .*<(4096 .*|32768|65536)", plan)
