"""The strides of inputs. An engine takes values alone, but eager's answer can depend on where they lie."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import FormatError, InputError
from . import arrays


def _is_joined(x: Any, axes: Sequence[int]) -> bool:
    pairs = itertools.pairwise(axis for axis in axes if x.shape[axis] != 1)
    return all(x.stride(outer) == x.stride(inner) * x.shape[inner] for outer, inner in pairs)


def _mismatch(x: Any, need: dict[str, Any]) -> str | None:
    """What the tensor should have had, in words."""
    if need.get("offset", x.storage_offset()) != x.storage_offset():
        return f"a storage offset of {need['offset']}"
    if need.get("copied") and x.is_contiguous():
        return "strides that are not contiguous"
    if "strides" in need:
        axes = zip(x.shape, x.stride(), need["strides"], strict=True)
        if any(size != 1 and ours != theirs for size, ours, theirs in axes):
            return f"the strides {tuple(need['strides'])}"
    if "order" in need:
        # Eager's operators give their results the order that empty_like does.
        import torch

        laid_out = x if need["dense"] else torch.empty_like(x, device="meta")
        if not laid_out.permute(need["order"]).is_contiguous():
            return f"{'dense ' * need['dense']}axes in the order {tuple(need['order'])}, outermost first"
    apart = next((axes for axes in need.get("joined", ()) if not _is_joined(x, axes)), None)
    return f"axes {tuple(apart)} that can be viewed as one" if apart else None


def _rearrange(x: Any, axes: Sequence[int]) -> None:
    sizes, strides = [1] * len(axes), [1] * len(axes)
    step = 1
    for at, axis in reversed(list(enumerate(axes))):
        sizes[at], strides[at] = (x.shape[axis], x.stride(axis)) if axis >= 0 else (1, step)
        step = sizes[at] * strides[at]
    x.as_strided_(sizes, strides)


class InputLayouts:
    """Acts on a signature's "input_layouts". Only torch's tensors have an eager answer to keep."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        try:
            self._entries = [(names.index(name), name, dict(e)) for name, e in json.loads(text).items()]
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise FormatError(f"the layouts of the model's inputs are malformed: {error}") from None

    @classmethod
    def of(cls, text: str | None, names: Sequence[str]) -> "InputLayouts | None":
        return cls(text, names) if text and text != "{}" else None

    def __str__(self) -> str:
        return json.dumps({name: entry for _, name, entry in self._entries})

    @property
    def changes_shapes(self) -> bool:
        return any("becomes" in entry for _, _, entry in self._entries)

    def check(self, inputs: Sequence[Any]) -> None:
        for index, name, entry in self._entries:
            x = inputs[index]
            if not arrays.is_torch(x):
                continue
            if "becomes" in entry and sum(x is other for other in inputs) > 1:
                raise InputError(f"input '{name}', whose shape the model changes, is passed twice")
            try:
                wanted = _mismatch(x, entry) if x.numel() else None
            except (IndexError, RuntimeError, ValueError):  # the engine says what is wrong with its rank
                continue
            if wanted:
                raise InputError(
                    f"input '{name}': the result of {entry['reader']} depends on its layout: expected "
                    f"{wanted}, as in the example, got strides {x.stride()}, offset {x.storage_offset()}"
                )

    def apply(self, inputs: Sequence[Any]) -> None:
        """Leaves the inputs as `t_`, `squeeze_` and their kin would have."""
        for index, _, entry in self._entries:
            if "becomes" in entry and arrays.is_torch(inputs[index]):
                _rearrange(inputs[index], entry["becomes"])


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    axes = sorted((abs(stride), size) for size, stride in zip(shape, strides, strict=True) if size != 1)
    reaches = itertools.accumulate((stride * (size - 1) for stride, size in axes), initial=0)
    if 0 in shape or all(reach < stride for (stride, _), reach in zip(axes, reaches, strict=False)):
        return False
    if axes[0][0] == 0:
        return True
    # Axes can also interleave without meeting.
    addresses = sum(np.ix_(*(np.arange(size) * stride for stride, size in axes)))
    return len(np.unique(addresses)) < np.size(addresses)


def _extent(x: Any) -> tuple[int, int]:
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _footprint(x: Any) -> Any:
    return arrays.footprint(x.data_ptr(), x.element_size(), x.shape, x.stride())


def shared_memory(values: Sequence[Any], written: Sequence[int]) -> tuple[int, int] | None:
    """The index of a written tensor and that of another, or its own, with which it shares an element."""
    if not written:
        return None
    import torch

    extents = {
        index: _extent(x)
        for index, x in enumerate(values)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested and x.numel()
    }
    for index in extents.keys() & written:
        x, (start, end) = values[index], extents[index]
        if not x.is_contiguous() and overlaps_itself(x.shape, x.stride()):
            return index, index
        for other, (low, high) in extents.items():
            is_near = low < end and start < high and other != index and values[other].device == x.device
            if is_near and np.shares_memory(_footprint(x), _footprint(values[other])):
                return index, other
    return None
