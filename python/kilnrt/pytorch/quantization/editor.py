"""Changes a copy of an ExportedProgram in place, which is far quicker than tracing it again."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export.graph_signature import (
    ConstantArgument,
    ExportGraphSignature,
    InputKind,
    InputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node, map_arg

from ...errors import InputError
from ...inputs import arguments_of
from ..coverage import writes
from ..fallback import signature_of

_WEIGHTS = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR


class Editor:
    def __init__(self, program: Any) -> None:
        self._program = program
        self.graph = copy.deepcopy(program.graph)
        # Copying renames a node that is called like one of Python's own functions.
        for node, original in zip(self.graph.nodes, program.graph.nodes, strict=True):
            node.name = original.name
        inputs = self.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(inputs, program.graph_signature.input_specs, strict=True))
        self._tensors = {**program.state_dict, **program.constants}
        self._mode: Any = detect_fake_mode([node.meta.get("val") for node in inputs])
        self._was_used = {node for node in inputs if node.users}
        self._written = {spec.target for spec in program.graph_signature.output_specs}

    def name_of(self, weight: Node) -> str:
        return str(self._specs[weight].target)

    def weight(self, node: Any) -> torch.Tensor | None:
        """The tensor, if the node is a weight that the program only reads."""
        spec = self._specs.get(node) if isinstance(node, Node) else None
        if spec is None or spec.kind not in _WEIGHTS or spec.target in self._written:
            return None
        return None if any(map(writes, node.users)) else self._tensors[spec.target].detach()

    def add_weight(self, name: str, tensor: torch.Tensor) -> Node:
        first_other = next(
            n for n in self.graph.nodes if n not in self._specs or self._specs[n].kind != InputKind.PARAMETER
        )
        with self.graph.inserting_before(first_other):
            node = self.graph.placeholder("b_" + "".join(c if c.isalnum() else "_" for c in name))
        node.target = node.name
        node.meta["val"] = self._mode.from_tensor(tensor, static_shapes=True)
        self._specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True)
        self._tensors[name] = tensor
        return node

    def call(self, user: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a call just before `user`, from whose place in the model it then comes."""
        with self.graph.inserting_before(user):
            node = self.graph.call_function(op, args, kwargs)
        node.meta = {key: user.meta[key] for key in ("stack_trace", "nn_module_stack") if key in user.meta}
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda given: given.meta["val"])
        with self._mode:
            node.meta["val"] = op(*fake_args, **fake_kwargs)
        return node

    def observe(self, calibration: Iterable[Any], observers: Mapping[Node, Callable[[Any], Any]]) -> None:
        """Runs the graph in PyTorch on each set of arguments, and shows the observers their nodes' values."""

        class Observing(torch.fx.Interpreter):
            def run_node(self, n: Node) -> Any:
                value = super().run_node(n)
                if n in observers and value.numel():
                    observers[n](value.to("cpu", torch.float32, copy=True))
                return value

        interpreter = Observing(self._program.graph_module, graph=self.graph)
        for index, arguments in enumerate(calibration):
            call = (
                arguments_of(None, arguments)
                if isinstance(arguments, Mapping)
                else arguments_of(arguments, None)
            )
            try:
                interpreter.run(
                    *self._inputs(signature_of(self._program).flatten(*call)), enable_io_processing=False
                )
            except (InputError, RuntimeError) as error:
                reason = str(error).partition("\n")[0]
                raise InputError(f"calibration[{index}] does not suit the model: {reason}") from error

    def _inputs(self, arguments: Iterable[Any]) -> list[Any]:
        """Whatever a run may write to is a copy."""
        given, values = iter(arguments), []
        for node in self.graph.find_nodes(op="placeholder"):
            spec = self._specs[node]
            if isinstance(spec.arg, ConstantArgument):
                value = spec.arg.value
            else:
                value = next(given) if spec.kind == InputKind.USER_INPUT else self._tensors[spec.target]
            if isinstance(value, torch.Tensor):
                value = value.to(node.meta["val"].device, copy=spec.kind != InputKind.PARAMETER)
            values.append(value)
        return values

    def finish(self) -> Any:
        """The new program, without the weights that it has stopped using."""
        old, inputs = self._program, self.graph.find_nodes(op="placeholder")
        idle = {
            n: self._tensors[self.name_of(n)]
            for n in inputs
            if self._specs[n].kind in _WEIGHTS and not n.users
        }
        replaced = {tensor.data_ptr() for node, tensor in idle.items() if node in self._was_used}
        for node in (node for node, tensor in idle.items() if tensor.data_ptr() in replaced):
            del self._tensors[self.name_of(node)]
            self.graph.erase_node(node)
        specs = [self._specs[node] for node in self.graph.nodes if node.op == "placeholder"]
        results = [copy.deepcopy(spec) for spec in old.graph_signature.output_specs]
        for spec, node in zip(results, self.graph.output_node().args[0], strict=True):
            if isinstance(node, Node):
                spec.arg.name = node.name
        module = GraphModule(old.graph_module, self.graph)
        module.meta.update(old.graph_module.meta)
        program = torch.export.ExportedProgram(
            module,
            module.graph,
            ExportGraphSignature(specs, results),
            {name: x for name, x in self._tensors.items() if name not in old.constants},
            old.range_constraints,
            old.module_call_graph,
            old.example_inputs,
            {name: x for name, x in self._tensors.items() if name in old.constants},
            verifiers=old.verifiers,
        )
        vars(program).update(
            {k: v for k, v in vars(old).items() if k == "_guards_code" or k.startswith("_kilnrt")}
        )
        return program
