"""Hands a model to TensorRT, as an ONNX file or as a plan. docs/tensorrt.md describes both."""

import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from . import compiler, tensorrt
from .core import native
from .engine import _encode_path
from .inputs import Input, arguments_of


def _shapes(program: Any, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The profile's shapes by input name: all three of a kilnrt.Input, and an example as the optimal one."""
    from torch.export._tree_utils import reorder_kwargs
    from torch.utils._pytree import tree_leaves

    args, kwargs = arguments if arguments != ((), {}) else program.example_inputs or arguments
    shapes: dict[str, dict[str, Any]] = {"min": {}, "opt": {}, "max": {}}
    leaves = tree_leaves((args, reorder_kwargs(kwargs, program.call_spec.in_spec) if kwargs else {}))
    for name, leaf in zip(program.graph_signature.user_inputs, leaves, strict=False):
        if isinstance(leaf, Input):
            for end in shapes:
                shapes[end][name] = getattr(leaf, f"{end}_shape")
        elif hasattr(leaf, "shape"):
            shapes["opt"][name] = tuple(leaf.shape)
    return shapes


def _write_onnx(
    model: Any,
    path: str | os.PathLike[str],
    inputs: Any,
    kwarg_inputs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    precision: Any,
    **settings: Any,
) -> dict[str, Any]:
    from .pytorch.build import with_native_program
    from .pytorch.quantization.subclasses import with_plain_weights
    from .pytorch.tracing import export

    program = export(model, inputs, kwarg_inputs, dynamic_shapes)
    if program is not model:
        compiler.check_mode(model, program)
    settings |= _shapes(program, arguments_of(inputs, kwarg_inputs))
    if (name := str(precision or "float32").removeprefix("torch.")) != "float32":
        settings["precision"] = name

    def write(handle: int) -> str:
        return native.text(
            native.library.kilnrt_write_onnx, handle, _encode_path(path), json.dumps(settings).encode()
        )

    return dict(json.loads(with_native_program(with_plain_weights(program), write)))


def save_onnx(
    model: Any,
    path: str | os.PathLike[str],
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: Any = None,
    external_data: bool = False,
) -> dict[str, Any]:
    """Writes an nn.Module or an ExportedProgram as ONNX that TensorRT's parser takes, or raises
    UnsupportedError. The arguments are those of compile.

    Gives the files, the inputs with their ranges, the outputs, and the shape flags for trtexec.
    """
    return _write_onnx(
        model, path, inputs, kwarg_inputs, dynamic_shapes, precision, external_data=external_data
    )


def save_tensorrt(
    model: Any,
    path: str | os.PathLike[str],
    inputs: Any = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: Any = None,
    allow_tf32: bool = True,
) -> dict[str, Any]:
    """Writes a plan that TensorRT-RTX builds from save_onnx's file, with the same arguments and result.

    It needs the `tensorrt` extra, but no GPU. The plan is not for Hopper or data-centre Blackwell GPUs.
    """
    import torch

    # TensorRT has one switch for both.
    flags = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    # These have no names, so not even a killed process leaves them behind.
    with tempfile.TemporaryFile() as graph, tempfile.TemporaryFile() as weights:
        files = [graph.fileno(), weights.fileno()]
        summary = _write_onnx(model, path, inputs, kwarg_inputs, dynamic_shapes, precision, open_files=files)
        return tensorrt.build_plan(summary, path, allow_tf32 and flags == ("tf32", "tf32"))
