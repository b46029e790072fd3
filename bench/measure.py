"""Measures one case: builds each contender, checks kilnrt's answer, and races them."""

import argparse
import os
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Barrier
from typing import Any

import torch

import kilnrt
from bench import accuracy, floor, large, peers, timing, zoo

Row = dict[str, Any]


def export(model: torch.nn.Module, inputs: zoo.Inputs, dynamic: bool) -> torch.export.ExportedProgram:
    """If `dynamic`, the program takes any batch size, and tokens of any length."""
    if not dynamic:
        return torch.export.export(model, inputs)
    # Export takes a size of 1 to be fixed, so the example is doubled.
    doubled = tuple(torch.cat([x, x]) for x in inputs)
    batch = {0: torch.export.Dim("batch", min=1, max=max(64, len(doubled[0])))}
    # A named length would have export prove its guards on strides, which it cannot for grouped queries.
    length = {1: torch.export.Dim.DYNAMIC(min=1, max=512)}
    shapes = [batch if x.is_floating_point() else batch | length for x in inputs]
    return torch.export.export(model, doubled, dynamic_shapes=shapes)


def measure(case: str, options: argparse.Namespace, ready: Barrier, turn: AbstractContextManager[Any]) -> Row:
    """Compiles the peer beside the other cases, waits until all are `ready`, and does the rest in `turn`."""
    name, _, batch = case.partition(":")
    dtype = getattr(torch, options.dtype)
    row: Row = {"model": name, "batch": int(batch), "large": name in large.MODELS}
    calls: dict[str, timing.Call] = {}
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TORCHINDUCTOR_FREEZING="1", TORCHINDUCTOR_COMPILE_THREADS="2")
        if not options.warm:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=scratch, KILNRT_CACHE_DIR=scratch)
        try:
            model, inputs = (large if name in large.MODELS else zoo).load(name, int(batch), options.device)
            inputs = zoo.in_precision(inputs, dtype)
            judge = accuracy.Judge(model, inputs)
            model.to(dtype)
            torch.cuda.empty_cache()  # the other cases need the room
            if "compile" in options.peers:
                calls["compile"], row["compile_s"] = peers.torch_compiled(model, inputs)
                if options.quantize:
                    quantized = peers.by_torchao(model, options.quantize)
                    calls["reduced_compile"] = peers.torch_compiled(quantized, inputs)[0]
        finally:
            ready.wait()

        with turn:
            if options.device == "cuda":
                calls = {name: timing.as_cuda_graph(call) for name, call in calls.items()}
            program, row["export_s"] = timing.seconds(lambda: export(model, inputs, options.dynamic))

            def build_and_call() -> torch.nn.Module:
                engine = kilnrt.compile(program, require_full_compilation=True)
                engine(*inputs).sum().item()  # some tuning waits for the first call
                return engine

            engine, row["build_s"] = timing.seconds(build_and_call)
            row["error"], row["eager_error"] = judge.error(engine), judge.error(model)
            row["correct"] = row["error"] <= accuracy.allowed_error(row["eager_error"], dtype)
            row |= floor.work_of(model, inputs)

            calls |= {"eager": lambda: model(*inputs), "kilnrt": lambda: engine(*inputs)}
            if options.precision or options.quantize:
                settings = {"precision": options.precision, "require_full_compilation": True}
                if options.quantize:
                    settings |= {"quantize": options.quantize, "calibration": [inputs]}
                reduced = kilnrt.compile(program, **settings)
                row["reduced_error"], calls["reduced"] = judge.error(reduced), lambda: reduced(*inputs)
            if options.precision:
                calls["reduced_eager"] = peers.eager_in(getattr(torch, options.precision), model, inputs)
            path = Path(scratch, "model.onnx")
            if set(options.peers) & set(peers.FROM_ONNX):
                torch.onnx.export(program, (), path, verbose=False)
            if "openvino" in options.peers:
                calls["openvino"] = peers.in_openvino(inputs, path, options.dtype)
                if options.precision:
                    calls["reduced_openvino"] = peers.in_openvino(inputs, path, options.precision)
            if "onnxruntime" in options.peers:
                calls["onnxruntime"] = peers.in_onnxruntime(inputs, path)
                if options.quantize == "int8":
                    calls["reduced_onnxruntime"] = peers.in_onnxruntime_int8(inputs, path)
            row["us"] = timing.race(calls, options.device)
    return row
