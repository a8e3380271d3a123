"""A node that runs between two plans, because only the data gives the shapes of its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from tilewright.compiler.loops import Iterating
from tilewright.compiler.program import Node, Program
from tilewright.errors import blame
from tilewright.op import onnx_types
from tilewright.ops.containers import Interpreted
from tilewright.ops.operator import Spec, as_list
from tilewright.runtime.plan import Step


class BodyRunner(Protocol):
    def run(self, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Any]: ...

    def release(self) -> None: ...


class DynamicStep:
    """Runs one node in Python. `constants` are its program's, and `compile_body` prepares a loop's body to run."""

    def __init__(
        self, node: Node, constants: Mapping[int, np.ndarray], compile_body: Callable[[Program], BodyRunner]
    ) -> None:
        self.node = node
        self._body = None
        self._constants = {tensor: constants[tensor] for tensor in node.reads if tensor in constants}
        self.step = Step((node.ops[0].kind,), "numpy", "its shape depends on the data", node.ops[0].name or "")
        self.step.is_host = True
        self.step.writes = node.outputs
        self.step.onnx_types = onnx_types(node.ops)
        self.step.reads = tuple(tensor for tensor in node.reads if tensor not in constants)
        if isinstance(node.operator, Iterating):
            self.step.algorithm = "loop"
            self.step.reason = "its body has plans of its own"
            with blame(node):
                self._body = compile_body(self._body_with_constants(node.operator))

    def run(self, values: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        """The node's results, from the `values` of the tensors that are not constant."""
        operator = self.node.operator
        known = self._constants | {x: values[x] for x in self.node.reads if x not in self._constants}
        inputs = [None if x is None else known[x] for x in self.node.inputs]
        with blame(self.node), np.errstate(all="ignore"):
            if isinstance(operator, Iterating):
                return self._iterate(operator, inputs, values)
            operator.infer(*(None if x is None else Spec.of(x) for x in inputs))
            return as_list((operator.execute if isinstance(operator, Interpreted) else operator.evaluate)(*inputs))

    def release(self) -> None:
        if self._body is not None:
            self._body.release()

    def _captured(self, operator: Iterating) -> list[int]:
        reads = self.node.reads
        return reads[len(reads) - operator.captured :]

    def _body_with_constants(self, operator: Iterating) -> Program:
        """Outer constants become the body's own, so that its weights are folded and packed once."""
        body = operator.body
        pairs = zip(reversed(body.inputs), reversed(self._captured(operator)))
        bound = {inner: self._constants[outer] for inner, outer in pairs if outer in self._constants}
        inputs = tuple(tensor for tensor in body.inputs if tensor not in bound)
        return replace(body, inputs=inputs, constants={**body.constants, **bound})

    def _iterate(
        self, operator: Iterating, inputs: Sequence[Any], values: Mapping[int, np.ndarray]
    ) -> list[np.ndarray]:
        body = self._body
        assert body is not None
        captured = [values[tensor] for tensor in self._captured(operator) if tensor not in self._constants]
        own_inputs = inputs[: len(inputs) - operator.captured]
        return as_list(operator.execute(lambda given: body.run([*given, *captured])[0], *own_inputs))
