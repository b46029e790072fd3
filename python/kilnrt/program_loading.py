"""Defines the operators of saved programs before torch.export.load needs them, without importing torch."""

import importlib
import sys
from typing import Any

# torch.export.load imports this as it starts. `import torch` does not.
_LOADER = "torch.export.pt2_archive._package"


def _define_operators() -> None:
    importlib.import_module(f"{__package__}.pytorch.embedded")


class _Watcher:
    """A finder of modules that finds none."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name == _LOADER:
            _define_operators()


def install() -> None:
    if _LOADER in sys.modules:
        _define_operators()
    else:
        sys.meta_path.insert(0, _Watcher)
