"""Lowers a program's groups, for inputs of known shapes, into the calls of one plan."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, takewhile

import numpy as np

from tilewright.compiler.chains import Chain
from tilewright.compiler.fusion import Group, fuse
from tilewright.compiler.inference import as_list
from tilewright.compiler.placement import Placement
from tilewright.compiler.program import Node, Program
from tilewright.convolution.bands import band_length
from tilewright.errors import Error, blame, out_of_memory
from tilewright.kernels.formula import Formula, joined
from tilewright.ops.convolution import Convolution
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Spec
from tilewright.routines.elementwise import apply, order_like, reshaped
from tilewright.routines.tail import Tail
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner


@dataclass
class NodeSite:
    """The `Site` of a node whose results are the `tensors`."""

    planner: Planner
    placement: Placement
    tensors: Sequence[int]
    specs: Sequence[Spec]
    tail: Tail

    def output(self, order: Sequence[int] | None = None, *, gaps: bool = False, number: int = 0) -> Array:
        return self.placement.place(self.tensors[number], order, gaps)

    def joined(self, order: Sequence[int]) -> Array:
        return self.placement.home(self.tensors[0], order)


class Lowering:
    def __init__(self, planner: Planner, placement: Placement, specs: Mapping[int, Spec], arrays: dict[int, Array]):
        self._planner, self._placement, self._specs, self._arrays = planner, placement, specs, arrays

    def array(self, tensor: int) -> Array:
        if tensor not in self._arrays:
            value = self._specs[tensor].value
            assert value is not None
            self._arrays[tensor] = Array.of(value)
            self._arrays[tensor].buffer.is_transient = True
        return self._arrays[tensor]

    def lower_chain(self, chain: Chain) -> None:
        while chain:
            length = self._band_length(chain[:3]) if len(chain) > 1 else 0
            if length:
                self._lower_band(chain[:length])
            else:
                self.lower(chain[0])
            chain = chain[length or 1 :]

    def _band_length(self, chain: Chain) -> int:
        specs, target, forced = self._specs, self._planner.target, _convolution(chain[0][0]).banded
        problems = [_convolution(head).problem(*[specs[tensor] for tensor in head.reads[:2]]) for head, *_ in chain]
        length = band_length(problems, target, forced)
        whole = len(list(takewhile(lambda group: self._is_whole(group) and self._is_dense(group[0]), chain[:length])))
        return length if whole == length else band_length(problems[:whole], target, forced)

    def _is_dense(self, node: Node) -> bool:
        x, weights = node.reads[:2]
        if self._specs[weights].value is None:
            return True
        return not _convolution(node).is_pruned(self._planner, self._specs[x], self.array(weights))

    def _is_whole(self, group: Group) -> bool:
        """Whether all of the group fits in its first node's epilogue."""
        head, *followers = group
        shapes = {self._specs[node.outputs[0]].shape for node in group}
        is_computed = all(self._specs[node.outputs[0]].value is None for node in followers)
        return len(shapes) == 1 and is_computed and self._can_follow(head, followers)

    def _lower_band(self, chain: Chain) -> None:
        self._begin([node for group in chain for node in group])
        layers = []
        for head, *followers in chain:
            x, *parameters = head.reads
            tail, shape = Tail(*self._join(head, followers)), self._specs[head.outputs[0]].shape
            layers.append(_convolution(head).layer(self._specs[x], tail, shape, *map(self.array, parameters)))
        first, results = chain[0][0], chain[-1][-1].outputs
        site = NodeSite(self._planner, self._placement, results, [self._specs[results[0]]], Tail())
        self._arrays[results[0]] = _convolution(first).lower_band(site, self.array(first.reads[0]), layers)

    def _begin(self, nodes: Sequence[Node]) -> None:
        step = self._planner.begin(*[op.kind for node in nodes for op in node.ops], name=nodes[0].ops[0].name or "")
        step.shape, step.writes = self._specs[nodes[-1].outputs[0]].shape, nodes[-1].outputs
        step.reads = tuple([x for node in nodes for x in node.inputs if x is not None and self._specs[x].value is None])

    def lower(self, group: Group) -> None:
        """Fusion knew no shapes or types. Whatever in the group they now rule out runs apart from it."""
        specs, results = self._specs, group[-1].outputs
        if specs[results[0]].value is not None:
            return
        if len(group) == 1 and 0 not in specs[results[0]].shape:
            is_elementwise = isinstance(group[0].operator, Elementwise)
            return self._lower_together(None if is_elementwise else group[0], [group[0]] * is_elementwise)
        nodes = [node for node in group if specs[node.outputs[0]].value is None]
        if 0 in specs[results[0]].shape and all(0 in specs[tensor].shape for tensor in results):
            self._arrays.update({x: self._planner.empty(specs[x].shape, specs[x].dtype) for x in results})
            return
        head, followers, smaller = None, [], []
        for node in nodes:
            # A smaller tensor inside a formula would be computed again for each element that it is broadcast to.
            if specs[node.outputs[0]].shape != specs[results[0]].shape:
                smaller.append(node)
            elif isinstance(node.operator, Elementwise):
                followers.append(node)
            else:
                head = node
        if smaller:
            for part in fuse(Program(tuple(smaller), (), tuple(tensor for node in followers for tensor in node.reads))):
                self.lower(part)
        if head is not None and followers and not self._can_follow(head, followers):
            self._lower_together(head, [])
            head = None
        self._lower_together(head, followers)

    def _can_follow(self, head: Node, followers: list[Node]) -> bool:
        """An epilogue's operands and result all have the type of the sums."""
        inner = {node.outputs[0] for node in followers[:-1]}
        tensors = {tensor for node in followers for tensor in (*node.reads, *node.outputs)} - inner
        return len({self._specs[tensor].dtype for tensor in (*tensors, head.outputs[0])}) == 1

    def _lower_together(self, head: Node | None, followers: list[Node]) -> None:
        nodes = ([head] if head else []) + followers
        results = nodes[-1].outputs
        specs = [self._specs[tensor] for tensor in results]
        self._begin(nodes)
        try:
            site = NodeSite(
                self._planner,
                self._placement,
                results,
                specs,
                Tail(*self._join(head, followers)) if followers else Tail(),
            )
            self._arrays.update(zip(results, self._lower_head(head, site) if head else [_lower_formula(site)]))
        except Error as error:
            raise type(error)(f"{nodes[0]}: {error}") from None
        except MemoryError as error:
            raise out_of_memory(nodes[0], error) from None

    def _join(self, head: Node | None, followers: list[Node]) -> tuple[Formula, tuple[Array, ...]]:
        """The followers as one formula, and its operands. The head's result, if there is one, comes before those."""
        specs, first = self._specs, int(head is not None)
        made: dict[int, int] = {head.outputs[0]: 0} if head else {}
        operands: dict[Array, int] = {}
        parts = []
        for number, node in enumerate(followers):
            assert isinstance(node.operator, Elementwise)
            reads = node.reads
            inputs = [specs[tensor] for tensor in reads]
            sources = [
                made[x] if x in made else first + operands.setdefault(self._seen_as(x, shape), len(operands))
                for x, shape in zip(reads, node.operator.aligned(*inputs))
            ]
            parts.append((node.operator.formula(*inputs), tuple(sources)))
            made[node.outputs[0]] = ~number
        return joined(first + len(operands), tuple(parts)), tuple(operands)

    def _seen_as(self, tensor: int, shape: tuple[int, ...]) -> Array:
        array = self.array(tensor)
        return array if array.shape == shape else reshaped(self._planner, array, shape)

    def _lower_head(self, node: Node, site: NodeSite) -> list[Array]:
        inputs = [None if tensor is None else self.array(tensor) for tensor in node.inputs]
        if hasattr(node.operator, "lower"):
            return as_list(node.operator.lower(site, *inputs))
        outputs = [site.output(number=number) for number in range(len(node.outputs))]
        self._planner.host(partial(_evaluate, node), *(x for x in inputs if x is not None), *outputs)
        return outputs


def _convolution(node: Node) -> Convolution:
    assert isinstance(node.operator, Convolution)
    return node.operator


def _lower_formula(site: NodeSite) -> Array:
    """A formula's result takes the layout of its largest input. What an Expand repeats counts once."""
    (formula, inputs), shape = site.tail, site.specs[0].shape
    largest = max(inputs, key=lambda x: (math.prod(compress(x.shape, x.strides)), not x.is_constant))
    out = site.output(order_like(largest, shape) if largest.shape == shape else None, gaps=True)
    apply(site.planner, formula, inputs, out)
    return out


def _evaluate(node: Node, *arrays: np.ndarray) -> None:
    """A host step: the node's inputs come first in `arrays`, and then its outputs."""
    given = iter(arrays)
    with blame(node):
        results = node.operator.evaluate(*[None if tensor is None else next(given) for tensor in node.inputs])
    for out, result in zip(given, as_list(results)):
        out[...] = result
