"""Lowers an attention that has been found: its links become formulas, and its tensors the kernel's operands."""

import math
from collections.abc import Callable, Mapping, Sequence

from tilewright.compiler.attention import Attention, Factor, Link, operands_of, swapped
from tilewright.compiler.shape_arithmetic import without_sizes
from tilewright.kernels.elementwise.formula import FormulaBuilder
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.operator import Site, Spec
from tilewright.ops.softmax import SoftMax
from tilewright.routines.attention import attend
from tilewright.routines.elementwise import reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, Shape


class AttentionLowering:
    """`array` gives the place of a tensor that has been lowered, or whose value is known."""

    def __init__(self, site: Site, specs: Mapping[int, Spec], array: Callable[[int], Array]) -> None:
        self._site = site
        self._specs = specs
        self._array = array

    def lower(self, attention: Attention) -> Array:
        planner = self._site.planner
        scores = self._specs[attention.scoring.outputs[0]].shape
        queries = self._factor(attention.queries, scores[:-2])
        keys = self._factor(attention.keys, scores[:-2])
        values = self._factor(attention.values, self._site.specs[0].shape[:-2])
        result = self._site.output(attention.order)

        planner.step.algorithm = "attention"
        planner.step.flops = 2 * math.prod(scores) * (keys.shape[-1] + values.shape[-1])
        assert isinstance(attention.softmax.operator, SoftMax)
        attend(
            planner,
            queries,
            keys,
            values,
            swapped(result) if attention.is_transposed else result,
            on_queries=self._formula(attention.scales),
            on_scores=self._formula(attention.on_scores),
            on_weights=self._formula(attention.on_weights),
            masked_rows_are_zero=attention.softmax.operator.mode == "inf_as_zero",
        )
        return result

    def _factor(self, factor: Factor, batch: Shape) -> Array:
        x = self._array(factor.tensor)
        x = swapped(x) if factor.is_transposed else x
        return x.broadcast((*batch, *x.shape[-2:]))

    def _formula(self, links: Sequence[Link]) -> Epilogue:
        """The links as one formula, with operands that are [batch..., key, query]."""
        links = [link for link in links if isinstance(link.node.operator, Elementwise)]
        builder = FormulaBuilder(1 + sum(len(operands_of(link)) for link in links))
        operands: list[Array] = []
        latest = 0
        for link in links:
            numbers = {link.source: latest}
            for node in (*link.inlined, link.node):
                assert isinstance(node.operator, Elementwise)
                specs = [without_sizes(self._specs[tensor]) for tensor in node.reads]
                inputs = []
                for tensor, shape in zip(node.reads, node.operator.aligned(*specs)):
                    if tensor not in numbers:
                        operands.append(self._operand(tensor, shape, link))
                    inputs.append(numbers.get(tensor, len(operands)))
                latest = numbers[node.outputs[0]] = builder.apply(node.operator.formula(*specs), inputs)
        return Epilogue(builder.formula(), tuple(operands))

    def _operand(self, tensor: int, shape: Shape, link: Link) -> Array:
        x = reshaped(self._site.planner, self._array(tensor), shape).broadcast(self._specs[link.node.outputs[0]].shape)
        return swapped(x) if link.keys_last else x
