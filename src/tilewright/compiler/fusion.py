"""Finds the nodes that run as one kernel: elementwise ops of one shape with the op that feeds them."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright.compiler.program import Node, Program
from tilewright.compiler.subnormals import (
    bears_flushing,
    is_float_product,
    reads_tiny_constants,
    with_viewed_constants,
)
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Spec
from tilewright.ops.quantisation import RoundToLevels

# A formula is repeated for each vector of a register tile, so its length multiplies the time to compile.
_MOST_NODES = 24


class Group(NamedTuple):
    """Nodes that run as one step. Only the outputs of the last node are read outside the group."""

    head: Node | None
    """The one node that is not elementwise, if there is one."""
    followers: tuple[Node, ...]
    """Elementwise nodes in running order. They become one formula, which is the head's epilogue."""
    may_flush: bool = False
    """Whether the kernels of its head and followers may count subnormal numbers as 0."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.followers if self.head is None else (self.head, *self.followers)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.nodes[-1].outputs


class Fusion:
    """Groups a program's nodes, all of which have to run."""

    def __init__(self, program: Program) -> None:
        self._nodes = program.nodes
        self._readers = program.readers()
        self._writers = program.writers()

    def groups(self, specs: Mapping[int, Spec] | None = None) -> list[Group]:
        """The groups in running order. Without `specs`, they are the largest that any shapes could give."""
        nodes = self._nodes
        if specs:
            specs = with_viewed_constants(nodes, specs)
        taken: set[int] = set()
        groups = []
        for last in reversed(range(len(nodes))):
            if last in taken:
                continue
            if isinstance(nodes[last].operator, Elementwise):
                groups.append(self._group_ending(last, specs, taken))
            else:
                groups.append(Group(nodes[last], (), may_flush=is_float_product(nodes[last])))
        return groups[::-1]

    def feeds_only(self, before: Group, after: Group) -> bool:
        """Whether the result of `before` is the first input of the head of `after`, and nothing else reads it."""
        result = before.outputs[0]
        return after.head is not None and after.head.inputs[0] == result and len(self._readers[result]) == 1

    def _group_ending(self, last: int, specs: Mapping[int, Spec] | None, taken: set[int]) -> Group:
        """The group that ends in the elementwise node at `last`. Its nodes are added to `taken`.

        A product is left to run alone if flushing would harm what follows it.
        """
        head, followers = self._grow(last, specs, taken)
        if others := self._other_layers_quantisers(head, followers):
            head, followers = self._grow(last, specs, taken, others)
        nodes = tuple(self._nodes[place] for place in followers)
        taken.update(followers)
        if head is None:
            return Group(None, nodes, may_flush=specs is not None and self._scales_for_products(nodes, specs))
        group = Group(self._nodes[head], nodes, may_flush=is_float_product(self._nodes[head]))
        if group.may_flush and specs and not bears_flushing(group.nodes, specs, self._feeds_only_products(nodes[-1])):
            return Group(None, nodes)
        taken.add(head)
        return group

    def _feeds_only_products(self, node: Node) -> bool:
        readers = self._readers[node.outputs[0]]
        return all(reader is not None and is_float_product(self._nodes[reader]) for reader in readers)

    def _scales_for_products(self, nodes: Sequence[Node], specs: Mapping[int, Spec]) -> bool:
        """Whether elementwise nodes make a product's operand from tiny weights, and so flush as the product does.

        A DenseNet's batch norm with dead channels does that, and so does a gate that was moved onto a layer's weights.
        """
        if not self._feeds_only_products(nodes[-1]) or not reads_tiny_constants(nodes, specs):
            return False
        return bears_flushing(nodes, specs, feeds_only_products=True)

    def _grow(
        self, last: int, specs: Mapping[int, Spec] | None, taken: set[int], excluded: Collection[int] = ()
    ) -> tuple[int | None, list[int]]:
        """The positions of the head and the followers of the largest group that ends at `last`."""
        result = self._nodes[last].outputs[0]
        head = None
        followers = set[int]()
        # Latest first, so that all of a candidate's readers have been decided. Of two heads, the later one wins.
        candidates = [-last]
        while candidates and len(followers) < _MOST_NODES:
            position = -heapq.heappop(candidates)
            node = self._nodes[position]
            if position in taken or position in excluded or position in followers:
                continue
            if position != last and not followers.issuperset(self._readers[node.outputs[0]]):
                continue
            # A smaller tensor inside a formula would be computed again for each element that it is broadcast to.
            if specs and specs[node.outputs[0]].shape != specs[result].shape:
                continue
            if isinstance(node.operator, Elementwise):
                followers.add(position)
                for tensor in node.reads:
                    if tensor in self._writers:
                        heapq.heappush(candidates, -self._writers[tensor])
            elif node.operator.takes_epilogue and head is None and len(node.outputs) == 1:
                head = position
        return head, sorted(followers)

    def _other_layers_quantisers(self, head: int | None, followers: list[int]) -> set[int]:
        """The followers that requantise the result of another op than the head, such as a ResNet's shortcut.

        That op can run them as its own epilogue, and so store bytes in place of floats.
        """
        sources: dict[int, set[int]] = {}
        for position in followers:
            writers = [self._writers[x] for x in self._nodes[position].reads if x in self._writers]
            heads = {writer for writer in writers if self._nodes[writer].operator.takes_epilogue}
            sources[position] = heads.union(*(sources.get(writer, ()) for writer in writers))
        return {
            position
            for position in followers[:-1]
            if isinstance(self._nodes[position].operator, RoundToLevels)
            and sources[position]
            and head not in sources[position]
        }
