"""Tells PyTorch's tracer the shapes that some composite operators give.

Left to itself it finds them by running their parts. For a recurrent layer that is slow and fixes the
sequence's length, and in PyTorch 2.11 it gives an LSTM's final state an axis too many. The others check their
arguments' values, which stops it.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

aten = torch.ops.aten
_KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
_lock = threading.RLock()


def _recurrent(x: Any, state: Any, *others: Any) -> Any:
    *_, bidirectional, _batch_first = others
    parts = [state] if isinstance(state, torch.Tensor) else state
    output = x.new_empty(*x.shape[:2], parts[0].shape[2] * (2 if bidirectional else 1))
    return output, *(x.new_empty(part.shape) for part in parts)


def _quantile(x: Any, q: Any, dim: int | None = None, keepdim: bool = False, **_: Any) -> Any:
    return x.new_empty((*getattr(q, "shape", ()), *x.sum(dim, keepdim=keepdim).shape))


def _covariance(x: Any, **_: Any) -> Any:
    shape = (x.shape[0], x.shape[0]) if x.ndim == 2 and x.shape[0] != 1 else ()
    return x.new_empty(shape, dtype=torch.result_type(x, 1.0))


_RESULTS: dict[Any, Any] = {
    **dict.fromkeys([aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input], _recurrent),
    **dict.fromkeys([aten.quantile.default, aten.quantile.scalar], _quantile),
    **dict.fromkeys([aten.nanquantile.default, aten.nanquantile.scalar], _quantile),
    **dict.fromkeys([aten.cov.default, aten.corrcoef.default], _covariance),
}


def _empty_results(op: Any, by_parts: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    # Where the parts would be recorded or really run, they are what is wanted.
    if get_proxy_mode() is not None or not torch._subclasses.fake_tensor.is_fake(x):
        return by_parts(x, *args, **kwargs)
    return _RESULTS[op](x, *args, **kwargs)


@contextlib.contextmanager
def shapes_alone() -> Iterator[None]:
    with _lock:
        before = {op: dict(op.py_kernels) for op in _RESULTS}
        try:
            for op, kernels in before.items():
                native = {_KEYS[0]: functools.partial(op._op_dk, _KEYS[0])}
                for key, kernel in (native | kernels).items():
                    if key in _KEYS:
                        op.py_kernels[key] = functools.partial(_empty_results, op, kernel)
                op._dispatch_cache.clear()
            yield
        finally:
            for op, kernels in before.items():
                op.py_kernels.clear()
                op.py_kernels.update(kernels)
                op._dispatch_cache.clear()
