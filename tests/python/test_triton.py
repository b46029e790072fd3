"""Models in the real Triton Inference Server, which `make setup-triton` installs. One server has them all."""

import json
import re
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.grpc as grpc
from google.protobuf import text_format
from torch import nn
from torch.export import Dim

import kilnrt
from examples.serving import demo
from examples.serving.client import infer, stream
from examples.serving.server import HOME, serving
from harness import ROOT, Call, assert_close, download, snippets
from test_cli import answer, command
from tiny_generators import expected, prompts_of, tiny

ODD_NAME = 'a "b" }\n# \\ é'
# Waits for a full batch, so that a test decides which requests meet.
PATIENT = "dynamic_batching { max_queue_delay_microseconds: 30000000 }"


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(10, 4), nn.Linear(4, 3)
        self.eval()

    def forward(self, ids, weight):
        states = self.linear(self.table(ids)).tanh()
        return {"states": states, ODD_NAME: states.sum((1, 2)) * weight}


class Odd(nn.Module):
    def forward(self, x, n, scale, flags, word):
        flags.logical_not_()
        return (x - x.mean(0)) * n * scale, x.sum().bfloat16(), x[x > 9], x.shape[0] + len(word)


class Tally(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work
        self.register_buffer("total", torch.zeros(3))
        self.eval()

    def forward(self, *x):
        return self.work(self.total, *x)


def odd_arguments(count, n):
    return torch.randn(count, 2), n, torch.tensor(1.5).half(), torch.tensor([True, False]), "abc"


def manual():
    return (ROOT / "docs/serving.md").read_text()


def edit_config(model, *lines):
    """Each line replaces the one that starts with the same word."""
    starts = {line.split()[0] for line in lines}
    kept = [
        line for line in (model / "config.pbtxt").read_text().splitlines() if line.split()[0] not in starts
    ]
    (model / "config.pbtxt").write_text("\n".join([*kept, *lines]))


def write_models(repository, models):
    batch = Dim("batch", max=8)
    example, sizes = (torch.ones(2, 3).long(), torch.ones(2)), ({0: batch, 1: Dim("n", max=9)}, {0: batch})
    source = repository.parent / "embedder.pt2"
    torch.export.save(torch.export.export(models.embedder, example, dynamic_shapes=sizes), source)
    answer("build", source, "-o", repository / "embedder", "--target", "triton", "--device", "cpu")
    kilnrt.save_triton(kilnrt.load(source, "cpu"), repository / "patient")
    edit_config(repository / "patient", PATIENT)

    # With the engine swapped behind its configuration, an answer shows how large its call was.
    shapes = [kilnrt.Input(min_shape=(1,), max_shape=(4,), dtype="bfloat16")]
    kilnrt.save_triton(kilnrt.compile(Call(torch.neg), shapes), repository / "witness")
    kilnrt.save(kilnrt.compile(Call(lambda x: x * x.shape[0]), shapes), repository / "witness/1/model.kiln")
    edit_config(repository / "witness", PATIENT)

    sizes = {0: batch}, Dim.DYNAMIC, None, None, None
    kilnrt.save_triton(
        kilnrt.compile(Odd().eval(), odd_arguments(3, 5), dynamic_shapes=sizes), repository / "odd"
    )

    methods = {
        "count": Tally(lambda total, ids: total.index_add_(0, ids, torch.ones(ids.shape)) + 0),
        "sum": Tally(torch.sum),
    }
    inputs, sizes = {"count": [torch.tensor([0, 1])], "sum": []}, {"count": (({0: Dim("n", max=4)},),)}
    kilnrt.save_triton(kilnrt.compile(methods, inputs, dynamic_shapes=sizes), repository / "tally")
    kilnrt.save_triton(models.generator, repository / "llm")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    repository, llm = tmp_path_factory.mktemp("triton") / "repository", tiny("llama")
    generator = kilnrt.compile_generator(llm, max_length=64, max_batch=4)
    models = SimpleNamespace(embedder=Embedder(), llm=llm, generator=generator, repository=repository)
    saving, models.calling = snippets("docs/serving.md")
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.chdir(repository.parent)
        write_models(repository, models)
        exec(saving, names := {})
    models.classifier = names["model"]
    edit_config(repository / "classifier", *re.findall("`(.*?)`", re.search("Divide a CPU.*", manual())[0]))
    with serving(repository) as (address, http), grpc.InferenceServerClient(address) as client:
        yield SimpleNamespace(**vars(models), address=address, http=http, client=client)


def embed(served, model, ids):
    weight = torch.randn(len(ids))
    got = infer(served.client, model, {"ids": ids, "weight": weight[:, None]})
    want = served.embedder(ids, weight)
    assert_close([got["states"].copy(), got[ODD_NAME][:, 0].copy()], want)


def test_names_types_and_axes(served):
    metadata = served.client.get_model_metadata("embedder")
    described = [(x.name, x.datatype, list(x.shape)) for x in [*metadata.inputs, *metadata.outputs]]
    assert described == [
        ("ids", "INT64", [-1, -1]),
        ("weight", "FP32", [-1, 1]),
        ("states", "FP32", [-1, -1, 3]),
        (ODD_NAME, "FP32", [-1, 1]),
    ]
    assert served.client.get_model_config("embedder").config.max_batch_size == 8


def test_sixteen_clients_with_mixed_lengths(served):
    requests = [torch.randint(10, (1 + index % 3, 1 + index % 4)) for index in range(96)]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda ids: embed(served, "embedder", ids), requests))


