"""A checked graph in running order: the form that passes rewrite and that plans are made from."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError, blame
from tilewright.op import Op
from tilewright.ops.host import HostOp
from tilewright.ops.operator import Operator, Spec, operator_for
from tilewright.sizes.classes import StatedShape

_PLAIN = (int, float, str, tuple, np.dtype, type(None))


class Node(NamedTuple):
    """An operator between tensor ids."""

    operator: Operator
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    ops: tuple[Op, ...]
    """The model's ops that the node stands for. Errors and `explain` name them."""

    @classmethod
    def of(cls, op: Op) -> Node:
        with blame(op):
            operator = operator_for(op)
        inputs = tuple(None if x is None else x.id for x in op.inputs)
        return cls(operator, inputs, tuple(x.id for x in op.outputs), (op,))

    @property
    def reads(self) -> list[int]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def signature(self) -> Hashable:
        """Nodes with equal signatures compute the same function. An operator that holds an array equals no other."""
        attributes = tuple(vars(self.operator).values())
        # Attributes are compared by their text, because 0.0 == -0.0.
        is_plain = all(isinstance(value, _PLAIN) for value in attributes)
        return id(type(self.operator)), repr(attributes) if is_plain else id(self.operator), len(self.outputs)

    @property
    def value_reads(self) -> list[int]:
        """The inputs whose values must be known before the node can be planned."""
        return [x for number, x in enumerate(self.inputs) if x is not None and number in self.operator.value_inputs]

    def host_op(self, given: Sequence[int], constants: Mapping[int, np.ndarray] | None = None) -> HostOp:
        """The node as NumPy runs it, on arrays for the tensors `given`. Its other inputs are `constants`."""
        sources: dict[int, int | np.ndarray] = dict(constants or {})
        sources.update((tensor, position) for position, tensor in enumerate(given))
        return HostOp(self.operator, str(self), tuple(None if x is None else sources[x] for x in self.inputs))

    def renamed(self, ids: Mapping[int, int]) -> Node:
        """The node with new ids for those of its tensors that are in `ids`."""
        inputs = tuple(None if tensor is None else ids.get(tensor, tensor) for tensor in self.inputs)
        return self._replace(inputs=inputs, outputs=tuple(ids.get(tensor, tensor) for tensor in self.outputs))

    def __str__(self) -> str:
        return str(self.ops[0])


@dataclass(frozen=True)
class Program:
    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)
    stated_shapes: Mapping[int, StatedShape] = field(default_factory=dict)
    """What is known of some inputs' shapes. All other sizes are open."""

    @classmethod
    def of(
        cls, ops: Sequence[Op], inputs: Iterable[int], outputs: Iterable[int], constants: Mapping[int, np.ndarray]
    ) -> Program:
        return cls(tuple(map(Node.of, in_running_order(ops))), tuple(inputs), tuple(outputs), constants)

    def readers(self) -> dict[int, list[int | None]]:
        """For each tensor, the positions of the nodes that read it, and None if it is an output."""
        readers: dict[int, list[int | None]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for tensor in node.reads:
                readers[tensor].append(position)
        for tensor in self.outputs:
            readers[tensor].append(None)
        return readers

    def writers(self) -> dict[int, int]:
        """For each computed tensor, the position of its node."""
        return {tensor: position for position, node in enumerate(self.nodes) for tensor in node.outputs}

    def unused_id(self) -> int:
        """An id above every tensor's."""
        return 1 + max([*self.inputs, *self.constants, *self.writers()], default=0)

    def pruned(self) -> Program:
        """The program without the nodes and constants that no output depends on."""
        needed = set(self.outputs)
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(node.reads)
        constants = {tensor: value for tensor, value in self.constants.items() if tensor in needed}
        return replace(self, nodes=tuple(reversed(nodes)), constants=constants)

    def check(self, known: Iterable[int] = ()) -> None:
        """Assert that every tensor is written once, and before it is read. The `known` tensors need no writer."""
        written = {*self.inputs, *self.constants, *known}
        for node in self.nodes:
            assert written.issuperset(node.reads), f"{node} reads a tensor that has not been written"
            assert written.isdisjoint(node.outputs), f"{node} writes a tensor a second time"
            written.update(node.outputs)
        assert written.issuperset(self.outputs), "an output is never written"

    def text(self, specs: Mapping[int, Spec]) -> str:
        """One line for each constant and node, with the types and shapes that `specs` has."""

        def described(tensors: Iterable[int]) -> str:
            return ", ".join(f"{x}: {specs[x].dtype}{list(specs[x].shape)}" if x in specs else str(x) for x in tensors)

        lines = [f"inputs [{described(self.inputs)}]"]
        lines += [f"{tensor} = constant {value.dtype}{list(value.shape)}" for tensor, value in self.constants.items()]
        for node in self.nodes:
            kind = type(node.operator).__name__
            attributes = vars(node.operator) or ""
            lines.append(f"{described(node.outputs)} = {kind}{list(node.inputs)} {attributes}  # {node}")
        return "\n".join([*lines, f"outputs {list(self.outputs)}"])


def in_running_order(ops: Sequence[Op]) -> list[Op]:
    """The ops with each one after the ops that feed it, and otherwise in their own order."""
    writers = {tensor.id: position for position, op in enumerate(ops) for tensor in op.outputs}
    needs = [{writers[x.id] for x in op.inputs if x is not None and x.id in writers} for op in ops]
    order = topological_order(needs)
    if len(order) < len(ops):
        stuck = set(range(len(ops))).difference(order)
        path = dict[int, None]()
        position = min(stuck)
        while position not in path:
            path[position] = None
            position = min(needs[position] & stuck)
        cycle = list(path)[list(path).index(position) :]
        raise InvalidArgumentError(
            f"these ops form a cycle: {', '.join(str(ops[member]) for member in reversed(cycle))}."
        )
    return [ops[position] for position in order]


def topological_order(needs: Sequence[Collection[int]]) -> list[int]:
    """The positions, lowest first where `needs` allows. Positions in or after a cycle are left out."""
    waiting = [len(each) for each in needs]
    followers = defaultdict(list)
    for position, each in enumerate(needs):
        for need in each:
            followers[need].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for follower in followers[order[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return order
