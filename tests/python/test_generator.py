"""Requests, sampling and deployment, on one tiny Llama."""

import collections
import functools
import json
import pickle
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import kilnrt
from harness import PROGRAM, run_python
from tiny_generators import expected, prompts_of, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.slow_on_gpu]

VOCABULARY = 2100  # several blocks of each kind that sampling cuts it into
POISON = 2099  # its embedding is NaN, so it is also the stop token


@functools.cache
def built(device):
    model = tiny("llama", device, vocab_size=VOCABULARY, num_hidden_layers=2, eos_token_id=POISON)
    model.get_input_embeddings().weight[POISON] = torch.nan
    llm = kilnrt.compile_generator(
        model, max_length=96, max_batch=6, cache_tokens=192, chunk_size=24, device=device
    )
    return model, llm.engine


@pytest.fixture
def model(device):
    return built(device)[0]


@pytest.fixture
def llm(device):
    return kilnrt.Generator(built(device)[1])


def is_idle(llm):
    status = llm.status()
    return (status["running"], status["waiting"], status["free_pages"]) == (0, 0, status["pages"])


def test_more_requests_than_the_cache_holds_take_turns(model, llm):
    prompts = prompts_of(1, 70, 16, 33, 2, 48, 17, 64, 5)
    want = [expected(model, prompt, 20) for prompt in prompts]
    streams = [llm.stream(prompt, max_new_tokens=20) for prompt in prompts]
    first = next(streams[0])
    assert llm.status()["running"] == 3
    assert [list(stream) for stream in reversed(streams)] == [*want[:0:-1], want[0][1:]]
    assert first == want[0][0]
    assert llm.generate(prompts, max_new_tokens=20) == want
    assert is_idle(llm)


def test_threads_share_steps(model, llm):
    prompts = prompts_of(*range(1, 13))
    streams = [llm.stream(prompt, max_new_tokens=20) for prompt in prompts]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(list, streams)) == [expected(model, prompt, 20) for prompt in prompts]
    assert llm.status()["steps"] < 60


def test_a_long_prompt_does_not_stall_a_stream(llm):
    running = llm.stream([5], max_new_tokens=4, stop_tokens=[])
    next(running)
    late = llm.stream(prompts_of(90)[0], max_new_tokens=1)
    next(running), next(running)
    assert llm.status()["computed_tokens"] < 90
    assert len(list(late)) == 1


def test_a_shared_prefix_is_computed_once(model, llm):
    prefix, *endings = prompts_of(48, 3, 9)
    prompts = [prefix + ending for ending in endings] + [prefix, [7, *prefix]]
    reused = []
    for prompt in prompts:
        assert llm.generate([prompt], max_new_tokens=5) == [expected(model, prompt, 5)]
        reused.append(llm.status()["reused_tokens"])
    assert reused == [0, 48, 80, 80]


def test_where_a_request_ends(model, llm):
    short, long = prompts_of(4, 90)
    want = expected(model, short, 12)
    assert llm.generate([short], 12, stop_tokens=[want[5]]) == [want[: want.index(want[5]) + 1]]
    assert llm.generate([long], 2**62) == [expected(model, long, 6)]
    assert llm.generate([np.array(short), torch.tensor(short)], 0) == [[], []]
    assert llm.generate([]) == []


