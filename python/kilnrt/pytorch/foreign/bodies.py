"""Traces what one node stands for, as a graph that the converter takes in the node's place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from ...errors import UnsupportedError
from ..partition import reads_strides, tensors_of


@contextlib.contextmanager
def faking(node: Node) -> Iterator[None]:
    """Computes with the node's traced values. Raises UnsupportedError if that fails, or assumes anything."""
    try:
        mode = next(x for each in (*node.all_input_nodes, node) for x in tensors_of(each)).fake_mode
        guards = getattr(mode.shape_env, "guards", [])
        known = len(guards)
        with mode, enable_python_dispatcher(), torch.no_grad():
            yield
    except UnsupportedError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise UnsupportedError(f"it cannot be traced and compiled: {cause}") from error
    if len(guards) > known:
        raise UnsupportedError(f"its body assumes {guards[known].expr}, which the model does not")


def traced(node: Node, function: Callable[..., Any]) -> GraphModule:
    """The function on the node's arguments. It takes node.all_input_nodes, and needs `faking`."""
    operands = node.all_input_nodes

    def body(*values: Any) -> list[Any]:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(operands, values, strict=True)).__getitem__)
        return list(tree_leaves(function(*args, **kwargs)))

    # The engine hands over dense tensors. Their axes keep their order in memory, which a kernel may assume.
    values = [operand.meta["val"] for operand in operands]
    module = make_fx(body)(*(torch.empty_like(x) if isinstance(x, torch.Tensor) else x for x in values))
    for inner in module.graph.nodes:
        if reads_strides(inner):
            raise UnsupportedError("it needs a view that is given by strides")
        inner.meta["stack_trace"] = node.meta.get("stack_trace")
    return module


def _on_copies(op: Any, _all_bases: list[Any], **arguments: Any) -> Any:
    return auto_functionalized_v2_dense(op, (), _all_bases=[x.clone() for x in _all_bases], **arguments)


def without_wrapper(node: Node) -> GraphModule:
    """PyTorch's rewriting wraps an operator that writes in `auto_functionalized_v2`, which copies first."""
    if any(isinstance(result, list | tuple) for result in node.meta["val"]):
        raise UnsupportedError("it both writes to an argument and gives a list")
    with faking(node):
        return traced(node, _on_copies)
