"""Stand-ins, while a model is exported, for the functions of torchvision that ask Python about data.

They give the same results for any number of boxes, none included.
"""

import builtins
import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor


@torch.library.custom_op("kilnrt::grouped_nms", mutates_args=())
def grouped_nms(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    """As nms, where a box suppresses only those of its own group."""
    stays = torch.zeros_like(scores, dtype=torch.bool)
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        stays[members[torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[stays[order]]


@grouped_nms.register_fake
def _(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """torchvision keeps few boxes' classes apart by moving them, which rounds them, and many by a loop."""
    most = 4000 if boxes.is_cpu else 100_000
    moves = torch.scalar_tensor(boxes.numel(), dtype=torch.int64, device=boxes.device) <= most
    farthest = torch.cat([boxes.flatten(), boxes.new_full((1,), -math.inf)]).max()
    offsets = torch.where(moves, idxs.to(boxes.dtype) * (farthest + 1), 0)
    return grouped_nms(boxes + offsets[:, None], scores, torch.where(moves, 0, idxs), iou_threshold)


def _topk_min(x: Tensor, most: int, axis: int) -> Any:
    return torch.sym_min(x.shape[axis], most)


def _decode(coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    decoded = coder.decode_single(codes, torch.cat(list(boxes)))
    return decoded.unflatten(1, (decoded.shape[1] // 4, 4))


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) else builtins.len(x)


def _least(*numbers: Any) -> Any:
    return functools.reduce(torch.sym_min, numbers[0] if len(numbers) == 1 else numbers)


def _batch_images(transform: Any, images: Sequence[Tensor], size_divisible: int = 32) -> Tensor:
    largest = (functools.reduce(torch.sym_max, (x.shape[axis] for x in images)) for axis in (1, 2))
    height, width = ((size + size_divisible - 1) // size_divisible * size_divisible for size in largest)
    margins = [(0, width - x.shape[2], 0, height - x.shape[1]) for x in images]
    return torch.stack(list(map(torch.constant_pad_nd, images, margins)))


def _setup_scales(features: Sequence[Tensor], image_shapes: Any, scale: int, level: int) -> Any:
    """Like eager, which keeps those of its first call, it goes by the sizes of the example."""

    def example(size: Any) -> int:
        return size if isinstance(size, int) else size.node.hint

    height = max(example(shape[0]) for shape in image_shapes)
    levels = [-round(math.log2(example(feature.shape[-2]) / height)) for feature in features]
    mapper = sys.modules["torchvision.ops.poolers"].initLevelMapper(levels[0], levels[-1], scale, level)
    return [2.0**-each for each in levels], mapper


def _stretch(masks: Tensor, axis: int, first: Tensor, last: Tensor, size: int) -> Tensor:
    """Interpolates each mask linearly over the pixels from its first to its last, of `size`. Others are 0."""
    shape = [1, 1, 1]
    shape[axis] = size
    first, last, side = first[:, None, None], last[:, None, None], masks.shape[axis]
    pixel = torch.arange(size, device=masks.device).view(shape)
    step = masks.new_full((), side) / (last - first + 1).clamp(min=1)
    source = (step * (pixel - first + 0.5) - 0.5).clamp(min=0)
    below = source.long().clamp(max=side - 1)
    weight = source - below

    def at(index: Tensor) -> Tensor:
        return masks.gather(axis, index.expand(*masks.shape[:axis], size, *masks.shape[axis + 1 :]))

    blend = at(below) * (1 - weight) + at((below + 1).clamp(max=side - 1)) * weight
    return torch.where((pixel >= first) & (pixel <= last), blend, 0)


def _paste_masks(masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1) -> Tensor:
    heads = sys.modules["torchvision.models.detection.roi_heads"]
    padded, scale = heads.expand_masks(masks, padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)
    rows = _stretch(
        padded[:, 0] if masks.dtype == torch.float64 else padded[:, 0].float(), 2, left, right, img_shape[1]
    )
    return _stretch(rows, 1, top, bottom, img_shape[0])[:, None].to(masks.dtype)


_STAND_INS: dict[str, dict[str, Any]] = {
    "torchvision.ops.boxes": {"batched_nms": _batched_nms},
    "torchvision.ops.poolers": {"_setup_scales": _setup_scales},
    "torchvision.models.detection._utils": {"_topk_min": _topk_min},
    "torchvision.models.detection.roi_heads": {"paste_masks_in_image": _paste_masks},
}


# Methods, and those of Python's builtins that would fix a size.
_MEMBERS = {
    "models.detection._utils.BoxCoder.decode": _decode,
    "models.detection.transform.GeneralizedRCNNTransform.batch_images": _batch_images,
    "models.detection.transform.min": _least,
    "ops.poolers.len": _length,
}


@contextlib.contextmanager
def traceable_detection() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if all(name in sys.modules for name in _STAND_INS):
            namespaces = [vars(m) for m in list(sys.modules.values()) if isinstance(m, type(sys))]
            for home, functions in _STAND_INS.items():
                for name, stand_in in functions.items():
                    original = getattr(sys.modules[home], name, stand_in)
                    # Also where a model has imported it by name.
                    for names in [names for names in namespaces if names.get(name) is original]:
                        names[name] = stand_in
                        stack.callback(names.__setitem__, name, original)
            for name, member in _MEMBERS.items():
                stack.enter_context(mock.patch(f"torchvision.{name}", member, create=True))
        yield