def test_an_abandoned_stream_frees_its_pages(llm):
    dropped, closed, unread = (llm.stream(prompt, max_new_tokens=30) for prompt in prompts_of(20, 9, 3))
    next(dropped), next(closed)
    assert llm.status()["running"] == 3
    closed.close()
    del dropped, unread
    assert is_idle(llm)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([1] * 96, {}, "has 96 tokens, but max_length=96"),
        ([1, VOCABULARY], {}, "has the token 2100"),
        ([-1], {}, "has the token -1"),
        ([2**64 + 1], {}, "out of range"),
        ([], {}, "empty"),
        ([1.0], {}, "must be an integer"),
        ("text", {}, "a list of token ids"),
        (np.ones(3), {}, "takes token ids"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": -1}, "top_k"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"stop_tokens": [VOCABULARY]}, "stop_tokens"),
    ],
)
def test_a_bad_request_fails_alone(llm, prompt, settings, message):
    want = llm.generate([[3, 4]], 4)[0]
    running = llm.stream([3, 4], 4)
    first = next(running)
    with pytest.raises(kilnrt.InputError, match=message):
        llm.stream(prompt, **settings)
    with pytest.raises(kilnrt.InputError, match=f"prompt {0 if settings else 1}: .*{message}"):
        llm.generate([[5], prompt], **settings)
    assert [first, *running] == want
    assert is_idle(llm)


def test_nan_fails_its_own_request_and_spoils_no_other(model, llm):
    prompts = prompts_of(3, 20, 40)
    beside, poisoned = llm.stream(prompts[0], 6), llm.stream([POISON] * 15, 6)
    with pytest.raises(kilnrt.Error, match="NaN"):
        next(poisoned)
    want = [expected(model, prompt, 6) for prompt in prompts]
    assert list(beside) == want[0]
    assert llm.generate(prompts, 6) == want


SAMPLING = [
    {"temperature": 0.5},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 2.0, "top_k": 20, "top_p": 0.5},
    {"temperature": 0.8, "top_k": 100, "top_p": 0.4},
    {"temperature": 0.6, "top_p": 0.3},
]


@pytest.mark.parametrize("settings", SAMPLING, ids=str)
def test_draws_follow_transformers_distribution(model, llm, settings):
    ids, count = torch.tensor([[3, 4]], device=model.device), 600
    config = transformers.GenerationConfig(do_sample=True, **{"top_k": 0} | settings)
    made = model.generate(ids, config, max_new_tokens=1, output_scores=True, return_dict_in_generate=True)
    chances = made.scores[0][0].softmax(0).cpu()
    streams = [llm.stream([3, 4], 1, seed=seed, **settings) for seed in range(count)]
    drawn = collections.Counter(token for stream in streams for token in stream)
    shares = torch.tensor([drawn[token] / count for token in range(VOCABULARY)])
    assert not shares[chances == 0].any()
    assert shares[chances > 0.02].all()
    # The Kolmogorov-Smirnov test, at one in a thousand.
    assert (shares - chances)[chances.argsort()].cumsum(0).abs().max() < 1.95 / count**0.5


def test_a_seed_repeats_its_tokens_whatever_else_is_in_the_batch(model, llm):
    requests = list(zip(prompts_of(3, 9, 1, 14, 6, 2), [*SAMPLING, {}], strict=True))

    def streams(seed):
        return (llm.stream(prompt, 12, seed=seed, **settings) for prompt, settings in requests)

    alone = [list(stream) for stream in streams(7)]
    assert [list(stream) for stream in list(streams(7))] == alone
    assert alone[-1] == expected(model, requests[-1][0], 12)
    for other in (8, None):
        assert [list(s) == tokens for s, tokens in zip(streams(other), alone, strict=True)] == [False] * 5 + [
            True
        ]
    for narrowest in ({"top_k": 1}, {"top_p": 0}):
        assert llm.generate([requests[-1][0]], 12, temperature=5, **narrowest) == alone[-1:]
    # Either leaves only the noise, which must not overflow.
    hot, hottest = (llm.generate([[1]], 12, temperature=each, seed=7) for each in (1e20, 3e38))
    assert hottest == hot


@pytest.mark.gpu
@pytest.mark.slow_on_gpu(False)
def test_no_request_compiles_or_tunes(model, llm, watch_for_tuning):
    prompts = prompts_of(1, 70, 16, 33, 2, 48, 17, 64, 5)
    want = [expected(model, prompt, 20) for prompt in prompts]
    watch_for_tuning()
    # Sizes that come back run as graphs.
    for settings in SAMPLING:
        beside = llm.stream([3], 20, seed=1, **settings)
        assert llm.generate(prompts, 20) == want
        assert list(beside) == list(llm.stream([3], 20, seed=1, **settings))


