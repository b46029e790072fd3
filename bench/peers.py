"""What kilnrt is raced against, each at its best."""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from bench import timing, zoo

FROM_ONNX = "onnxruntime", "openvino"


def _channels_last(model: torch.nn.Module, inputs: zoo.Inputs) -> tuple[torch.nn.Module, zoo.Inputs]:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    rank = max((weight.ndim for weight in model.parameters()), default=0)
    layout = layouts.get(rank, torch.contiguous_format)
    laid_out = tuple(x.contiguous(memory_format=layout) if x.ndim == rank else x for x in inputs)
    return copy.deepcopy(model).to(memory_format=layout), laid_out


def eager_in(dtype: torch.dtype, model: torch.nn.Module, inputs: zoo.Inputs) -> timing.Call:
    model, inputs = _channels_last(model, zoo.in_precision(inputs, dtype))
    model.to(dtype)
    return lambda: model(*inputs)


def torch_compiled(model: torch.nn.Module, inputs: zoo.Inputs) -> tuple[timing.Call, float]:
    """PyTorch at its best, and the seconds that it took to compile. Its weights are frozen by measure()."""
    model, laid_out = _channels_last(model, inputs)
    compiled = torch.compile(model, dynamic=False)

    def call() -> object:
        return compiled(*laid_out)

    return call, timing.seconds(call)[1]


def by_torchao(model: torch.nn.Module, scheme: str) -> torch.nn.Module:
    """A copy whose large linear layers are quantised, their inputs too but for int4."""
    from torchao import quantization as q

    def is_large(module: torch.nn.Module, _: str) -> bool:
        return isinstance(module, torch.nn.Linear) and min(module.weight.shape) >= 256

    configure, settings = {
        "fp8": (q.Float8DynamicActivationFloat8WeightConfig, {"granularity": q.PerRow()}),
        "int8": (q.Int8DynamicActivationInt8WeightConfig, {}),
        "int4": (q.Int4WeightOnlyConfig, {"int4_packing_format": "tile_packed_to_4d"}),
    }[scheme]
    model = copy.deepcopy(model)
    q.quantize_(model, configure(set_inductor_config=False, **settings), filter_fn=is_large)
    return model


def _session(path: Path, inputs: zoo.Inputs) -> tuple[timing.Call, dict[str, Any]]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed), feed


def in_onnxruntime(inputs: zoo.Inputs, path: Path) -> timing.Call:
    return _session(path, inputs)[0]


def in_openvino(inputs: zoo.Inputs, path: Path, precision: str) -> timing.Call:
    import openvino

    hint = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[precision]
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    feed = [x.numpy() for x in inputs]
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)


def in_onnxruntime_int8(inputs: zoo.Inputs, path: Path) -> timing.Call:
    """The faster of its static and its dynamic quantisation of the file."""
    from onnxruntime import quantization as q

    batches = iter([_session(path, inputs)[1]])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    static, dynamic = path.with_stem("static"), path.with_stem("dynamic")
    q.quantize_static(path, static, reader, per_channel=True, activation_type=q.QuantType.QUInt8)
    q.quantize_dynamic(path, dynamic, op_types_to_quantize=["MatMul"], per_channel=True)
    calls = {each.stem: _session(each, inputs)[0] for each in (static, dynamic)}
    times = timing.race(calls, "cpu")
    return calls[min(times, key=times.__getitem__)]
