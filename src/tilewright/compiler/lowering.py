"""Lowers a program's groups, for inputs of known specs, into the calls of one template."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.compiler.fusion import Fusion, Group
from tilewright.compiler.placement import Placement
from tilewright.compiler.program import Node
from tilewright.compiler.shape_arithmetic import holds_sizes, unless_settled, with_whole_numbers, without_sizes
from tilewright.errors import blame
from tilewright.kernels.elementwise.formula import Formula, FormulaBuilder
from tilewright.op import onnx_types
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Operator, Spec, as_list
from tilewright.routines.elementwise import apply, order_like, reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import ABSOLUTE, WORDS, Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import always_equal, typical

# A NumPy op on sizes alone, such as a Range, runs once for each plan if it leaves the plan this small.
_MOST_TABLE_ELEMENTS = 1 << 12


@dataclass
class NodeSite:
    """The `Site` of a node whose results are the `tensors`."""

    planner: Planner
    placement: Placement
    tensors: Sequence[int]
    specs: Sequence[Spec]
    epilogue: Epilogue

    def output(self, order: Sequence[int] | None = None, *, gaps: bool = False, number: int = 0) -> Array:
        return self.placement.place(self.tensors[number], order, gaps)

    def joined(self, order: Sequence[int]) -> Array:
        return self.placement.home(self.tensors[0], order)


class GroupLink:
    """The `Link` of a group that has a head."""

    def __init__(self, lowering: "Lowering", group: Group, specs: Mapping[int, Spec]) -> None:
        assert group.head is not None
        self._lowering = lowering
        self._group = group
        self._head = group.head
        self.operator: Operator = group.head.operator
        self.inputs: Sequence[Spec | None] = [None if x is None else specs[x] for x in group.head.inputs]
        self.result: Spec = specs[group.outputs[0]]

    def array(self, number: int) -> Array | None:
        tensor = self._head.inputs[number] if number < len(self._head.inputs) else None
        return None if tensor is None else self._lowering.array(tensor)

    def epilogue(self) -> Epilogue:
        return self._lowering.epilogue(self._group)


class Lowering:
    """Lowers groups one by one, and keeps the array of each tensor.

    `arrays` starts with the inputs and the constants. `varies` says whether the program meets many sizes.
    """

    def __init__(
        self, planner: Planner, placement: Placement, specs: Mapping[int, Spec], arrays: dict[int, Array], varies: bool
    ) -> None:
        self._planner = planner
        self._placement = placement
        self._specs = specs
        self._arrays = arrays
        self._varies = varies

    def lower(self, fusion: Fusion) -> None:
        groups = fusion.groups(self._specs)
        position = 0
        while position < len(groups):
            chain = self._chain(fusion, groups, position)
            if len(chain) > 1:
                self._lower_chain(chain)
            else:
                self._lower_group(groups[position])
            position += max(len(chain), 1)

    def array(self, tensor: int) -> Array:
        """The array of a tensor that has been lowered, or whose value is known."""
        if tensor not in self._arrays:
            self._arrays[tensor] = self._known(unless_settled(self._specs[tensor]))
        return self._arrays[tensor]

    def epilogue(self, group: Group) -> Epilogue:
        """The followers as one formula. Its first input is the head's result, if there is a head."""
        inner = {node.outputs[0] for node in group.nodes}
        operands: dict[Hashable, Array] = {}
        sources: list[list[Hashable]] = []
        for node in group.followers:
            sources.append([])
            for tensor, shape in zip(node.reads, _elementwise(node).aligned(*self._input_specs(node))):
                if tensor in inner:
                    sources[-1].append(tensor)
                else:
                    array = self._seen_as(tensor, shape)
                    operands[array.key] = array
                    sources[-1].append(array.key)

        inputs: list[Hashable] = [*(group.head.outputs[:1] if group.head else ()), *operands]
        numbers = {source: number for number, source in enumerate(inputs)}
        builder = FormulaBuilder(len(inputs))
        for node, own in zip(group.followers, sources):
            formula = _elementwise(node).formula(*self._input_specs(node))
            numbers[node.outputs[0]] = builder.apply(formula, [numbers[source] for source in own])
        return Epilogue(builder.formula(), tuple(operands.values()))

    def _known(self, spec: Spec) -> Array:
        planner = self._planner
        spec = with_whole_numbers(spec)
        assert spec.value is not None
        if not holds_sizes(spec):
            array = Array.of(spec.value)
            array.buffer.is_transient = self._varies
            return array
        sizes = spec.value.reshape(-1).tolist()
        if spec.dtype.kind != "f":
            return planner.numbers(sizes, spec.shape, spec.dtype)
        floats = planner.empty(spec.shape, spec.dtype)
        apply(planner, Formula.of("cast", 1, spec.dtype), [planner.numbers(sizes, spec.shape)], floats)
        return floats

    def _chain(self, fusion: Fusion, groups: Sequence[Group], first: int) -> Sequence[Group]:
        """The groups from `first` on that the head of the first group wants to run as one step."""
        head = groups[first].head
        if head is None or head.operator.longest_chain == 1:
            return ()
        offered = [groups[first]]
        for group in groups[first + 1 : first + head.operator.longest_chain]:
            can_chain = group.head is not None and group.head.operator.longest_chain > 1
            if not can_chain or not fusion.feeds_only(offered[-1], group):
                break
            offered.append(group)
        if len(offered) == 1:
            return ()
        with blame(head):
            return offered[: head.operator.chain_length(self._planner, self._links(offered))]

    def _links(self, chain: Sequence[Group]) -> list[GroupLink]:
        return [GroupLink(self, group, self._specs) for group in chain]

    def _lower_chain(self, chain: Sequence[Group]) -> None:
        nodes = [node for group in chain for node in group.nodes]
        results = chain[-1].outputs
        self._begin(nodes, may_flush=all(group.may_flush for group in chain))
        with blame(nodes[0]):
            self._arrays[results[0]] = nodes[0].operator.lower_chain(
                self._site(results, Epilogue()), self._links(chain)
            )

    def _lower_group(self, group: Group) -> None:
        specs = [self._specs[tensor] for tensor in group.outputs]
        if all(0 in spec.shape for spec in specs):
            self._arrays.update(zip(group.outputs, [self._planner.empty(spec.shape, spec.dtype) for spec in specs]))
            return
        self._begin(group.nodes, group.may_flush)
        with blame(group.nodes[0]):
            site = self._site(group.outputs, self.epilogue(group) if group.followers else Epilogue())
            results = [_lower_formula(site)] if group.head is None else self._lower_head(group.head, site)
        self._arrays.update(zip(group.outputs, results))

    def _lower_head(self, node: Node, site: NodeSite) -> list[Array]:
        inputs = [None if tensor is None else self.array(tensor) for tensor in node.inputs]
        if hasattr(node.operator, "lower"):
            results = as_list(node.operator.lower(site, *inputs))
            return [_as_transient(x, inputs[0]) for x in results] if self._varies and inputs else results
        given = [x for x in inputs if x is not None]
        is_known = not node.operator.is_random and all(x.buffer.base in (ABSOLUTE, WORDS) for x in given)
        if is_known and sum(math.prod(typical(spec.shape)) for spec in site.specs) <= _MOST_TABLE_ELEMENTS:
            outputs = [self._planner.table(spec.shape, spec.dtype) for spec in site.specs]
            self._planner.fill_tables(node.host_op(node.reads), *given, *outputs)
        else:
            outputs = [site.output(number=number) for number in range(len(node.outputs))]
            self._planner.host(node.host_op(node.reads), *given, *outputs)
        return outputs

    def _begin(self, nodes: Sequence[Node], may_flush: bool) -> None:
        # Several nodes may stand for one op.
        ops = {id(op): op for node in nodes for op in node.ops}.values()
        step = self._planner.begin(*[op.kind for op in ops], name=nodes[0].ops[0].name or "", may_flush=may_flush)
        if self._planner.report:
            step.onnx_types = onnx_types(ops)
            step.shape = self._specs[nodes[-1].outputs[0]].shape
            step.writes = nodes[-1].outputs
            step.reads = tuple(x for node in nodes for x in node.reads if self._specs[x].value is None)

    def _site(self, tensors: Sequence[int], epilogue: Epilogue) -> NodeSite:
        return NodeSite(self._planner, self._placement, tensors, [self._specs[tensor] for tensor in tensors], epilogue)

    def _input_specs(self, node: Node) -> list[Spec]:
        return [without_sizes(self._specs[tensor]) for tensor in node.reads]

    def _seen_as(self, tensor: int, shape: Shape) -> Array:
        array = self.array(tensor)
        return array if array.shape == shape else reshaped(self._planner, array, shape)


def _elementwise(node: Node) -> Elementwise:
    assert isinstance(node.operator, Elementwise)
    return node.operator


def _as_transient(result: Array, source: Array | None) -> Array:
    """`result`, marked as transient if it is a slice of the weights `source`.

    Such a slice was not folded, so it depends on a size. A packed copy for each size would fill the memory.
    """
    data = result.buffer.data
    if data is None or source is None or result.buffer is not source.buffer or always_equal(result.size, source.size):
        return result
    buffer = Array.of(data).buffer
    buffer.is_transient = True
    return result._replace(buffer=buffer)


def _lower_formula(site: NodeSite) -> Array:
    """Lower a group with no head. The result takes the layout of the input with the most distinct elements."""

    def weight(x: Array) -> tuple[int, bool]:
        return math.prod(typical(size) for size, stride in zip(x.shape, x.strides) if stride), not x.is_constant

    formula, inputs = site.epilogue
    shape = site.specs[0].shape
    largest = max(inputs, key=weight)
    out = site.output(order_like(largest, shape) if largest.shape == shape else None, gaps=True)
    apply(site.planner, formula, inputs, out)
    return out
