"""Rewrites a program whose specs are known, and keeps them up to date."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.op import Op
from tilewright.ops.operator import Operator, Spec
from tilewright.runtime.array import Array, Shape

Derived = dict[Hashable, Array]
"""Constants that rewrites have made from a program's weights. All classes of sizes share them, and their packing.

A key names weights and ranges of their channels, and no size of a map, so the program bounds their number.
"""


class ShapedEditor:
    """`program` holds only the nodes that run: a tensor whose value is known has nothing but its spec."""

    def __init__(self, program: Program, specs: Mapping[int, Spec], derived: Derived) -> None:
        self.program = program
        self.specs = dict(specs)
        self.constants: dict[int, Array] = {}
        """The derived constants that have been given an id."""
        self._derived = derived
        self._ids = count(max(specs, default=0) + 1)
        self._keys: dict[int, Hashable] = {tensor: tensor for tensor in program.constants}
        self._nodes: list[Node] = []
        self._writers: dict[int, Node] = {}
        self._aliases: dict[int, int] = {}
        self._keep([node for node in program.nodes if specs[node.outputs[0]].value is None])

    def sweep(self, rewrite: Callable[["ShapedEditor", Node], None]) -> None:
        """Visit the nodes in order. One stays unless `rewrite` adds another that writes its result, or aliases that."""
        self._nodes = []
        self._writers = {}
        self._aliases = {}
        is_changed = False
        for node in self.program.nodes:
            if self._aliases:
                node = node._replace(inputs=tuple(x if x is None else self._aliases.get(x, x) for x in node.inputs))
            rewrite(self, node)
            if node.outputs[0] in self._writers or node.outputs[0] in self._aliases:
                is_changed = True
            else:
                self._append(node)
        if is_changed:
            self._keep(self._nodes)

    def writer(self, tensor: int) -> Node | None:
        """Among the nodes that this sweep has passed or added."""
        return self._writers.get(tensor)

    def readers(self, tensor: int) -> list[Node | None]:
        """Before this sweep. None stands for an output of the program."""
        return [None if position is None else self.program.nodes[position] for position in self._readers[tensor]]

    def sole_writer(self, tensor: int) -> Node | None:
        """The node that writes a tensor, if only one reads that. It goes when its reader does."""
        return self._writers.get(tensor) if len(self._readers[tensor]) <= 1 else None

    def is_constant(self, tensor: int) -> bool:
        """Whether its value is the same for all sizes."""
        return tensor in self._keys

    def add(self, operator: Operator, inputs: Sequence[int | None], result: Spec | int, ops: tuple[Op, ...]) -> int:
        """Add a node. Its `result` is the spec of a new tensor, or the tensor whose writer it replaces."""
        output = self.tensor(result) if isinstance(result, Spec) else result
        self._append(Node(operator, tuple(inputs), (output,), ops))
        return output

    def add_view(self, operator: Operator, x: int, shape: Shape, ops: tuple[Op, ...]) -> int:
        """Add a view of `x` right after its writer. Any later, it could come between the layers of a band."""
        output = self.add(operator, [x], Spec(self.specs[x].dtype, shape), ops)
        view = self._nodes.pop()
        writer = self._writers.get(x)
        position = len(self._nodes) if writer else 0
        while position and self._nodes[position - 1] is not writer:
            position -= 1
        self._nodes.insert(position, view)
        return output

    def alias(self, tensor: int, other: int) -> None:
        """Later nodes read `other` in place of `tensor`, which must not be an output."""
        self._aliases[tensor] = other

    def tensor(self, spec: Spec) -> int:
        self.specs[tensor := next(self._ids)] = spec
        return tensor

    def derive(self, function: Callable[..., np.ndarray], constants: Sequence[int], *options: Hashable) -> int:
        """The constant function(*values of `constants`, *options), which is computed only once."""
        key = (function, tuple(self._keys[tensor] for tensor in constants), options)
        if key not in self._derived:
            with np.errstate(all="ignore"):
                value = function(*(self.specs[tensor].value for tensor in constants), *options)
            self._derived.setdefault(key, Array.of(value))  # Another thread may have done the same meanwhile.
        array = self._derived[key]
        assert array.buffer.data is not None
        tensor = self.tensor(Spec.of(array.buffer.data))
        self.constants[tensor] = array
        self._keys[tensor] = key
        return tensor

    def _append(self, node: Node) -> None:
        self._nodes.append(node)
        for tensor in node.outputs:
            self._writers[tensor] = node

    def _keep(self, nodes: Sequence[Node]) -> None:
        """Make the program of those nodes that an output depends on."""
        needed = set(self.program.outputs)
        kept = []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.reads)
        self.program = replace(self.program, nodes=tuple(reversed(kept)))
        self._readers = self.program.readers()