def test_requests_are_joined_into_one_call(served):
    def call(x):
        return infer(served.client, "witness", {"args_0": np.array([[x]], ml_dtypes.bfloat16)})[
            "output_0"
        ].item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(call, [1, 2, 3, 4])) == [4, 8, 12, 16]


def test_a_bad_request_harms_no_other_in_its_batch(served):
    good = [torch.randint(10, size) for size in [(1, 3), (2, 3), (1, 4), (2, 4)]]
    bad = {
        "index is out of range": torch.tensor([[1, 10, 1]]),
        "must be from 0 to 9": torch.ones(1, 10).long(),
    }
    with ThreadPoolExecutor(6) as threads:
        calls = [threads.submit(embed, served, "patient", ids) for ids in [*bad.values(), *good]]
    for call, cause in zip(calls, bad, strict=False):
        assert cause in str(call.exception())
        assert call.exception().status() == "StatusCode.INVALID_ARGUMENT"
    for call in calls[2:]:
        call.result()
    for _ in range(100):  # Triton counts a batch only after it has answered
        (counts,) = served.client.get_inference_statistics("patient").model_stats
        if counts.batch_stats:
            break
        time.sleep(0.1)
    assert [batch.batch_size for batch in counts.batch_stats] == [8]


def test_numbers_scalars_and_changed_inputs(served):
    x, n, scale, flags, word = odd_arguments(5, 7)
    got = infer(served.client, "odd", {"x": x, "n": n, "scale": scale, "flags": flags})
    centred, total, none, count = Odd()(x, n, scale, flags, word)
    assert list(got) == ["output_0", "output_1", "output_2", "output_3", "updated_flags"]
    assert_close(
        [*map(np.copy, got.values())], [centred, total.float()[None], none, torch.tensor([count]), flags]
    )
    with pytest.raises(grpc.InferenceServerException, match="input 'n': expected an integer of 0 or more"):
        infer(served.client, "odd", {"x": x, "n": -1, "scale": scale, "flags": flags})


def test_sequences_are_sessions(served):
    def count(sequence, *ids, **flags):
        got = infer(served.client, "tally", {"count.x_0": ids}, sequence_id=sequence, **flags)
        return got["count.output_0"].tolist()

    def refused(cause, *arguments):
        with pytest.raises(grpc.InferenceServerException, match=cause):
            count(*arguments)

    assert count(1, 0, 0, sequence_start=True) == [2, 0, 0]
    assert count(2, 1, sequence_start=True) == [0, 1, 0]
    refused("from 0 to 4", 1, *[0] * 5)
    assert count(1, 2) == [2, 0, 1]
    refused("index is out of range", 2, 0, 3)
    refused("start it again", 2, 0)
    assert count(2, 2, sequence_start=True, sequence_end=True) == [0, 0, 1]
    total = infer(served.client, "tally", {}, sequence_id=1, parameters={"method": "sum"})
    assert total["sum.output_0"].tolist() == [3]
    with pytest.raises(grpc.InferenceServerException, match="one of the methods"):
        infer(served.client, "tally", {}, sequence_id=1)
    assert count(1, 1, sequence_end=True) == [2, 1, 1]
    refused("START", 1, 0)


