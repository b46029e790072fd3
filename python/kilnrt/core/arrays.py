"""Lends the memory of torch tensors, NumPy arrays and DLPack arrays to the engine."""

import ctypes
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..errors import InputError
from . import native

_COMPLEX = "complex64", "complex128"
BFLOAT16_BITS = np.dtype([("bfloat16", "u2")])  # NumPy has no such type of its own


@dataclass
class Borrowed:
    """A dense, row-major array. `holder` keeps its memory alive, and is a copy if `original` is set."""

    address: int
    dtype: str
    shape: Sequence[int]
    device: str
    holder: Any
    original: Any = None

    def as_native(self, location: int = native.ON_HOST) -> native.Tensor:
        return native.tensor(self.address, self.dtype, self.shape, location)

    def write_back(self) -> None:
        if is_torch(self.original):
            self.original.detach().copy_(self.holder)
        elif self.original is not None:
            self.original[...] = self.holder


class Number:
    """The engine takes an integer n as an empty tensor of shape [n, 0], which is on no device."""

    dtype, device = "uint8", None

    def __init__(self, value: int) -> None:
        self.shape = value, 0

    def data_ptr(self) -> int:
        return 0

    def is_contiguous(self) -> bool:
        return True

    def is_neg(self) -> bool:
        return False


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def borrow(value: Any, what: str, is_written: bool = False) -> Borrowed:
    """`what` starts the message of any InputError."""
    if is_torch(value):
        return _from_torch(value, what)
    if isinstance(value, Number):
        return Borrowed(0, value.dtype, value.shape, "cpu", value)
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(np.asarray(value), what, is_written)
    if not hasattr(value, "__dlpack__"):
        raise InputError(f"{what}: expected a tensor, got {type(value).__name__}")
    try:
        viewed = np.from_dlpack(value)
    except (BufferError, RuntimeError):  # it is on a GPU, or is bfloat16
        return _from_capsule(value, what)
    return _from_numpy(viewed, what, is_written)


def _from_torch(tensor: Any, what: str) -> Borrowed:
    import torch

    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"{what}: expected a dense tensor, got a sparse or nested one")
    is_dense = tensor.is_contiguous() and not tensor.is_neg()
    dense = tensor if is_dense else tensor.detach().resolve_neg().contiguous()
    original = None if is_dense else tensor
    return Borrowed(
        dense.data_ptr(), dtype_name(dense.dtype), dense.shape, str(dense.device), dense, original
    )


def has_data(tensor: Any) -> bool:
    """Not if it is a meta tensor, or a subclass that keeps its values elsewhere."""
    plain = sys.modules["torch"].Tensor
    return not tensor.is_meta and type(tensor).__torch_dispatch__ is plain.__torch_dispatch__


def has_native_type(tensor: Any) -> bool:
    is_strided = tensor.layout == sys.modules["torch"].strided and not tensor.is_nested
    return is_strided and dtype_name(tensor.dtype) in (*native.DTYPES, *_COMPLEX)


def as_pairs(value: Any, what: str) -> Any:
    """A complex array as an engine takes it: with a last axis more, of the real and the imaginary part."""
    if dtype_name(getattr(value, "dtype", None)) not in _COMPLEX:
        raise InputError(
            f"{what}: expected a complex tensor, got {getattr(value, 'dtype', type(value).__name__)}"
        )
    if is_torch(value):
        return sys.modules["torch"].view_as_real(value.resolve_conj())
    return np.asarray(value)[..., None].view(value.real.dtype)


def as_complex(pairs: Any) -> Any:
    if is_torch(pairs):
        return sys.modules["torch"].view_as_complex(pairs)
    return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]


def weight_in(tensor: Any, name: str, storages: dict[Any, Any]) -> native.Weight:
    """Describes a torch tensor where it lies. `storages` gains what must outlive the description."""
    import torch

    tensor = (as_pairs(tensor, name) if tensor.is_complex() else tensor).resolve_neg()
    storage = tensor.untyped_storage()
    # The library reads from NVIDIA's GPUs itself. Weights that shared memory on another device still do.
    location = native.ON_DEVICE if tensor.is_cuda and torch.version.cuda else native.ON_HOST
    key = tensor.device, storage.data_ptr()
    if key not in storages:
        storages[key] = storage, storage if location == native.ON_DEVICE else storage.cpu()
    address = storages[key][1].data_ptr() + tensor.storage_offset() * tensor.element_size()
    described = native.tensor(address, dtype_name(tensor.dtype), tensor.shape, location)
    return native.Weight(
        native.encode(name, "weight"), described, native.array(ctypes.c_int64, tensor.stride())
    )


