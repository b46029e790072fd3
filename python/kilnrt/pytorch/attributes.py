"""The plain attributes of a model, which the code around it reads, and which a compiled module keeps."""

import contextlib
import inspect
import io
import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

_SIMPLE = bool, int, float, str, type(None)


class DeviceName(str):
    """An engine's device is text, and a model's is a torch.device. This serves as either."""

    @property
    def type(self) -> str:
        return torch.device(self.removesuffix("-emulated")).type

    def __eq__(self, other: object) -> bool:
        return str(self) == (str(other) if isinstance(other, torch.device) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _PlainPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> None:
        if isinstance(value, torch.Tensor | torch.nn.Module):
            raise pickle.PicklingError


def _is_plain(value: Any) -> bool:
    """It keeps no weight alive, and leaves the compiled module fit to be pickled."""
    try:
        _PlainPickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return not callable(value)


def _outline(module: torch.nn.Module) -> SimpleNamespace:
    """The numbers and the text in a submodule, such as `in_features`."""
    simple = {name: x for name, x in vars(module).items() if isinstance(x, _SIMPLE) and name[0] != "_"}
    return SimpleNamespace(**simple, **{name: _outline(child) for name, child in module.named_children()})


def plain_attributes(model: torch.nn.Module) -> dict[str, Any]:
    found = {
        name: x
        for cls in reversed(type(model).__mro__)
        for name, x in vars(cls).items()
        if isinstance(x, _SIMPLE)
    }
    found |= vars(model)
    for name in ("config", "dtype"):  # often properties
        with contextlib.suppress(Exception):
            found[name] = getattr(model, name)
    plain = {name: x for name, x in found.items() if name[0] != "_" and _is_plain(x)}
    return plain | {name: _outline(child) for name, child in model.named_children()}


def unused_defaults(model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The simple defaults of the parameters that the example leaves out."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())[len(args) :]
    except ValueError:
        return {}
    return {p.name: p.default for p in parameters if p.name not in kwargs and isinstance(p.default, _SIMPLE)}


class StandsIn(torch.nn.Module):
    """A compiled module, with what it has been told of its model."""

    _attributes: Mapping[str, Any] = {}
    _defaults: Mapping[str, Any] = {}

    def stand_in_for(self, model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._attributes, self._defaults = plain_attributes(model), unused_defaults(model, args, kwargs)
        if isinstance(device := getattr(model, "device", None), torch.device):
            self.device = DeviceName(getattr(self, "device", device))

    def without_defaults(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A caller may spell out what the example left to its default."""
        defaults = self._defaults
        return {
            name: x
            for name, x in kwargs.items()
            if not (name in defaults and type(x) is type(defaults[name]) and x == defaults[name])
        }

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name not in self._attributes:
                raise
            return self._attributes[name]
