"""The operators through which a saved program holds engines. Files name them, so their schemas never change.

    kilnrt::run_engine       calls the engine whose .kiln file a tensor of bytes holds
    kilnrt::check_arguments  refuses what the model was not exported for, by an engine that does nothing

`description` is JSON with all that tracing must know without the engine.
"""

import ctypes
import json
import threading
import weakref
from typing import Any

import torch

from ..core import arrays
from ..core.calls import Placement, Runner
from ..core.layouts import InputLayouts, shared_memory
from ..core.session import Origin, deserialize
from ..errors import InputError
from .sizes import output_shapes

_library = torch.library.Library("kilnrt", "FRAGMENT")
_runners: "weakref.WeakKeyDictionary[Any, Runner]" = weakref.WeakKeyDictionary()  # by their files' storages
_loading = threading.Lock()


def embed(runner: Runner, **more: Any) -> str:
    """The description of an engine."""
    info, placement = runner.info, runner.placement
    kinds = [port["kind"] for port in info["signature"]["inputs"] if port["kind"] != "constant"]
    return json.dumps(
        {
            "device": info["device"],
            "takes_host": placement.takes_host,
            "host_outputs": sorted(placement.host_outputs),
            "inputs": [
                {"shape": port["shape"], "is_number": kind == "number"}
                for port, kind in zip(info["inputs"], kinds, strict=True)
            ],
            "outputs": [{"shape": port["shape"], "dtype": port["dtype"]} for port in info["outputs"]],
            **more,
        }
    )


def _runner(contents: torch.Tensor, described: dict[str, Any]) -> Runner:
    """It is loaded by its first call, and lives as long as the program."""
    storage = contents.untyped_storage()
    with _loading:
        if storage not in _runners:
            origin = Origin(Placement(True, described["takes_host"], frozenset(described["host_outputs"])))
            on_host = contents.cpu().contiguous()
            file: Any = (ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr())
            session = deserialize(file, described["device"], lambda _: origin)
            _runners[storage] = next(iter(session.methods.values())).runner
        return _runners[storage]


def _with_numbers(described: dict[str, Any], inputs: list[Any]) -> list[Any]:
    pairs = zip(inputs, described["inputs"], strict=True)
    return [arrays.Number(x.shape[0]) if port["is_number"] else x for x, port in pairs]


def _run(contents: torch.Tensor, description: str, inputs: list[Any]) -> list[Any]:
    described = json.loads(description)
    return _runner(contents, described).run(_with_numbers(described, inputs))


def _results(contents: torch.Tensor, description: str, inputs: list[Any]) -> list[Any]:
    described = json.loads(description)
    shapes = output_shapes(described, [x.shape for x in inputs], torch.library.get_ctx().new_dynamic_size)
    device = "cpu" if described["device"] == "cuda-emulated" else described["device"]
    # As Runner.torch_results places them.
    devices = [str(x.device) for x in _with_numbers(described, inputs) if x.device]
    stay = described["takes_host"] and devices and device not in devices
    return [
        torch.empty(
            shape,
            dtype=getattr(torch, port["dtype"]),
            device="cpu" if stay or index in described["host_outputs"] else device,
        )
        for index, (port, shape) in enumerate(zip(described["outputs"], shapes, strict=True))
    ]


def _check(contents: torch.Tensor, description: str, inputs: list[Any]) -> None:
    described = json.loads(description)
    runner = _runner(contents, described)
    for name, x, dtype in zip(runner.names, inputs, described["dtypes"], strict=True):
        if arrays.dtype_name(x.dtype) != dtype:
            raise InputError(f"input '{name}': expected {dtype}, got {arrays.dtype_name(x.dtype)}")
    runner.prepare([x.shape for x in inputs])
    if layouts := InputLayouts.of(described["layouts"], runner.names):
        layouts.check(inputs)
    if pair := shared_memory(inputs, described["written"]):
        raise runner.overlap_error(*pair)


def _define(name: str, results: str, real: Any, fake: Any) -> Any:
    # An engine may draw random numbers, and a captured graph would skip its checks.
    tags = torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe
    _library.define(f"{name}(Tensor contents, str description, Tensor[] inputs) -> {results}", tags=tags)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kilnrt::{name}", fake, lib=_library)
    return getattr(torch.ops.kilnrt, name).default


run_engine = _define("run_engine", "Tensor[]", _run, _results)
check_arguments = torch.fx.node.has_side_effect(_define("check_arguments", "()", _check, lambda *_: None))
