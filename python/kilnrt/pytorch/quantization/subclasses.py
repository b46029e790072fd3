"""Weights that are tensor subclasses, as torchao's are: they hold plain tensors, and spell out operators."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...errors import UnsupportedError
from ..program import rewrite


def is_quantized(value: Any) -> bool:
    return is_traceable_wrapper_subclass(value) and type(value).__module__.startswith("torchao.")


def with_plain_weights(program: Any) -> Any:
    """The program on the tensors that its quantised weights hold."""
    kinds = {type(x).__name__ for x in program.state_dict.values() if is_quantized(x)}
    if not kinds:
        return program
    try:
        return rewrite(program, {})
    except UnsupportedError:
        raise
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot spell out {', '.join(sorted(kinds))}: {error}") from error


def _parts(tensor: Any) -> Iterator[Any]:
    if not is_traceable_wrapper_subclass(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from _parts(getattr(tensor, name))


def plain_weights(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The same weights under the names that they have in such a program."""
    plain = {}
    for name, value in state_dict.items():
        if not is_quantized(value):
            plain[name] = value
            continue
        module, dot, leaf = name.rpartition(".")
        for index, part in enumerate(_parts(value)):
            plain[f"{module}{dot}parametrizations.{leaf}.original{index}"] = part
    return plain