def wait_for(storages: dict[Any, Any]) -> None:
    """The library reads weights on a stream of its own."""
    for device in {device for device, _ in storages if device.type == "cuda"}:
        sys.modules["torch"].cuda.current_stream(device).synchronize()


def _from_numpy(array: Any, what: str, is_written: bool) -> Borrowed:
    if is_written and not array.flags.writeable:
        raise InputError(f"{what}: the model changes it, but the array is read-only")
    is_dense = array.flags.c_contiguous and array.dtype.isnative
    dense = array if is_dense else array.astype(array.dtype.newbyteorder("="), order="C")
    dtype = "bfloat16" if dense.dtype.names and dense.dtype == BFLOAT16_BITS else dense.dtype.name
    return Borrowed(dense.ctypes.data, dtype, dense.shape, "cpu", dense, None if is_dense else array)


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


_DL_CPU, _DL_CUDA, _LEGACY_STREAM = 1, 2, 1
_DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _from_capsule(value: Any, what: str) -> Borrowed:
    kind, index = value.__dlpack_device__()
    if kind not in (_DL_CPU, _DL_CUDA):
        raise InputError(
            f"{what}: expected an array on the CPU or a CUDA device, got DLPack device {int(kind)}"
        )
    # The capsule is never marked as used, so it releases the array when it is dropped.
    capsule = value.__dlpack__(stream=_LEGACY_STREAM) if kind == _DL_CUDA else value.__dlpack__()
    tensor = _open_capsule(capsule, b"dltensor").contents
    shape = tensor.shape[: tensor.rank]
    for axis in range(tensor.rank if tensor.strides and 0 not in shape else 0):
        if shape[axis] != 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
            raise InputError(f"{what}: a DLPack array on a GPU, or in bfloat16, must be contiguous")
    dtype = "bool" if tensor.code == 6 else f"{_DL_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    device = f"cuda:{index}" if kind == _DL_CUDA else "cpu"
    return Borrowed(tensor.data + tensor.byte_offset, dtype, shape, device, capsule)


def footprint(address: int, size: int, shape: Sequence[int], strides: Sequence[int] | None) -> Any:
    """An array over the caller's own bytes, for reasoning about addresses. It must never be read."""
    layout = {
        "version": 3,
        "typestr": f"V{size}",
        "shape": tuple(shape),
        "data": (address, True),
        "strides": strides and tuple(size * stride for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _footprint(borrowed: Borrowed) -> Any:
    source = borrowed.original
    if source is not None and not is_torch(source):
        return source
    address, strides = (borrowed.address, None) if source is None else (source.data_ptr(), source.stride())
    return footprint(address, native.ITEM_SIZES[borrowed.dtype], borrowed.shape, strides)


def overlap(a: Borrowed, b: Borrowed) -> bool:
    if a.device != b.device or 0 in a.shape or 0 in b.shape:
        return False
    return bool(np.shares_memory(_footprint(a), _footprint(b)))


def _float8_values(digits: int) -> Any:
    """What each byte stands for, with this many bits in its mantissa."""
    if digits == 2:
        return (np.arange(256, dtype=np.uint16) << np.uint16(8)).view(np.float16).astype(np.float32)
    magnitudes = (np.arange(128, dtype=np.uint16) << np.uint16(7)).view(np.float16).astype(np.float32) * 256
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes])


# The types that NumPy lacks, and how their bits become float32.
_WIDENINGS: dict[str, Any] = {
    "bfloat16": lambda bits: np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32),
    "float8_e4m3fn": lambda bits: np.asarray(_float8_values(3)[bits]),
    "float8_e5m2": lambda bits: np.asarray(_float8_values(2)[bits]),
}


