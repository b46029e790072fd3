"""Which models a server may batch: those whose rows eager PyTorch keeps apart."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch.export import Dim

import kilnrt
from harness import Call, Case, assert_close, cases

TABLE = randn(16, 4)
BERT = transformers.BertConfig(
    vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = transformers.BertModel(BERT)

    def forward(self, ids, mask):
        return self.bert(input_ids=ids, attention_mask=mask).pooler_output


def rows(x):
    return torch.arange(x.shape[0])


def summary_of(case, folder, batch=None, **settings):
    sizes = {0: batch or Dim("batch", max=8)} | case.options.get("axes", {})
    model = Call(case.model)
    compiled = kilnrt.compile(model, case.example, dynamic_shapes=((sizes,) * len(case.example),))
    return model, kilnrt.save_triton(compiled, folder, **settings)


@cases(
    Case(
        "vision",
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2)),
        randn(4, 2, 6, 6),
    ),
    Case(
        "bert",
        Text(),
        torch.randint(9, (4, 5)),
        torch.ones(4, 5).long().tril(1),
        axes={1: Dim("length", max=20)},
    ),
    Case(
        "length_first",
        lambda x: (x.transpose(0, 1).flatten(0, 1) @ TABLE.T + 1).view(3, -1, 16).sum(0),
        randn(4, 3, 4),
    ),
    Case("own_row", lambda x: x[rows(x), x.argmax(1)], randn(4, 3)),
    Case(
        "along_rows",
        lambda x: F.pad(x.cumsum(1).sort()[0].softmax(1), (1, 0)).scatter(1, x.argsort(), x),
        randn(4, 3),
    ),
    Case(
        "class_token", lambda x: torch.cat([TABLE.expand(x.shape[0], -1, -1), x], 1)[:, ::2], randn(4, 3, 4)
    ),
)
def test_independent_rows_are_batched(case, tmp_path):
    model, summary = summary_of(case, tmp_path)
    assert (summary["max_batch_size"], summary["unbatched_because"]) == (8, None)
    alone = [model(*row) for row in zip(*(x.split(1) for x in case.example), strict=True)]
    assert_close(torch.cat(alone), model(*case.example))


@cases(
    Case("mean", lambda x: x - x.mean(0), randn(4, 3)),
    Case("softmax", lambda x: x.softmax(0), randn(4, 3)),
    Case("scan", lambda x: x.cumsum(0), randn(4, 3)),
    Case("sort", lambda x: x.sort(0)[0], randn(4, 3)),
    Case("flip", lambda x: x.flip(0), randn(4, 3)),
    Case("roll", lambda x: x.roll(1, 0), randn(4, 3)),
    Case("shift", lambda x: F.pad(x, (0, 0, 1, -1)), randn(4, 3)),
    Case("first_row", lambda x: x + x[0], randn(4, 3)),
    Case("size", lambda x: x * x.shape[0], randn(4, 3)),
    Case("position", lambda x: x + rows(x)[:, None], randn(4, 3)),
    Case("row_numbers", rows, randn(4, 3)),
    Case("table_by_position", lambda x: x + TABLE[: x.shape[0]], randn(4, 4)),
    Case("table_by_row", lambda x: x + TABLE[rows(x)], randn(4, 4)),
    Case("another_row", lambda x: x[rows(x) * 0], randn(4, 3)),
    Case("scrambled", lambda x: x.t().contiguous().flatten().view(-1, 3), randn(4, 3)),
    Case("interleaved", lambda x: (x.flatten() + x.t().flatten()).view(-1, 3), randn(4, 3)),
    Case("gram", lambda x: x @ x.t() @ x, randn(4, 3)),
    Case("attention", lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0], randn(4, 8)),
    Case("pool", lambda x: F.avg_pool2d(x[None], 3, 1, 1)[0], randn(4, 3)),
    Case("convolution", lambda x: F.conv1d(x.t(), torch.ones(3, 3, 3), padding=1).t(), randn(4, 3)),
    Case("batch_statistics", lambda x: F.layer_norm(x, x.shape), randn(4, 3)),
    Case(
        "branch", lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), torch.tensor([9.0, -1, 1, 1])
    ),
)
def test_rows_that_meet_are_not(case, tmp_path):
    model, summary = summary_of(case, tmp_path, Dim.DYNAMIC)
    assert summary["max_batch_size"] == 0
    assert " row" in summary["unbatched_because"]
    assert "dynamic_batching" not in (tmp_path / "config.pbtxt").read_text()
    (x,) = case.example
    assert not torch.allclose(torch.cat([model(row) for row in x.split(1)]), model(x))


def test_axes_that_tracing_kept_apart(tmp_path):
    def largest(function):
        shapes = [kilnrt.Input(min_shape=(1, 3), max_shape=(most, 3)) for most in (8, 6)]
        return kilnrt.save_triton(kilnrt.compile(Call(function), shapes), tmp_path)["max_batch_size"]

    assert largest(lambda x, mask: x * mask[rows(x)]) == 6
    assert largest(lambda queries, keys: queries @ keys.T) == 0
    assert largest(lambda x, y: x * y.shape[0]) == 0
    assert largest(lambda x, y: (x.sin(), y.cos())) == 0


def test_the_size_of_a_batch(tmp_path):
    plain, even = Case("", torch.sin, randn(4)), Case("", lambda x: x + 1 if x.shape[0] % 2 else x, randn(4))
    for case, batch, limit, size, cause in [
        (plain, Dim("batch"), None, 256, ""),
        (plain, None, 3, 3, ""),
        (plain, None, 99, 8, ""),
        (plain, None, 0, 0, "max_batch_size is 0"),
        (plain, Dim("batch", min=3), None, 0, "no batch smaller than 3"),
        (plain, Dim.STATIC, None, 0, "a dynamic axis"),
        (even, Dim.AUTO, None, 0, "every size of batch"),
        (Case("", torch.sum, randn(4)), None, None, 0, "aten.sum"),
    ]:
        _, summary = summary_of(case, tmp_path, batch, max_batch_size=limit)
        assert summary["max_batch_size"] == size
        assert cause in (summary["unbatched_because"] or "")
    with pytest.raises(kilnrt.InputError, match="cannot be batched: aten.cumsum.default at"):
        summary_of(Case("", lambda x: x.cumsum(0), randn(4)), tmp_path, max_batch_size=4)
