"""Which logit is chosen, and which top_k and top_p keep, against a sort in float64."""

import pytest
import torch

import kilnrt
from harness import Call, copies_on
from kilnrt.pytorch.generation.sampling import Greedy, Sample
from kilnrt.pytorch.generation.truncation import SMALL_TOP_K, TRUNCATIONS

VOCABULARY = 1300


def awkward_rows(dtype):
    x = torch.randn(8, VOCABULARY)
    rows = [
        3 * x[0],
        x[1].round(),  # ties, and zeros of both signs
        -x[2].abs() - 40,
        x[3].abs() + 300,
        x[4] * 2**-20,  # subnormal in float16
        x[5].masked_fill(x[6] < 2, -torch.inf),
        torch.zeros(VOCABULARY),
        x[7].index_fill(0, torch.tensor(VOCABULARY - 1), 9),
    ]
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_first_of_the_greatest_is_chosen_if_it_is_a_number(dtype, device):
    logits, broken = awkward_rows(dtype), torch.randn(4, VOCABULARY, dtype=dtype)
    logits[6, ::2] = -0.0
    broken[0, 700], broken[1, 5], broken[2, -1], broken[3] = torch.nan, -torch.nan, torch.inf, -torch.inf
    inputs = copies_on(device, [torch.cat([logits, broken])])
    chosen, copy = kilnrt.compile(Greedy().eval(), inputs, device=device)(*inputs)
    assert chosen.tolist() == copy.tolist() == [*logits.argmax(1).tolist(), -1, -1, -1, -1]


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", TRUNCATIONS)
def test_no_token_is_drawn_from_what_is_not_a_number(method, dtype, device):
    logits = torch.randn(5, VOCABULARY, dtype=dtype)
    logits[0, 700], logits[1, 5], logits[2, -1], logits[3] = torch.nan, -torch.nan, torch.inf, -torch.inf
    logits[4, 9] = 50
    settings = torch.ones(5), torch.full((5,), 20), torch.full((5,), 0.9), torch.arange(5)
    inputs = copies_on(device, [logits, *settings])
    chosen, _ = kilnrt.compile(Sample(TRUNCATIONS[method]).eval(), inputs, device=device)(*inputs)
    assert chosen.tolist() == [-1, -1, -1, -1, 9]


def draw_top_p(logits, temperature, top_k):
    """A top_p that rounding cannot carry over a token's edge, and the tokens that it keeps."""
    logits = logits.double()
    kept = logits[logits >= logits.topk(int(top_k)).values[-1]]
    values, counts = (each.flip(0) for each in kept.unique(return_counts=True))
    shares = (values / temperature + counts.log()).softmax(0)
    last = torch.multinomial(shares * (shares > 1e-4), 1)
    return shares[: last + 1].sum() - shares[last] / 2, logits >= values[last]


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("method", "least_k", "most_k"),
    [
        ("sample_top_k", 1, SMALL_TOP_K),
        ("sample_top_p", VOCABULARY, VOCABULARY),
        ("sample_any", 1, VOCABULARY),
    ],
)
def test_the_tokens_that_stay(method, least_k, most_k, dtype, device):
    fast = None
    for _ in range(10):
        logits = awkward_rows(dtype)
        temperature, top_k = torch.rand(8, 1) + 0.5, torch.randint(least_k, most_k + 1, (8, 1))
        top_p, want = map(torch.stack, zip(*map(draw_top_p, logits, temperature, top_k), strict=True))
        kth = logits.sort(descending=True).values.gather(1, top_k - 1)
        edges = [(1, logits >= kth), (0, logits == logits.amax(1, keepdim=True))]
        for share, right in [(top_p, want), *edges]:
            inputs = copies_on(device, [logits, temperature, top_k, torch.zeros(8, 1).add_(share)])
            fast = fast or kilnrt.compile(Call(TRUNCATIONS[method]), inputs, device=device)
            assert torch.equal(logits >= fast(*inputs).cpu(), right)