class NumpyResults:
    """Makes results as NumPy arrays. NumPy has no bfloat16 or float8 of its own, so those come as float32."""

    stream = None

    def empty(self, index: int, dtype: str, shape: Sequence[int]) -> tuple[Any, int, int]:
        array = np.empty(shape, [(dtype, f"u{native.ITEM_SIZES[dtype]}")] if dtype in _WIDENINGS else dtype)
        return array, array.ctypes.data, native.ON_HOST

    def finish(self, array: Any) -> Any:
        if not array.dtype.names:
            return array
        (dtype,) = array.dtype.names
        return _WIDENINGS[dtype](array[dtype])

    def seed(self) -> int:
        return 0


class TorchResults:
    """Makes results as torch tensors, on `device` unless they are among `on_host`."""

    def __init__(
        self, device: str, on_host: frozenset[int] = frozenset(), is_engines_device: bool = True
    ) -> None:
        import torch

        self.torch, self._device, self._on_host = torch, torch.device(device), on_host
        self.is_on_gpu = self._device.type == "cuda"
        self._location = native.ON_DEVICE if is_engines_device else native.ON_HOST

    @property
    def stream(self) -> int | None:
        return self.torch._C._cuda_getCurrentRawStream(self._device.index) if self.is_on_gpu else None

    def device_of(self, index: int) -> Any:
        return "cpu" if index in self._on_host else self._device

    def empty(self, index: int, dtype: str, shape: Sequence[int]) -> tuple[Any, int, int]:
        tensor = self.torch.empty(size=shape, dtype=getattr(self.torch, dtype), device=self.device_of(index))
        return tensor, tensor.data_ptr(), native.ON_HOST if index in self._on_host else self._location

    def finish(self, tensor: Any) -> Any:
        return tensor

    def seed(self) -> int:
        """From torch's generator, so that torch.manual_seed makes calls repeatable."""
        return int(self.torch.randint(1, 2**63 - 1, (), device="cpu"))


def device_named(device: Any) -> Any:
    """As to torch, "cuda" is the current device, which is the first until torch has started CUDA."""
    torch = sys.modules.get("torch")
    if str(device) == "cuda" and torch is not None and torch.cuda.is_initialized():
        device = torch.cuda.current_device()
    return f"cuda:{device}" if isinstance(device, int) else device


def refuse_gradients(values: Sequence[Any], names: Sequence[str]) -> None:
    """Results carry no gradient, which would silently spoil any training around the engine."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if torch.is_grad_enabled():
        for name, value in zip(names, values, strict=False):
            if getattr(value, "requires_grad", False):
                advice = "detach it, or use torch.no_grad()"
                raise InputError(f"input '{name}' needs a gradient, but KilnRT only infers: {advice}")
    if (forward := torch.autograd.forward_ad)._current_level >= 0:
        for name, value in zip(names, values, strict=False):
            if is_torch(value) and forward.unpack_dual(value).tangent is not None:
                raise InputError(f"input '{name}' has a tangent, but KilnRT only infers: detach it")


def is_traced(values: Sequence[Any]) -> bool:
    """Whether something in PyTorch watches or rewrites the operators that are called on these values."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True
    state, plain = torch._C, torch.Tensor
    if state._len_torch_dispatch_stack() or state._is_tracing() or state._are_functorch_transforms_active():
        return True
    # Tracing before dispatch keeps its modes elsewhere, and always has a function mode too.
    if state._is_torch_function_mode_enabled() and torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return True
    for value in values:  # noqa: SIM110, since any() is slower
        if type(value) is not plain and _intercepts(type(value), plain):
            return True
    return False


def _intercepts(kind: type, plain: Any) -> bool:
    """A fake tensor does, and so does a proxy of torch.fx. A Parameter does not."""
    dispatch = getattr(kind, "__torch_dispatch__", None)
    return hasattr(kind, "__torch_function__") and dispatch is not plain.__torch_dispatch__


def is_symbolic(number: Any) -> bool:
    """Whether a tracer follows this integer. torch.jit.trace makes a tensor of a size."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        number, torch.Tensor if torch.jit.is_tracing() else (torch.SymInt, torch.fx.Proxy)
    )
