"""A module that stands wherever its model stood, and keeps engines for it."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .errors import FormatError, InputError
from .settings import translate


class MutableModule:
    """The model, with a `forward` that compiles itself. The settings are those of kilnrt.compile.

    It is an instance of the model's class, and shares all its attributes. It compiles on the first call,
    makes an axis dynamic once it has seen its size change, and refits when weights have changed.
    """

    __slots__ = ()
    _kilnrt_variants: Any
    _kilnrt_forward: Callable[..., Any]

    def __new__(cls, pytorch_model: Any, **settings: Any) -> "MutableModule":
        import torch

        from .pytorch.variants import Variants

        if isinstance(pytorch_model, MutableModule):
            pytorch_model = pytorch_model.original_model
        if not isinstance(pytorch_model, torch.nn.Module):
            raise TypeError(f"expected an nn.Module, got {type(pytorch_model).__name__}")
        # Torch-TensorRT hands these to torch.export.
        for name in (
            "allow_complex_guards_as_runtime_asserts",
            "prefer_deferred_runtime_asserts_over_guards",
        ):
            settings.pop(name, None)
        own = translate(settings)
        if given := own.keys() & {"dynamic_shapes", "kwarg_inputs"}:
            raise InputError(
                f"a MutableModule learns {min(given)} from its calls: see set_expected_dynamic_shape_range"
            )
        return _around(Variants(pytorch_model, own))

    def __init__(self, pytorch_model: Any, **settings: Any) -> None:
        """The model is whole already."""

    # A property, so that it comes before any `forward` among the attributes that it shares.
    @property
    def forward(self) -> Callable[..., Any]:
        return self._kilnrt_forward

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "_kilnrt_forward", function)

    @property
    def original_model(self) -> Any:
        """It has the same weights and attributes, and runs in PyTorch."""
        return self._kilnrt_variants.model

    @property
    def compiled_modules(self) -> list[Any]:
        """What kilnrt.compile has given so far. Each takes the tensors among a call's arguments."""
        return list(self._kilnrt_variants.modules)

    def set_expected_dynamic_shape_range(
        self, args_dynamic_shape: Sequence[Any], kwargs_dynamic_shape: Mapping[str, Any]
    ) -> None:
        """Says ahead which sizes will vary, as torch.export's dynamic_shapes does. Any may be left out."""
        if not isinstance(args_dynamic_shape, Sequence) or not isinstance(kwargs_dynamic_shape, Mapping):
            raise InputError("expected a tuple for the positional arguments, and a dict for the others")
        self._kilnrt_variants.expected = args_dynamic_shape, kwargs_dynamic_shape
        self._kilnrt_variants.reset()

    def compile(self) -> None:
        """Drops the engines, so that the next call builds anew."""
        self._kilnrt_variants.reset()

    def refit_gm(self) -> None:
        """Refits all weights now. Only a write from outside PyTorch needs it."""
        self._kilnrt_variants.refit()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Pickles the model with its engines."""
        import torch

        torch.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "MutableModule":
        """Unpickles what `save` wrote, which runs whatever code the file asks for."""
        import torch

        module = torch.load(path, weights_only=False)
        if not isinstance(module, MutableModule):
            raise FormatError(f"{path} holds a {type(module).__name__}, not a MutableModule")
        return module

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _around, (self._kilnrt_variants,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MutableModule":
        return _around(copy.deepcopy(self._kilnrt_variants, memo))


@functools.lru_cache(maxsize=256)
def _subclass(model_class: Any) -> Any:
    """Pipelines go by a class's name and module, so it has the model's."""
    members = {name: getattr(model_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        name: vars(c)[name]
        for c in reversed(model_class.__mro__)
        for name in ("save", "load")
        if name in vars(c)
    }
    members["__slots__"] = "_kilnrt_variants", "_kilnrt_forward"
    return type(model_class)(model_class.__name__, (MutableModule, model_class), members)


def _around(variants: Any) -> Any:
    model = variants.model

    @functools.wraps(model.forward)  # callers inspect its signature
    def forward(*args: Any, **kwargs: Any) -> Any:
        return variants(args, kwargs)

    model_class: Any = type(model)
    module = object.__new__(_subclass(model_class))
    for name, value in (
        ("__dict__", vars(model)),
        ("_kilnrt_variants", variants),
        ("_kilnrt_forward", forward),
    ):
        object.__setattr__(module, name, value)
    return module
