"""Between Triton's requests and responses, and the flat calls of an engine's methods."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import triton_python_backend_utils as triton

from ..core.arrays import NumpyResults
from ..core.signature import as_shape
from ..engine import Engine
from ..errors import InputError
from .tensors import array_of, tensor_of


def success(outputs: Mapping[str, Any]) -> Any:
    return triton.InferenceResponse([tensor_of(name, x) for name, x in outputs.items()])


def failure(error: Exception) -> Any:
    code = triton.TritonError.INVALID_ARG if isinstance(error, InputError) else triton.TritonError.INTERNAL
    return triton.InferenceResponse(error=triton.TritonError(str(error) or type(error).__name__, code))


class Method:
    """A method's tensors, as Triton has them. One with no axis, or only the batch's, has an axis more."""

    def __init__(self, engine: Engine, is_batched: bool) -> None:
        info = engine.info
        self.name: str = info["method"]
        prefix = f"{self.name}." if len(info["methods"]) > 1 else ""
        self._ports = info["inputs"]
        self._kinds = [port["kind"] for port in info["signature"]["inputs"] if port["kind"] != "constant"]
        self._least_rank = 2 if is_batched else 1
        self.inputs = [prefix + port["name"] for port in self._ports]
        self._outputs = [prefix + port["own_name"] for port in info["outputs"]]
        self._outputs += [f"{prefix}updated_{port['name']}" for port in self._ports if port["updated"]]

    def read(self, request: Any) -> list[Any]:
        """The inputs, in Triton's own memory unless the model changes them."""
        given = {tensor.name(): tensor for tensor in request.inputs()}
        if given.keys() != set(self.inputs):
            raise InputError(f"method '{self.name}' takes the inputs {self.inputs}, got {sorted(given)}")
        return list(map(self._input, map(given.get, self.inputs), self._ports, self._kinds))

    def _input(self, tensor: Any, port: dict[str, Any], kind: str) -> Any:
        if not tensor.is_cpu():
            return tensor  # the engine reads it through DLPack
        array = array_of(tensor)
        if kind == "number":
            return as_shape(port["name"], array.item())
        if len(port["shape"]) < self._least_rank:
            array = array.reshape(array.shape[:-1])
        return array.copy() if port["updated"] else array

    def run(self, engine: Engine, inputs: Sequence[Any]) -> list[Any]:
        """`engine` is this method, in any session. The inputs that it changes follow its results."""
        runner = engine._runner
        return runner.run(inputs) + [NumpyResults().finish(inputs[index]) for index in runner.updated]

    def response(self, results: Sequence[Any]) -> Any:
        arrays = (x if x.ndim >= self._least_rank else x[..., None] for x in results)
        return success(dict(zip(self._outputs, arrays, strict=True)))


class Methods:
    def __init__(self, engine: Engine, is_batched: bool = False) -> None:
        self._methods = {name: Method(method, is_batched) for name, method in engine.methods.items()}

    def asked_for(self, request: Any) -> Method:
        """The one that the request's parameter `method` names, or else the one whose inputs it has."""
        names = list(self._methods)
        if (name := json.loads(request.parameters() or "{}").get("method")) is not None:
            if name not in self._methods:
                raise InputError(f"the engine has no method {name!r}; it has {names}")
            return self._methods[name]
        given = {tensor.name() for tensor in request.inputs()}
        found = [m for m in self._methods.values() if not given.isdisjoint(m.inputs) or len(names) == 1]
        if len(found) != 1:
            raise InputError(
                f"give the inputs of one of the methods {names}, or name it in the parameter 'method'"
            )
        return found[0]
