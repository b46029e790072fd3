"""Calls as the C API takes them. One on torch tensors is marshalled once, and then only updated."""

import array
import contextlib
import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from . import arrays, native

Results = arrays.NumpyResults | arrays.TorchResults

_CACHED_SHAPES = 1024
_WORDS = ctypes.sizeof(native.Tensor) // 8


def collect(results: Results, function: Callable[[Any], int]) -> dict[int, Any]:
    """Calls `function` with the callable of a native allocator, and gives what was allocated, by index."""
    made = {}

    def allocate(index: int, address: int) -> None:
        tensor = native.Tensor.from_address(address)
        dtype, shape = native.DTYPES[tensor.dtype], tensor.shape[: tensor.rank]
        made[index], tensor.data, tensor.location = results.empty(index, dtype, shape)

    native.check(function(allocate))
    return {index: results.finish(result) for index, result in made.items()}


def run_allocating(engine: int | None, call: native.Call, results: Results) -> list[Any]:
    def run(allocate: Any) -> int:
        call.allocate, call.user = native.ALLOCATE, id(allocate)
        return int(native.run(engine, ctypes.addressof(call)))

    made = collect(results, run)
    return [made[index] for index in range(len(made))]


class _Tensors:
    """An array of kilnrt_tensor for the ports of an engine, whose sizes lie in one block."""

    def __init__(self, ports: list[dict[str, Any]]) -> None:
        ends = [0, *itertools.accumulate(len(port["shape"]) for port in ports)]
        self._parts = [slice(*bounds) for bounds in itertools.pairwise(ends)]
        self._format = struct.Struct(f"{ends[-1]}q")
        # One spare of each, because an empty array has no view.
        sizes, tensors = (ctypes.c_int64 * (ends[-1] + 1))(), (native.Tensor * (len(ports) + 1))()
        for tensor, port, start in zip(tensors, ports, ends, strict=False):
            tensor.shape = ctypes.pointer(ctypes.c_int64.from_buffer(sizes, 8 * start))
            tensor.rank, tensor.dtype = len(port["shape"]), native.DTYPES.index(port["dtype"])
            tensor.location = native.ON_DEVICE
        self.address = ctypes.addressof(tensors)
        self.words = memoryview(tensors).cast("B").cast("Q")  # words[i * _WORDS] is the data of tensor i
        self.sizes = memoryview(sizes).cast("B")[:-8]

    def pack(self, tensors: Sequence[Any]) -> bytes:
        return self._format.pack(*[size for tensor in tensors for size in tensor.shape])

    def shapes(self) -> list[tuple[int, ...]]:
        sizes = self._format.unpack(self.sizes)
        return [sizes[part] for part in self._parts]


class _Echo:
    """The outputs' sizes, for an engine in which each is fixed or is a size of an input."""

    def __init__(self, info: dict[str, Any]) -> None:
        given, wanted = (
            [size for port in info[side] for size in port["shape"]] for side in ("inputs", "outputs")
        )
        limits = [size for port in info["outputs"] for size in port["max_shape"]]
        self._is_possible = all(isinstance(size, int) or size in given for size in wanted)
        self._fixed = [size if isinstance(size, int) else 0 for size in wanted]
        self._copies = [
            (to, given.index(size), limits[to] or math.inf)
            for to, size in enumerate(wanted)
            if isinstance(size, str) and size in given
        ]
        self._format = struct.Struct(f"{len(wanted)}q")

    def __call__(self, inputs: bytes) -> bytes | None:
        """None too for a size that the engine will refuse, so that nothing is allocated for it."""
        given, sizes = array.array("q", inputs), self._fixed.copy()
        for to, source, limit in self._copies:
            if given[source] > limit:
                return None
            sizes[to] = given[source]
        return self._format.pack(*sizes) if self._is_possible else None


class Pattern:
    """What all calls on dense torch tensors have in common, whatever their sizes."""

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any] | None, results: arrays.TorchResults
    ) -> None:
        """`outputs` is None if their types must be asked for in every call."""
        self.inputs = [(len(x.shape), x.dtype, x.device) for x in inputs]
        self.outputs = None if outputs is None else [(x.dtype, x.device) for x in outputs]
        self.results = results
        # The outputs' sizes by the inputs', oldest first. Other objects than bytes would count towards a
        # pass of the garbage collector, which stalls a process with torch for a third of a second.
        self.sizes: dict[bytes, bytes] = {}

    def remember(self, inputs: bytes, outputs: bytes) -> None:
        self.sizes[inputs] = outputs
        if len(self.sizes) > _CACHED_SHAPES:
            # Another thread may be changing the table too.
            with contextlib.suppress(KeyError, RuntimeError):
                del self.sizes[next(iter(self.sizes))]


class MarshalledCall:
    """It serves one thread at a time, and is of no more use once a call has raised."""

    def __init__(self, engine: int | None, info: dict[str, Any], pattern: Pattern) -> None:
        self._engine, self._pattern, self._results = engine, pattern, pattern.results
        self._is_random, self._empty = info["random"], pattern.results.torch.empty
        self._inputs, self._outputs = _Tensors(info["inputs"]), _Tensors(info["outputs"])
        self._echo = _Echo(info)
        self._call = native.Call(
            self._inputs.address, len(info["inputs"]), self._outputs.address, len(info["outputs"])
        )
        self._address = ctypes.addressof(self._call)
        self._input_types: list[Any] | None = None  # as in the last call
        self._output_types: list[Any] | None = None  # for those inputs, if they are known

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """None if the inputs do not fit the pattern."""
        try:
            types = [(x.shape, x.dtype, x.device) for x in inputs if x.is_contiguous() and not x.is_neg()]
        except (AttributeError, RuntimeError):
            return None
        if types != self._input_types and not self._resize(inputs, types):
            return None
        words, at = self._inputs.words, 0
        for tensor in inputs:
            words[at] = tensor.data_ptr()
            at += _WORDS
        if self._results.is_on_gpu:
            self._call.stream = self._results.stream
        if self._is_random:
            self._call.seed = self._results.seed()
        if self._output_types is None:
            return self._run_and_learn()
        words, at, outputs = self._outputs.words, 0, []
        for shape, (dtype, device) in self._output_types:
            tensor = self._empty(size=shape, dtype=dtype, device=device)  # by name, it is parsed sooner
            outputs.append(tensor)
            words[at] = tensor.data_ptr()
            at += _WORDS
        if status := native.run(self._engine, self._address):
            native.check(status)
        return outputs

    def _resize(self, inputs: Sequence[Any], types: list[Any]) -> bool:
        """The sizes themselves are for the engine to check."""
        if [(len(shape), dtype, device) for shape, dtype, device in types] != self._pattern.inputs:
            return False
        self._inputs.sizes[:] = sizes = self._inputs.pack(inputs)
        self._input_types = types
        self._expect(self._pattern.sizes.get(sizes) or self._echo(sizes))
        return True

    def _expect(self, sizes: bytes | None) -> None:
        self._output_types = None
        if sizes is not None and self._pattern.outputs is not None:
            self._outputs.sizes[:], self._call.allocate = sizes, None
            self._output_types = list(zip(self._outputs.shapes(), self._pattern.outputs, strict=True))

    def _run_and_learn(self) -> list[Any]:
        outputs = run_allocating(self._engine, self._call, self._results)
        if self._pattern.outputs is not None:
            self._pattern.remember(bytes(self._inputs.sizes), sizes := self._outputs.pack(outputs))
            self._expect(sizes)
        return outputs
