"""The engines behind a MutableModule: which one serves a call, and when to refit or build one."""

import contextlib
import threading
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .. import compiler
from ..core import arrays
from ..errors import Error, FallbackWarning, InputError, UnsupportedError
from ..progress import logger, stage
from .fallback import FallbackModule, takes
from .watch import CONSTANTS, Snapshot

# What differs in every call would otherwise be compiled for ever.
_MOST_ENGINES = 8  # for calls of one kind, and builds in a row that each serve one call


def _twin(model: torch.nn.Module) -> Any:
    """The model without its own hooks, which the MutableModule runs around the engine."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict())
    return twin


def _autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    return tuple((d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d))


def _sizes(leaf: Any) -> Sequence[Any]:
    """What may vary between the calls of one engine. An integer counts as one size."""
    if isinstance(leaf, torch.Tensor):
        return leaf.shape
    return (leaf,) if type(leaf) is int else ()


class _Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, dict(sorted(kwargs.items()))
        self.leaves, self.spec = tree_flatten((self.args, self.kwargs))
        self.casts = _autocasts()
        types = [(x.dtype, x.device, x.ndim) if isinstance(x, torch.Tensor) else type(x) for x in self.leaves]
        self.kind = self.spec, self.casts, *types
        self.sizes = list(map(_sizes, self.leaves))
        # Tracing takes a size that varies to be 2 or more, and the model may treat the others otherwise.
        self.fixed = [
            [min(size, 2) for size in sizes] if sizes or isinstance(x, torch.Tensor) else self._constant(x)
            for x, sizes in zip(self.leaves, self.sizes, strict=True)
        ]

    @staticmethod
    def _constant(leaf: Any) -> str | None:
        return repr(leaf) if isinstance(leaf, CONSTANTS) else None

    def ranges(self, expected: tuple[Any, Any]) -> list[Any]:
        """The user's dynamic shapes, for each leaf."""

        def spread(value: Any, given: Any) -> list[Any]:
            if isinstance(value, Mapping) and isinstance(given, Mapping):
                return [each for key, item in value.items() for each in spread(item, given.get(key))]
            if isinstance(value, list | tuple) and isinstance(given, list | tuple):
                padded = [*given, *[None] * len(value)]
                return [each for pair in zip(value, padded, strict=False) for each in spread(*pair)]
            return [(given or None) if isinstance(x, torch.Tensor) else None for x in tree_leaves(value)]

        return spread((self.args, self.kwargs), expected)


@dataclass
class _Variant:
    module: Any
    fixed: list[Any]  # as a _Call's
    taken: list[int]  # the leaves that it takes
    integers: dict[int, int]  # the other integer leaves, by their places

    def suits(self, call: _Call) -> bool:
        return call.fixed == self.fixed and all(call.leaves[at] == n for at, n in self.integers.items())


@dataclass
class _Kind:
    """The calls whose arguments have one nesting and the same types."""

    sizes: list[Sequence[Any]]  # of the first
    varying: set[tuple[int, int]] = field(default_factory=set)  # (leaf, axis)
    variants: list[_Variant] = field(default_factory=list)  # the newest first
    is_closed: bool = False  # no more are built


