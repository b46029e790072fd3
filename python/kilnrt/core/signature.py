"""Between a model's arguments and results, and the flat lists of tensors that its engine takes and gives."""

import contextlib
import math
import operator
from collections.abc import Sequence
from typing import Any

from ..errors import FormatError, InputError
from . import trees
from .arrays import Number, as_complex, as_pairs, is_symbolic, is_torch
from .trees import Tree


def _constant(port: dict[str, Any]) -> Any:
    return float(port["float"]) if "float" in port else port.get("value")


def as_shape(name: str, value: Any) -> Number:
    if (type(value) is int and 0 <= value < 2**63) or is_symbolic(value):
        return Number(value)
    with contextlib.suppress(TypeError):
        if 0 <= operator.index(value) < 2**63:
            return Number(operator.index(value))
    raise InputError(f"input '{name}': expected an integer of 0 or more, got {value!r}")


def _is_same(value: Any, fixed: Any) -> bool:
    """The type matters, because it steers promotion. -0.0 is not 0.0, and NaN equals itself."""
    if type(value) is not type(fixed):
        return type(fixed) is int and is_symbolic(value) and not is_torch(value) and bool(value == fixed)
    if type(fixed) is float and math.isnan(fixed):
        return math.isnan(value)
    if type(fixed) is float and fixed == 0:
        return bool(value == 0) and math.copysign(1, value) == math.copysign(1, fixed)
    return bool(value == fixed)


def _check_constant(port: dict[str, Any], value: Any) -> None:
    fixed = _constant(port)
    if not _is_same(value, fixed):
        got = repr(value) if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
        raise InputError(
            f"input '{port['name']}': expected {fixed!r}, as when the model was exported, got {got}"
        )


class Signature:
    def __init__(self, described: dict[str, Any], specs: tuple[Any, Any] | None = None) -> None:
        """`specs` are the program's own TreeSpecs, which know classes that a file cannot name."""
        self._inputs, self._outputs = described["inputs"], described["outputs"]
        try:
            arguments, self._results = self._trees(described, specs)
            self._positional, keywords = (part.children for part in arguments.children)
            self._keywords = dict(zip(arguments.children[1].keys or [], keywords, strict=True))
            if (arguments.leaf_count(), self._results.leaf_count()) != (
                len(self._inputs),
                len(self._outputs),
            ):
                raise ValueError("it has the wrong number of leaves")
        except (LookupError, RecursionError, TypeError, ValueError) as error:
            raise FormatError(
                f"the nesting of the model's arguments or results is malformed: {error}"
            ) from None
        names = described["argument_names"] or [port["name"] for port in self._inputs]
        self._names = [*names, *map(str, range(len(names), len(self._positional)))][: len(self._positional)]

        self._takes_tensors = all(port["kind"] == "tensor" for port in self._inputs)
        self._gives_tensors = all(port["kind"] == "tensor" for port in self._outputs)
        is_flat = not self._keywords and all(tree.kind is None for tree in self._positional)
        # A call with this many positional arguments needs no flattening.
        self.flat_count = len(self._inputs) if is_flat and self._takes_tensors else -1

    def _trees(self, described: dict[str, Any], specs: tuple[Any, Any] | None) -> tuple[Tree, Tree]:
        if specs is not None:
            return trees.from_spec(specs[0]), trees.from_spec(specs[1])
        if described["in_spec"]:
            return trees.from_json(described["in_spec"]), trees.from_json(described["out_spec"])
        # A network that was built by hand.
        inputs, outputs = (Tree(tuple, [Tree() for _ in ports]) for ports in (self._inputs, self._outputs))
        return Tree(tuple, [inputs, Tree(dict, keys=[])]), outputs

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        # As in a Python call, the last positional arguments may come by name.
        by_name = self._names[len(args) :]
        if len(args) > len(self._names) or kwargs.keys() != {*by_name, *self._keywords}:
            expected = ", ".join([*self._names, *(f"{name}=" for name in self._keywords)])
            got = f"{len(args)} positional" + "".join(f", {name}=" for name in kwargs)
            count = len(self._names) + len(self._keywords)
            raise InputError(f"expected {count} argument{'s' * (count != 1)} ({expected}), got {got}")
        leaves: list[Any] = []
        values = [*args, *(kwargs[name] for name in by_name)]
        for tree, value, name in zip(self._positional, values, self._names, strict=True):
            tree.flatten(value, name, leaves)
        for name, tree in self._keywords.items():
            tree.flatten(kwargs[name], name, leaves)
        if self._takes_tensors:
            return leaves

        tensors = []
        for port, leaf in zip(self._inputs, leaves, strict=True):
            if port["kind"] == "constant":
                _check_constant(port, leaf)
            elif port["kind"] == "complex":
                tensors.append(as_pairs(leaf, f"input '{port['name']}'"))
            else:
                tensors.append(leaf if port["kind"] == "tensor" else as_shape(port["name"], leaf))
        return tensors

    def nest(self, tensors: Sequence[Any]) -> Any:
        if self._gives_tensors:
            return tensors[0] if self._results.kind is None else self._results.build(iter(tensors))
        remaining = iter(tensors)
        leaves = []
        for port in self._outputs:
            leaf = _constant(port) if port["kind"] == "constant" else next(remaining)
            leaf = as_complex(leaf) if port["kind"] == "complex" else leaf
            leaves.append(leaf.item() if port["kind"] == "number" else leaf)
        return self._results.build(iter(leaves))