def test_one_file_serves_python_without_torch_and_the_program(llm, tmp_path, device):
    path, prompts = tmp_path / "llm.kiln", [[3, 4, 5], [6]]
    kilnrt.save(llm, path)
    want = llm.generate(prompts, 5, temperature=1.5, top_k=9, seed=3)
    script = f"""
import sys, kilnrt
print(kilnrt.load(sys.argv[1], "{device}").generate({prompts}, 5, temperature=1.5, top_k=9, seed=3))
assert "torch" not in sys.modules"""
    assert json.loads(run_python("-c", script, path)) == want

    def program(*arguments):
        command = [PROGRAM, "generate", path, "--device", device, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    np.save(tmp_path / "ids.npy", prompts[1])
    done = program(
        "3,4,5", tmp_path / "ids.npy", "-n5", "--temperature=1.5", "--top-k=9", "--seed=3", "--json"
    )
    assert json.loads(done.stdout) == {"tokens": want}
    greedy = llm.generate([[6]], 3)[0]
    assert program("6", "--stop-tokens", greedy[1]).stdout == f"{greedy[0]},{greedy[1]}\n"
    for bad, message in (("1,x", "expected token ids"), ("9999", "has the token 9999")):
        done = program(bad)
        assert (done.returncode, message in done.stderr) == (4, True)
    assert pickle.loads(pickle.dumps(llm)).generate([[6]], 3) == [greedy]


def test_an_ordinary_engine_is_no_generator():
    with pytest.raises(kilnrt.InputError, match="not a generator"):
        kilnrt.Generator(kilnrt.compile(torch.nn.ReLU().eval(), [torch.ones(1)]).engine)


def assert_nearly_greedy(model, prompt, tokens, margin):
    """Rounding may settle a close contest either way."""
    logits = model(torch.tensor([prompt + tokens], device=model.device)).logits[0, len(prompt) - 1 : -1]
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < margin


@pytest.mark.slow_on_gpu(False)
@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_a_folder_in_a_half_type(precision, device, tmp_path):
    model = tiny("llama", initializer_range=0.15, eos_token_id=list(range(40, 50)))
    model.save_pretrained(tmp_path)
    llm = kilnrt.compile_generator(tmp_path, max_length=64, max_batch=4, device=device, precision=precision)
    prompt = prompts_of(30)[0]
    stopped, tokens = list(llm.stream(prompt, 30)), list(llm.stream(prompt, 30, stop_tokens=[]))
    assert stopped == tokens[: next(i for i, token in enumerate(tokens) if 40 <= token < 50) + 1]
    prompts = [prompt, *prompts_of(1, 17)]
    for own, new in zip(
        [prompt, *prompts], [tokens, *llm.generate(prompts, 30, stop_tokens=[])], strict=True
    ):
        assert_nearly_greedy(model, own, new, 0.1)


def test_a_lower_precision_keeps_the_positions_of_a_long_prompt(device):
    model, prompt = tiny("llama", device), prompts_of(1500)[0]
    llm = kilnrt.compile_generator(model, max_length=1600, max_batch=1, precision="bfloat16")
    assert_nearly_greedy(model, prompt, list(llm.stream(prompt, 30)), 0.2)


@pytest.mark.parametrize("scheme", ["int8", pytest.param("fp8", marks=pytest.mark.slow)])
def test_quantize(scheme, device):
    model, prompt = tiny("llama", device, intermediate_size=128, initializer_range=0.15), prompts_of(30)[0]
    llm = kilnrt.compile_generator(model, max_length=64, max_batch=1, quantize=scheme)
    assert re.search(rf"constant {scheme.replace('fp', 'float')}\w*\[128, 32\]", llm.engine.describe())
    assert_nearly_greedy(model, prompt, list(llm.stream(prompt, 30)), 0.2)
