"""Notices, cheaply enough to ask before every call, what has changed in a module."""

import contextlib
import copy
import enum
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..core import arrays
from .frozen import Watcher, watcher

CONSTANTS = bool, int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device
# Of the tables that every module has, those that bear on a call.
_USED = {"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_UNUSED = vars(torch.nn.Module()).keys() - _USED - {"training"}
_DEPTH = 4  # how far into a module's own attributes it looks
_LONGEST = 4096  # items of a collection

# A tensor's version misses a write through `.data`, which is how a LoRA is fused. So each storage is marked
# as copy-on-write, with no other owner: the first write takes the mark off, and copies nothing.
_is_marked = torch._C._is_cow_tensor
_writes: "weakref.WeakKeyDictionary[Any, list[int]]" = weakref.WeakKeyDictionary()  # found so far, by storage
_marking = threading.RLock()


def _mark(tensor: torch.Tensor) -> None:
    with contextlib.suppress(RuntimeError):  # its memory is not PyTorch's own, as in a mapped file
        if not _is_marked(tensor):
            torch._lazy_clone(tensor.detach())


def _by_copy(weight: torch.Tensor) -> Watcher:
    """For a GPU's memory that takes no mark. It is exact, but waits for the device."""

    def bytes_of(x: torch.Tensor) -> torch.Tensor:
        return x.detach().contiguous().view(-1).view(torch.uint8)

    kept = bytes_of(weight).clone()
    return lambda x: (x.data_ptr(), x.shape, x.dtype, x.device == kept.device and bytes_of(x).equal(kept))


class _Weight:
    """A tensor as it was at one time."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.view = tensor, tensor.detach()
        self.count = _writes.setdefault(tensor.untyped_storage(), [0])
        self.count[0] += not _is_marked(tensor)
        _mark(tensor)
        self.look = None if _is_marked(tensor) else watcher(tensor, None) or _by_copy(tensor)
        self.seen = self.look(tensor) if self.look else self.count[0]

    def is_current(self) -> bool:
        if self.look:
            return self.look(self.tensor) == self.seen
        return self.seen == self.count[0] and _is_marked(self.tensor) and self.tensor.is_set_to(self.view)


def _is_watchable(tensor: torch.Tensor) -> bool:
    return arrays.has_native_type(tensor) and arrays.has_data(tensor) and tensor.numel() > 0


def _has_settings(value: Any) -> bool:
    """Not a class or a Python module, nor a lock or a logger, whose insides change and mean nothing here."""
    is_library = type(value).__module__.partition(".")[0] in ("builtins", "logging", "threading")
    return hasattr(value, "__dict__") and not is_library and not isinstance(value, type)


class Snapshot:
    """A module at one time. Two with equal `structure` differ at most in the values of their `tensors`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.structure: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._containers: list[Any] = []
        self._paths: dict[int, str] = {}
        self._visit(model, "", 0)
        self._copies = list(map(copy.copy, self._containers))
        with _marking:
            self._weights = {name: _Weight(x) for name, x in self.tensors.items() if _is_watchable(x)}
        self._others = [
            x for name, x in self.tensors.items() if name not in self._weights and not x.is_inference()
        ]
        self._versions = [x._version for x in self._others]

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, CONSTANTS):
            self.structure[path] = repr(value)
        elif (first := self._paths.setdefault(id(value), path)) != path and not isinstance(value, tuple):
            self.structure[path] = "the same as", first
        elif isinstance(value, torch.Tensor):
            self.tensors[path] = value
            self.structure[path] = type(value), value.dtype, value.device, value.shape
        elif isinstance(value, torch.nn.Module):
            self.structure[path] = type(value)
            self._containers.append(vars(value))
            for name, item in vars(value).items():
                if name in _USED:
                    self._containers.append(item)
                    self._visit_items(item.items(), path if "hooks" not in name else f"{path}.{name}", 0)
                elif name not in _UNUSED:
                    self._visit_items([(name, item)], path, 0)
        elif depth < _DEPTH and isinstance(value, dict | list | tuple | set) and len(value) <= _LONGEST:
            self.structure[path] = type(value)
            self._containers += [value] if isinstance(value, dict | list | set) else []
            self._visit_items(value.items() if isinstance(value, dict) else enumerate(value), path, depth + 1)
        else:
            self.structure[path] = id(value), [value]  # which keeps the id its own
            if depth < _DEPTH and _has_settings(value):
                self._containers.append(vars(value))
                self._visit_items(vars(value).items(), path, depth + 1)

    def _visit_items(self, items: Iterable[tuple[Any, Any]], path: str, depth: int) -> None:
        for key, item in items:
            self._visit(item, f"{path}.{key}" if path else str(key), depth)

    def is_current(self) -> bool:
        try:
            is_same = self._containers == self._copies
        except (RuntimeError, ValueError):  # another tensor or array is in the place of one
            return False
        versions = [x._version for x in self._others]
        return is_same and versions == self._versions and all(map(_Weight.is_current, self._weights.values()))

    def first_difference(self, earlier: "Snapshot") -> str | None:
        """The path of an attribute that a refit could not bring up to date."""
        paths = {**earlier.structure, **self.structure}
        changed = (path for path in paths if self.structure.get(path) != earlier.structure.get(path))
        return next(changed, None)

    def changed_since(self, earlier: "Snapshot") -> dict[str, torch.Tensor]:
        """The tensors whose values may differ, given the same structure."""
        versions = dict(zip(map(id, earlier._others), earlier._versions, strict=True))

        def is_same(name: str, x: torch.Tensor) -> bool:
            if x is not earlier.tensors[name]:
                return False
            if name in earlier._weights:
                return earlier._weights[name].is_current()
            return x.is_inference() or versions[id(x)] == x._version

        return {name: x for name, x in self.tensors.items() if not is_same(name, x)}

    @contextlib.contextmanager
    def only_read(self) -> Iterator[None]:
        """Asking for a tensor's address takes its mark off too, which must not count as a write."""
        marked = [weight.view for weight in self._weights.values() if _is_marked(weight.view)]
        try:
            yield
        finally:
            with _marking:
                for tensor in marked:
                    _mark(tensor)