class Variants:
    def __init__(self, model: torch.nn.Module, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, {"share_weights": True, **settings}
        self.expected: tuple[Any, Any] | None = None
        self._kinds: dict[Any, _Kind] = {}
        self._snapshot: Snapshot | None = None
        self._idle_builds = self._calls = 0  # those that served one call or none; calls since the last
        self._change = ""  # the attribute that last made the engines useless
        self._lock = threading.RLock()

    @property
    def modules(self) -> list[Any]:
        return [variant.module for kind in self._kinds.values() for variant in kind.variants]

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            if self._snapshot:
                self._catch_up()
            return {"model": self.model, "settings": self.settings, "kinds": list(self._kinds.items())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Variants.__init__(self, state["model"], state["settings"])
        self._kinds = dict(state["kinds"])
        self._snapshot = Snapshot(self.model)

    def reset(self) -> None:
        with self._lock:
            self._kinds.clear()
            self._idle_builds = 0

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._needs_pytorch(args, kwargs):
            return self.model.forward(*args, **kwargs)
        call, unfit = _Call(args, kwargs), list[_Variant]()
        while isinstance(found := self._variant_for(call, unfit), _Variant):
            values = [call.leaves[at] for at in found.taken]
            try:
                return found.module(*values)
            except InputError:
                if takes(found.module, values):
                    raise
                unfit.append(found)
        # If this fails too, the fault was the call's, and says nothing of the next.
        result = self.model.forward(*args, **kwargs)
        if found is not None:
            with self._lock:
                self._kinds.setdefault(call.kind, _Kind(call.sizes)).is_closed = True
            name = type(self.model).__name__
            warnings.warn(f"{name} runs in PyTorch for such calls: {found}", FallbackWarning, stacklevel=3)
        return result

    def _needs_pytorch(self, args: Any, kwargs: Any) -> bool:
        """To train the model, or to trace it."""
        if torch.compiler.is_compiling() or arrays.is_traced(()):
            return True
        return torch.is_grad_enabled() and (
            self.model.training
            or any(getattr(x, "requires_grad", False) for x in tree_leaves((args, kwargs)))
        )

    def _variant_for(self, call: _Call, unfit: list[_Variant]) -> _Variant | str | None:
        """Or else why there is none, unless that has been said."""
        with self._lock:
            self._catch_up()
            self._calls += 1
            kind = self._kinds.setdefault(call.kind, _Kind(call.sizes))
            for variant in kind.variants:
                if variant.suits(call) and not any(variant is other for other in unfit):
                    return variant
            if kind.is_closed:
                return None
            try:
                variant = self._build(call, kind)
            except Exception as error:
                is_settings = isinstance(error, Error) and not isinstance(error, UnsupportedError)
                is_urgent = isinstance(error, Warning | MemoryError | torch.OutOfMemoryError)
                if is_settings or is_urgent or self.settings.get("require_full_compilation"):
                    raise
                return str(error)
            kind.variants.insert(0, variant)
            return variant

    def _catch_up(self) -> None:
        """Brings the engines up to date with the model, or drops them."""
        if self._snapshot and self._snapshot.is_current():
            return
        earlier, self._snapshot = self._snapshot, Snapshot(self.model)
        if earlier is None:
            return
        if (path := self._snapshot.first_difference(earlier)) is not None:
            logger.info("%s has changed, so the model will be compiled again", path)
            self._change = path
            self._kinds.clear()
        else:
            self.refit(self._snapshot.changed_since(earlier))

    def refit(self, weights: Mapping[str, torch.Tensor] | None = None) -> None:
        with self._lock:
            if weights is None:
                self._catch_up()
                weights = dict([*self.model.named_parameters(), *self.model.named_buffers()])
            if not weights or not self.modules or not self._snapshot:
                return
            kinds, self._kinds = self._kinds, {}  # an interrupted refit leaves no engine out of date
            try:
                with stage(f"refitting {len(weights)} weights"), self._snapshot.only_read():
                    for kind in kinds.values():
                        for variant in kind.variants:
                            variant.module.refit(weights)
                self._kinds = kinds
            except Error as error:
                logger.info("the model will be compiled again, since it cannot be refitted: %s", error)

    def _check_worth_building(self, call: _Call, kind: _Kind) -> None:
        if odd := [x for x in call.leaves if not isinstance(x, (torch.Tensor, *CONSTANTS))]:
            advice = (
                ". Generate with kilnrt.compile_generator" if type(odd[0]).__name__.endswith("Cache") else ""
            )
            raise UnsupportedError(
                f"an argument is a {type(odd[0]).__name__}, which no engine can take{advice}"
            )
        if len(kind.variants) >= _MOST_ENGINES:
            raise UnsupportedError(
                f"{_MOST_ENGINES} engines have not covered the arguments. Pass numbers that vary as tensors"
            )
        if self._idle_builds >= _MOST_ENGINES:
            raise UnsupportedError(f"its attribute {self._change} changes between all calls")

    def _build(self, call: _Call, kind: _Kind) -> _Variant:
        self._check_worth_building(call, kind)
        self._idle_builds = self._idle_builds + 1 if self._calls <= 1 and not self.modules else 0
        self._calls = 0
        for at, (first, sizes) in enumerate(zip(kind.sizes, call.sizes, strict=True)):
            kind.varying |= {(at, axis) for axis, size in enumerate(sizes) if size != first[axis]}

        shapes: list[Any] = []
        for at, (leaf, sizes) in enumerate(zip(call.leaves, call.sizes, strict=True)):
            axes = {
                axis: torch.export.Dim.AUTO
                for axis, n in enumerate(sizes)
                if (at, axis) in kind.varying and n > 1
            }
            shapes.append((axes or None) if isinstance(leaf, torch.Tensor) else axes.get(0))
        # The user's ranges are for the first engine. A call outside them gets one of its own.
        is_first = not any(variant.fixed == call.fixed for variant in kind.variants)
        if self.expected and is_first and all(n > 1 for n in self._expected_sizes(call)):
            shapes = call.ranges(self.expected)
        assert self._snapshot is not None
        with self._snapshot.only_read():
            try:
                variant = self._compile(call, shapes)
            except UnsupportedError as error:
                if shapes.count(None) == len(shapes):
                    raise
                logger.info("the sizes stay fixed, since with dynamic ones %s", error)
                variant = self._compile(call, [None] * len(shapes))
        # A model may set attributes of its own in its first call.
        self._snapshot = Snapshot(self.model)
        return variant

    def _expected_sizes(self, call: _Call) -> list[int]:
        """Those of the call that the user has said will vary."""
        pairs = zip(call.sizes, call.ranges(self.expected or ((), {})), strict=True)
        axes = [(sizes, r.items() if isinstance(r, Mapping) else enumerate(r)) for sizes, r in pairs if r]
        return [sizes[axis] for sizes, dims in axes for axis, dim in dims if dim is not None]

    def _compile(self, call: _Call, shapes: list[Any]) -> _Variant:
        taken = [
            at for at, x in enumerate(call.leaves) if isinstance(x, torch.Tensor) or shapes[at] is not None
        ]
        dynamic = tuple(shapes[at] for at in taken)
        twin = _twin(self.model)
        forward = twin.forward

        def flat(*values: Any) -> Any:
            given = dict(zip(taken, values, strict=True))
            args, kwargs = tree_unflatten([given.get(at, x) for at, x in enumerate(call.leaves)], call.spec)
            with contextlib.ExitStack() as regions:
                for cast in call.casts:
                    regions.enter_context(torch.autocast(*cast))
                return forward(*args, **kwargs)

        twin.forward = flat
        # Tracing records only the regions of autocast that it enters itself.
        with contextlib.ExitStack() as regions, torch.inference_mode(False):
            for device, _ in call.casts:
                regions.enter_context(torch.autocast(device, enabled=False))
            examples = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in call.leaves]
            module = compiler.compile(
                twin,
                [examples[at] for at in taken],
                dynamic_shapes=(dynamic,) if any(shape is not None for shape in dynamic) else None,
                **self.settings,
            )
        if module.written_weights if isinstance(module, FallbackModule) else module.info["state"]:
            raise UnsupportedError("it writes to its own buffers, which an engine would do to copies of them")
        integers = {at: x for at, x in enumerate(call.leaves) if type(x) is int and at not in taken}
        return _Variant(module, call.fixed, taken, integers)
