"""A node that Python runs between two units: an op on sequences, or one whose shapes only the data gives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any, Protocol

import numpy as np

from tilewright.compiler.control_flow import bound
from tilewright.compiler.loops import Iterating, NoIterations
from tilewright.compiler.program import Node, Program
from tilewright.errors import blame
from tilewright.op import onnx_types
from tilewright.ops.operator import as_list
from tilewright.runtime.step import Step

_REASONS = {"numpy": "its shape depends on the data", "loop": "its body has plans of its own"}


class BodyRunner(Protocol):
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]: ...

    def release(self) -> None: ...


def step_of(node: Node, constants: Collection[int], algorithm: str) -> Step:
    """How a node that runs between units is reported."""
    step = Step((node.ops[0].kind,), algorithm, _REASONS[algorithm], node.ops[0].name or "")
    step.writes = node.outputs
    step.onnx_types = onnx_types(node.ops)
    step.reads = tuple(tensor for tensor in node.reads if tensor not in constants)
    return step


class DynamicStep:
    """Runs one node in Python. `constants` are its program's, and `compile_body` prepares a loop's body to run."""

    def __init__(
        self, node: Node, constants: Mapping[int, np.ndarray], compile_body: Callable[[Program], BodyRunner]
    ) -> None:
        self.node = node
        self.constants = {tensor: constants[tensor] for tensor in node.reads if tensor in constants}
        self.reads = [tensor for tensor in dict.fromkeys(node.reads) if tensor not in constants]
        """The tensors that `run` takes."""
        self.host_op = node.host_op(self.reads, self.constants)
        self.step = step_of(node, constants, "loop" if isinstance(node.operator, Iterating) else "numpy")
        self.step.is_host = True
        self._compile_body = compile_body
        self._body: BodyRunner | None = None

    def run(self, given: Sequence[np.ndarray]) -> list[np.ndarray]:
        operator = self.node.operator
        if not isinstance(operator, Iterating):
            return self.host_op.results(given)
        values = self.constants | dict(zip(self.reads, given))
        # The schedule already blames a loop for the step that ends it.
        with nullcontext() if isinstance(operator, NoIterations) else blame(self.node), np.errstate(all="ignore"):
            return self._iterate(operator, self.host_op.operands(given), values)

    def release(self) -> None:
        if self._body is not None:
            self._body.release()

    def _iterate(
        self, operator: Iterating, inputs: Sequence[Any], values: Mapping[int, np.ndarray]
    ) -> list[np.ndarray]:
        own, captured = operator.split(self.node.reads)
        if self._body is None:
            fresh_ids = count(max(self.node.reads, default=0) + 1)
            self._body = self._compile_body(bound(operator.body, captured, self.constants, fresh_ids))
        run_body = self._body.run
        outer = [values[tensor] for tensor in dict.fromkeys(captured) if tensor not in self.constants]
        return as_list(operator.execute(lambda given: run_body([*given, *outer]), *inputs[: len(own)]))
