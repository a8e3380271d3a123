"""Reads a sequence's tensors from where they were made, so that the sequence is unused and does not cut the plan."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from tilewright.compiler.passes.remove_identities import remove_identities
from tilewright.compiler.program import Node, Program
from tilewright.errors import blame
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.shapes import Identity, Unsqueeze
from tilewright.ops.sequences import (
    ConcatFromSequence,
    SequenceAt,
    SequenceConstruct,
    SequenceInsert,
    SplitPiece,
    SplitToSequence,
    position_in,
)


def resolve_sequences(program: Program) -> Program:
    """Exporters write `split`, `unbind` and lists of tensors with sequences that no run needs."""
    if not any(isinstance(node.operator, SequenceConstruct | SplitToSequence) for node in program.nodes):
        return program
    resolver = _Resolver(program.constants, count(program.unused_id()))
    nodes = tuple(new for node in program.nodes for new in resolver.visit(node))
    return remove_identities(replace(program, nodes=nodes, constants=resolver.constants))


class _Resolver:
    def __init__(self, constants: Mapping[int, np.ndarray], fresh_ids: Iterator[int]) -> None:
        self.constants = dict(constants)
        self._fresh_ids = fresh_ids
        self._items: dict[int, list[int]] = {}
        """The tensors in each sequence that was put together from single ones."""
        self._splits: dict[int, Node] = {}

    def visit(self, node: Node) -> list[Node]:
        """The nodes that take this one's place."""
        operator = node.operator
        reads = node.reads
        result = node.outputs[0]
        match operator, reads:
            case SequenceConstruct(), items:
                self._items[result] = items
            case SequenceInsert(), [sequence, item] if sequence in self._items:
                self._items[result] = [*self._items[sequence], item]
            case SplitToSequence(), _:
                self._splits[result] = node
            case SequenceAt(), [sequence, position] if position in self.constants:
                return [self._item(node, sequence, position)]
            case ConcatFromSequence() as concat, [sequence] if self._items.get(sequence):
                return self._joined(node, concat, self._items[sequence])
        return [node]

    def _item(self, node: Node, sequence: int, position: int) -> Node:
        if sequence in self._items:
            items = self._items[sequence]
            with blame(node):
                item = items[position_in(len(items), self.constants[position])]
            return node._replace(operator=Identity(), inputs=(item,))
        if sequence in self._splits:
            split = self._splits[sequence].operator
            x, *lengths = self._splits[sequence].reads
            assert isinstance(split, SplitToSequence)
            piece = SplitPiece(axis=split.axis, keepdims=split.keepdims)
            return node._replace(operator=piece, inputs=(x, position, *lengths))
        return node

    def _joined(self, node: Node, concat: ConcatFromSequence, items: list[int]) -> list[Node]:
        nodes = []
        if concat.new_axis:
            axes = next(self._fresh_ids)
            self.constants[axes] = np.array([concat.axis], np.int64)
            nodes = [Node(Unsqueeze(), (item, axes), (next(self._fresh_ids),), node.ops) for item in items]
            items = [each.outputs[0] for each in nodes]
        return [*nodes, node._replace(operator=Concat(axis=concat.axis), inputs=tuple(items))]
