"""Cuts a program into units, each of which can be planned from its inputs, and the nodes that run between them."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from tilewright.compiler.control_flow import can_be_folded, value_reads
from tilewright.compiler.inference import SMALL_ELEMENTS
from tilewright.compiler.known_values import known_values
from tilewright.compiler.program import Node, Program
from tilewright.ops.movement.indexing import Concat, Gather
from tilewright.ops.movement.shapes import Reshaping, ShapeOf, SizeOf
from tilewright.ops.operator import KINDS

# A unit may repeat this many nodes of shape arithmetic, and one more for each node of its own. The limit keeps the
# schedule's size linear in the model's.
_MOST_REPEATED_NODES = 64

Piece = list[Node] | Node
"""The nodes of a unit, or one node that runs between units: a branch, a loop or a host step."""


class Cuts(NamedTuple):
    pieces: list[Piece]
    """The units and the nodes between them, in running order."""
    known: set[int]
    """The tensors whose values are known while their unit is planned."""


def cut(program: Program, fresh_ids: Iterator[int], given: Collection[int] = ()) -> Cuts:
    """Put each node in the earliest round that it can run in. The values of the inputs in `given` count as known.

    A round is some units, and then the nodes that no unit can hold. A unit can be planned for the value of any
    tensor that an earlier round has made, so a node that needs a value waits one round for it, unless it is known.
    """
    known = known_values(program, given)
    offsets = _offsets_from_inputs(program, known)
    # The values that are certainly tensors, and not sequences.
    tensors = {*known, *(tensor for tensor, shape in program.stated_shapes.items() if shape)}
    # For each tensor, the first round whose kernels can read it, and the first that can be planned from its value.
    data_round: dict[int, int] = {}
    value_round: dict[int, int] = {}
    planned = defaultdict[int, list[Node]](list)
    between = defaultdict[int, list[Node]](list)
    for node in program.nodes:
        number = max((data_round.get(tensor, 0) for tensor in node.reads), default=0)
        is_known = known.issuperset(node.outputs)
        if is_known or can_be_folded(node, known, tensors):
            number = max([number, *(value_round.get(tensor, 0) for tensor in value_reads(node))])
            planned[number].append(node)
            tensors.update(node.outputs)
            data_round.update(dict.fromkeys(node.outputs, number))
            is_planned = is_known or offsets.issuperset(node.outputs)
            value_round.update(dict.fromkeys(node.outputs, number if is_planned else number + 1))
        else:
            between[number].append(node)
            data_round.update(dict.fromkeys(node.outputs, number + 1))
            value_round.update(dict.fromkeys(node.outputs, number + 1))

    origins = _Origins(known.union(program.inputs, offsets))
    repeater = _Repeater(program, known, fresh_ids)
    pieces: list[Piece] = []
    for number in sorted({*planned, *between}):
        pieces += map(repeater.completed, origins.divided(planned[number]))
        pieces += between[number]
        origins.add_host_steps(between[number])
    return Cuts(pieces, known)


def _offsets_from_inputs(program: Program, known: set[int]) -> set[int]:
    """The small inputs, and the sums of their elements and of known values, such as the end of a decoder's cache.

    A unit that is planned from such an input's value has these as expressions, so they need no cut.
    """
    offsets = set[int]()
    for tensor in program.inputs:
        shape = program.stated_shapes.get(tensor)
        if isinstance(shape, tuple) and None not in shape and math.prod(filter(None, shape)) <= SMALL_ELEMENTS:
            offsets.add(tensor)
    for node in program.nodes:
        if isinstance(node.operator, Gather | Reshaping):
            is_offset = node.reads[0] in offsets and known.issuperset(node.reads[1:])
        else:
            is_sum = isinstance(node.operator, (Concat, KINDS["Add"], KINDS["Subtract"]))
            is_offset = is_sum and all(x in offsets or x in known for x in node.reads)
        if is_offset:
            offsets.update(node.outputs)
    return offsets


class _Repeater:
    """Repeats shape arithmetic in each unit that uses it.

    Then only the shapes themselves cross a cut, and the unit still knows how the sizes computed from them are related.
    """

    def __init__(self, program: Program, known: set[int], fresh_ids: Iterator[int]) -> None:
        self._known = known
        self._fresh_ids = fresh_ids
        self._writers = {
            tensor: (position, node)
            for position, node in enumerate(program.nodes)
            for tensor in node.outputs
            if tensor in known and not isinstance(node.operator, ShapeOf | SizeOf)
        }

    def completed(self, nodes: list[Node]) -> list[Node]:
        """A unit's nodes, after copies of the earlier units' arithmetic that they read."""
        made = {tensor for node in nodes for tensor in node.outputs}
        pending = [tensor for node in nodes for tensor in node.reads]
        repeated: dict[int, Node] = {}
        while pending:
            tensor = pending.pop()
            if tensor in self._writers and tensor not in made:
                position, node = self._writers[tensor]
                repeated[position] = node
                made.update(node.outputs)
                pending += node.reads
                if len(repeated) > _MOST_REPEATED_NODES + len(nodes):
                    return nodes
        copies = [repeated[position] for position in sorted(repeated)]
        ids = dict(zip([tensor for node in copies for tensor in node.outputs], self._fresh_ids))
        self._known.update(ids.values())
        return [node.renamed(ids) for node in (*copies, *nodes)] if ids else nodes


class _Origins:
    """Follows the sizes that the data sets, such as the count of a NonZero. Each such size is an origin.

    A unit has templates for every combination of its sizes' classes. Nodes of different origins go into different
    units, so that the numbers of templates add up and do not multiply.
    """

    def __init__(self, settled: set[int]) -> None:
        self._settled = settled
        """The tensors whose values are known before a run computes anything, and so are not origins."""
        self._of_tensor: dict[int, Hashable] = {}

    def add_host_steps(self, nodes: list[Node]) -> None:
        for node in nodes:
            if hasattr(node.operator, "evaluate"):
                self._of_tensor.update(dict.fromkeys(node.outputs, node.outputs))

    def divided(self, nodes: list[Node]) -> list[list[Node]]:
        """One round's nodes as units, in running order."""
        units: list[list[Node]] = []
        unit_origins: list[Hashable] = []
        last_unit_of: dict[Hashable, int] = {}
        made_in: dict[int, int] = {}
        for node in nodes:
            origin = self._follow(node)
            number = max((made_in.get(tensor, 0) for tensor in node.reads), default=0)
            if origin is not None and last_unit_of.get(origin, -1) >= number:
                number = last_unit_of[origin]
            elif origin is not None and units and unit_origins[number] is not None:
                number = len(units)
            if number == len(units):
                units.append([])
                unit_origins.append(None)
            if origin is not None:
                unit_origins[number] = origin
                last_unit_of[origin] = number
            units[number].append(node)
            made_in.update(dict.fromkeys(node.outputs, number))
        return units

    def _follow(self, node: Node) -> Hashable:
        """Pass a node's origin on to its outputs, and return it, or None. A node that joins several is a new origin."""
        found = {self._of_tensor[tensor] for tensor in node.reads if tensor in self._of_tensor}
        found.update(tensor for tensor in node.value_reads if tensor not in self._settled)
        origin = node.outputs if len(found) > 1 else next(iter(found), None)
        passed_on = self._of_tensor.get(node.reads[0]) if node.operator.keeps_first_shape else origin
        if passed_on is not None:
            self._of_tensor.update(dict.fromkeys(node.outputs, passed_on))
        return origin
