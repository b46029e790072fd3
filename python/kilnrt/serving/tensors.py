"""Between Triton's tensors and NumPy's arrays, with no copy.

It goes by DLPack, because beside NumPy 2 Triton 2.51's own conversions silently give wrong values.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from ..core import arrays

_USED = b"used_dltensor"  # a capsule keeps the address of its name
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


def array_of(tensor: Any) -> Any:
    """Of a tensor on the host."""
    lent = arrays.borrow(tensor, f"input '{tensor.name()}'")
    if lent.dtype != "bfloat16":
        return lent.holder
    layout = {"version": 3, "typestr": "<u2", "shape": tuple(lent.shape), "data": (lent.address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout, holder=lent)).view(arrays.BFLOAT16_BITS)


def tensor_of(name: str, array: Any) -> Any:
    capsule = array.__dlpack__()
    tensor = triton.Tensor.from_dlpack(name, capsule)
    # Triton misspells the name of a capsule that it has taken over, and NumPy would log an error for each.
    _rename(capsule, _USED)
    return tensor
