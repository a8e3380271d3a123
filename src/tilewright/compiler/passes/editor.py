"""Rewrites a program from its first node to its last, so that each rewrite sees the results of the earlier ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from tilewright.compiler.passes.remove_unused import remove_unused
from tilewright.compiler.program import Node, Program
from tilewright.op import Op
from tilewright.ops.operator import Operator

Input = int | np.ndarray | None
"""A tensor's id, a new constant, or an input that is left out."""


class Editor:
    """The new program, as far as it has been made."""

    def __init__(self, program: Program) -> None:
        self.constants = dict(program.constants)
        self.nodes: list[Node] = []
        self._old = program
        self._readers = program.readers()
        self._writers: dict[int, Node] = {}
        self._ids = count(program.unused_id())

    def writer(self, tensor: int, kind: type | tuple[type, ...] = Operator) -> Node | None:
        """The new program's node that writes `tensor`, if its operator is of this kind."""
        node = self._writers.get(tensor)
        return node if node is not None and isinstance(node.operator, kind) else None

    def only_reader(self, tensor: int) -> Node | None:
        """The old program's one node that reads `tensor`, unless there are others or the tensor is an output."""
        readers = self._readers[tensor]
        return self._old.nodes[readers[0]] if len(readers) == 1 and readers[0] is not None else None

    def rank(self, tensor: int) -> int | None:
        """The rank of a constant, or of an input whose shape is stated. No other tensor has one yet."""
        if tensor in self.constants:
            return self.constants[tensor].ndim
        shape = self._old.stated_shapes.get(tensor) if tensor in self._old.inputs else None
        return len(shape) if isinstance(shape, tuple) else None

    def new_tensor(self) -> int:
        return next(self._ids)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self._writers.update(dict.fromkeys(node.outputs, node))

    def tensors(self, inputs: Sequence[Input]) -> tuple[int | None, ...]:
        return tuple(self._constant(x) if isinstance(x, np.ndarray) else x for x in inputs)

    def add(self, operator: Operator, inputs: Sequence[Input], ops: tuple[Op, ...], output: int | None = None) -> int:
        """Add a node with one output, which is a new tensor unless it is given."""
        output = self.new_tensor() if output is None else output
        self.append(Node(operator, self.tensors(inputs), (output,), ops))
        return output

    def _constant(self, value: np.ndarray) -> int:
        self.constants[tensor := self.new_tensor()] = value
        return tensor


def edited(program: Program, rewrite: Callable[[Editor, Node], None]) -> Program:
    """`rewrite` may add nodes that write a node's outputs. If it does not, the node stays.

    It need not remove the nodes that it has bypassed: whatever no output depends on is dropped at the end.
    """
    editor = Editor(program)
    for node in program.nodes:
        if editor.writer(node.outputs[0]) is None:
            rewrite(editor, node)
        if editor.writer(node.outputs[0]) is None:
            editor.append(node)
    return remove_unused(replace(program, nodes=tuple(editor.nodes), constants=editor.constants))
