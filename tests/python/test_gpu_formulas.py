"""Elementwise work on the scores stays inside the tensor-core attention kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kilnrt
from harness import Call, copies_on

pytestmark = [pytest.mark.emulated, pytest.mark.filterwarnings("ignore:flex_attention called without")]
F16, BF16 = torch.float16, torch.bfloat16
BOUND = {F16: 1.5e-3, BF16: 1.2e-2}

# Each takes a table of [heads, queries + keys].
SCORE_MODS = {
    "alibi": lambda table: lambda s, b, h, i, j: s + (j - i) * table[h, h].abs() / 16,
    "softcap": lambda table: lambda s, b, h, i, j: 2 * (s / 2).tanh(),
    "relative": lambda table: lambda s, b, h, i, j: s + table[h, i - j],
    "by_key": lambda table: lambda s, b, h, i, j: s * table[h, j].sigmoid() + table[b, i],
    "undefined_if_hidden": lambda table: lambda s, b, h, i, j: s - (i + 1.0 - j).log(),
    "hides_by_score": lambda table: lambda s, b, h, i, j: torch.where(s < 1e4, s.abs(), -math.inf),
}
MASK_MODS = {
    "none": None,
    "causal": lambda b, h, i, j: i >= j,
    "band": lambda b, h, i, j: (i - j >= 70) & (i - j < 200),  # the first queries see nothing
}


@pytest.fixture
def use(device, prefer, monkeypatch):
    def choose(kind):
        if device == "cuda":
            prefer(kind)

    if device == "cpu":
        pytest.skip("the CPU has other kernels")
    if device == "cuda-emulated":
        monkeypatch.setenv("KILNRT_CUDA_ARCHITECTURE", "89")
    return choose


def check(function, device, dtype, example, dynamic=None, more=()):
    """Also that no step stores a number for each query and key."""
    calls = [[x.to(dtype) if x.is_floating_point() else x for x in call] for call in (example, *more)]
    program = torch.export.export(Call(function), tuple(copies_on(device, calls[0])), dynamic_shapes=dynamic)
    fast = kilnrt.compile(program, device=device, require_full_compilation=True)
    kinds = [step.kind for step in fast.steps]
    assert kinds.count("attention") == 1
    assert "matmul" not in kinds
    assert f"{example[0].shape[2]}, {example[1].shape[2]}]" not in fast.describe("plan")
    for call in calls:
        got = fast(*copies_on(device, call)).cpu()
        want = function(*(x.double() if x.is_floating_point() else x for x in call))
        assert (got - want).norm() <= BOUND[dtype] * want.norm()


def operands(queries, keys, head_dim=16):
    k, v = torch.randn(2, 1, 1, keys, head_dim)
    return torch.randn(1, 2, queries, head_dim), k, v, torch.randn(2, queries + keys)


def flex(score_mod, mask_mod):
    def attend(q, k, v, table):
        sizes = q.shape[2], k.shape[2]
        mask = MASK_MODS[mask_mod] and create_block_mask(MASK_MODS[mask_mod], None, None, *sizes, q.device)
        return flex_attention(q, k, v, SCORE_MODS[score_mod](table.float()), mask, enable_gqa=True)

    return attend


@pytest.mark.parametrize(
    ("kind", "score_mod", "mask_mod", "queries", "keys", "dtype"),
    [
        ("pipeline 128x128", "alibi", "band", 700, 704, F16),
        ("pipeline 192x64", "softcap", "causal", 530, 515, BF16),
        ("pipeline 128x128", "by_key", "band", 600, 577, F16),
        ("pipeline 128x96", "relative", "none", 70, 101, F16),
        ("1 warpgroups of 64", "undefined_if_hidden", "causal", 90, 75, F16),
        ("2x2 warps of 64", "hides_by_score", "none", 40, 33, BF16),
        ("for few queries", "by_key", "none", 1, 2001, F16),
        ("for few queries", "relative", "causal", 5, 600, F16),
    ],
    ids=str,
)
def test_flex_attention(use, device, kind, score_mod, mask_mod, queries, keys, dtype):
    use(kind)
    check(flex(score_mod, mask_mod), device, dtype, operands(queries, keys))


def test_capped_scores_that_a_model_spells_out(use, device):
    def attend(q, k, v, shown):
        scores = ((q @ k.mT).float() / 8).tanh() * 2
        return scores.masked_fill(~shown, -math.inf).softmax(-1).to(v.dtype) @ v

    def call(length):
        return *torch.randn(3, 1, 2, length, 16), torch.arange(length) % 3 != 1

    use("attention")
    length = Dim("length", max=2048)
    dynamic = ((*[{2: length}] * 3, {0: length}),)
    check(attend, device, F16, call(50), dynamic, [call(7), call(131)])


def test_a_hidden_nan_still_spoils_attention_with_a_float32_mask(use, device):
    def attend(q, k, v, table):
        rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        bias = torch.where(rows[:, None] >= columns, table[0, : k.shape[2]].float(), -math.inf)
        return F.scaled_dot_product_attention(q, k, v, bias.to(torch.promote_types(q.dtype, bias.dtype)))

    use("attention")
    q, k, v, table = operands(40, 50)
    example = q[:, :1], k, v, table
    check(attend, device, F16, example)
    k[0, 0, 45, 3] = math.nan
    spoilt = copies_on(device, [x.half() for x in example])
    assert kilnrt.compile(Call(attend), spoilt, device=device)(*spoilt).isnan().all()


def test_a_lookup_beyond_its_table_is_reported(use, device):
    use("attention")
    q, k, v, table = copies_on(device, [x.half() for x in operands(20, 30)])
    example = q, k, v, table[:, :25].contiguous()
    fast = kilnrt.compile(Call(flex("relative", "none")), example, device=device)
    with pytest.raises(kilnrt.InputError, match="out of range"):
        fast(*example)
        fast.synchronize()