def test_tokens_stream_to_several_clients(served):
    def tokens(prompt, **settings):
        return list(stream(served.address, "llm", input_ids=prompt, **settings))

    prompts = prompts_of(3, 17, 1, 9, 30, 5)
    with ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(tokens, prompt, max_new_tokens=12) for prompt in [[9999], *prompts]]
    assert "has the token 9999" in str(calls[0].exception())
    want = [expected(served.llm, prompt, 12) for prompt in prompts]
    assert [call.result() for call in calls[1:]] == want
    assert tokens(prompts[0], stop_tokens=want[0][:1]) == want[0][:1]
    assert tokens(prompts[0], stop_tokens=np.int64([]), max_new_tokens=12) == want[0]
    drawn = tokens([4], temperature=np.float32(2), top_k=9, top_p=np.float32(0.75), seed=np.uint64(2**63))
    assert [drawn] == served.generator.generate([[4]], temperature=2, top_k=9, top_p=0.75, seed=2**63)


def test_tokens_stream_over_http(served):
    body = json.dumps({"input_ids": [4, 5], "max_new_tokens": 3}).encode()
    with urllib.request.urlopen(f"http://{served.http}/v2/models/llm/generate_stream", body) as events:
        tokens = [json.loads(line.removeprefix(b"data:"))["token"] for line in events if line.strip()]
    assert tokens == expected(served.llm, [4, 5], 3)


def test_the_manual(served):
    exec(served.calling, names := {"address": served.address})
    assert_close(names["probabilities"].copy(), served.classifier(torch.tensor(names["x"])))
    assert served.client.get_model_config("classifier").config.instance_group[0].count == 2
    for line in re.findall(r"`(\w+ \{.*?)`", manual()):
        assert text_format.Parse(line, grpc.model_config_pb2.ModelConfig()).ListFields()


def test_the_server_has_no_torch():
    done = subprocess.run([HOME / "bin/python", "-I", "-c", "import torch"], capture_output=True, text=True)
    assert "No module named 'torch'" in done.stderr


def test_the_program_and_the_package_write_the_same(served, tmp_path):
    kilnrt.save_triton(kilnrt.load(served.repository / "embedder/1/model.kiln"), tmp_path)
    for name in "config.pbtxt", "1/model.py":
        assert (tmp_path / name).read_bytes() == (served.repository / "embedder" / name).read_bytes()
    shown = command(
        "build", served.repository / "llm/1/model.kiln", "-o", tmp_path, "--target", "triton"
    ).stdout
    assert "token: INT64[1]" in shown
    assert (tmp_path / "config.pbtxt").read_bytes() == (served.repository / "llm/config.pbtxt").read_bytes()


def test_a_gpu_engine_asks_for_an_instance_on_each_gpu(tmp_path):
    kilnrt.save_triton(kilnrt.compile(Call(torch.sin), [torch.ones(2)], device="cuda-emulated"), tmp_path)
    config = text_format.Parse((tmp_path / "config.pbtxt").read_text(), grpc.model_config_pb2.ModelConfig())
    (group,) = config.instance_group
    assert (group.kind, group.count, list(group.gpus)) == (group.KIND_GPU, 1, [])
    assert config.parameters["FORCE_CPU_ONLY_INPUT_TENSORS"].string_value == "no"


@pytest.mark.filterwarnings("ignore::kilnrt.FallbackWarning")
def test_refusals_write_nothing(tmp_path):
    def compiled(function, dtype=torch.float32):
        return kilnrt.compile(Call(function), [torch.eye(2).to(dtype)])

    for model, error, cause in [
        (compiled(torch.linalg.eigvalsh), kilnrt.UnsupportedError, "without PyTorch(.|\n)*eigvalsh"),
        (compiled(torch.Tensor.float, torch.float8_e4m3fn), kilnrt.UnsupportedError, "is float8_e4m3fn"),
        (nn.ReLU(), TypeError, "not a ReLU"),
    ]:
        with pytest.raises(error, match=cause):
            kilnrt.save_triton(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    (tmp_path / "config.pbtxt").write_text('backend: "onnxruntime"')
    with pytest.raises(kilnrt.Error, match="not KilnRT's to replace"):
        kilnrt.save_triton(compiled(torch.sin), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['backend: "onnxruntime"']


@pytest.mark.network
@pytest.mark.slow
def test_minilm_and_smollm2(capsys):
    download(lambda: (demo.Embedder(), demo.AutoModelForCausalLM.from_pretrained(demo.CHAT_MODEL)))
    demo.main("cpu")
    assert "Paris" in capsys.readouterr().out
