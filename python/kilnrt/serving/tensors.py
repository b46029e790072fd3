"""Between Triton's tensors and NumPy's arrays, with no copy.

It goes by DLPack, because beside NumPy 2 Triton 2.51's own conversions silently give wrong values.
"""

import ctypes
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

_USED = b"used_dltensor"  # a capsule keeps the address of its name
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


def array_of(tensor: Any) -> Any:
    return np.from_dlpack(tensor)


def tensor_of(name: str, array: Any) -> Any:
    capsule = array.__dlpack__()
    tensor = triton.Tensor.from_dlpack(name, capsule)
    # Triton misspells the name of a capsule that it has taken over, and NumPy would log an error for each.
    _rename(capsule, _USED)
    return tensor
