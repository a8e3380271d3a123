"""Replaces an integer product, a softmax, its quantiser and a second integer product by one `IntegerAttention`."""

from typing import NamedTuple

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.join_quantised.levels import SIGN_OFFSET, parameters_of, zero_point
from tilewright.compiler.program import Node
from tilewright.compiler.shaped_passes.attention_epilogue import path_epilogue
from tilewright.compiler.shaped_passes.find_attention import LONGEST_PATH, Finder
from tilewright.compiler.shaped_passes.views import is_same_shape
from tilewright.jit import FLOAT32, INT16, UINT8
from tilewright.kernels.products.integer_attention import SMALLEST_WEIGHT_SCALE
from tilewright.ops.integer_products import IntegerMatMul
from tilewright.ops.quantisation import DequantizeLinear, FlipSign, QuantizeLinear
from tilewright.ops.quantised.attention import AttentionOperand, IntegerAttention
from tilewright.ops.softmax import SoftMax


class _Found(NamedTuple):
    operator: IntegerAttention
    inputs: list[int]
    nodes: list[Node]
    """In running order, up to the second product."""


class _Operand(NamedTuple):
    levels: int
    reading: AttentionOperand


def join_integer_attention(editor: Editor) -> None:
    finder = _IntegerFinder(editor)
    for mixing in editor.visit(IntegerMatMul):
        if (found := finder.ending_in(mixing)) is not None:
            ops = tuple(op for node in found.nodes for op in node.ops)
            editor.add(found.operator, found.inputs, ops, mixing.outputs[0])


class _IntegerFinder(Finder):
    def ending_in(self, mixing: Node) -> _Found | None:
        """The attention whose second product this is, unless something else reads a tensor inside it."""
        editor = self._editor
        to_weights = self._path_from_softmax(mixing.reads[0]) if self._is_product(mixing) else None
        if to_weights is None:
            return None
        softmax, quantiser, after = to_weights
        from_scoring = self._path_from_scoring(softmax.reads[0], True, LONGEST_PATH)
        if from_scoring is None:
            return None
        scoring, keys_last, on_scores = from_scoring
        left, right = self._operands(scoring)
        queries, keys = (left, right) if keys_last else (right, left)
        weights, values = self._operands(mixing)
        if queries is None or keys is None or weights is None or values is None or weights.reading.is_transposed:
            return None
        before = [node for member in on_scores for node in (*member.inlined, member.node)]
        nodes = [scoring, *before, softmax, *after, mixing]
        operands = [x for member in on_scores for x in member.operands]
        inputs = [queries.levels, keys.levels, values.levels, quantiser.reads[1], *operands]
        scores, result = (self._specs[node.outputs[0]].shape for node in (scoring, mixing))
        is_alone = editor.is_closed(nodes, mixing.outputs[0]) and {x.outputs[0] for x in nodes}.isdisjoint(inputs)
        # The product must subtract the zero point that the quantiser adds.
        has_one_zero_point = zero_point(editor, quantiser) == weights.reading.zero_point
        if not is_alone or not has_one_zero_point or 0 in scores or not is_same_shape(scores[:-2], result[:-2]):
            return None
        operator = IntegerAttention(
            batch=result[:-2],
            queries=queries.reading,
            keys=keys.reading,
            values=values.reading._replace(is_transposed=not values.reading.is_transposed),
            weights_zero_point=weights.reading.zero_point,
            result_order=self._result_order(self._after_epilogue(mixing.outputs[0]), False),
            on_scores=path_epilogue(on_scores, self._specs),
        )
        return _Found(operator, inputs, nodes)

    def _is_product(self, node: Node) -> bool:
        """Whether the node multiplies matrices of levels, whose sums int32 holds."""
        product = node.operator
        if not isinstance(product, IntegerMatMul) or product.output_type != FLOAT32:
            return False
        left, right = (self._specs[x] for x in node.reads[:2])
        return left.rank > 1 and right.rank > 1 and 0 not in left.shape and not product.could_overflow(left, right)

    def _after_epilogue(self, tensor: int) -> int:
        """The tensor that is stored, after the elementwise ops that scale and requantise this one."""
        for _ in range(LONGEST_PATH):
            reader = self._editor.only_reader(tensor)
            if reader is None or not self._keeps_shape(reader, tensor):
                break
            tensor = reader.outputs[0]
        return tensor

    def _path_from_softmax(self, levels: int) -> tuple[Node, Node, list[Node]] | None:
        """The softmax over the last axis whose weights these levels are, its quantiser, and all the nodes after it."""
        editor = self._editor
        after: list[Node] = []
        while (node := editor.sole_writer(levels)) is not None and not isinstance(node.operator, SoftMax):
            if len(after) == LONGEST_PATH or not (self._is_view(node) or isinstance(node.operator, QuantizeLinear)):
                return None
            after.insert(0, node)
            levels = node.reads[0]
        views = [each for each in after if not isinstance(each.operator, QuantizeLinear)]
        if node is None or levels != node.outputs[0] or len(after) != len(views) + 1:
            return None
        assert isinstance(node.operator, SoftMax)
        (quantiser,) = (each for each in after if isinstance(each.operator, QuantizeLinear))
        parameters = parameters_of(editor, quantiser)
        scores = self._specs[levels]
        is_plain = node.operator.mode == "none" and list(node.operator.inner(scores.rank)) == [scores.rank - 1]
        if not is_plain or scores.dtype != FLOAT32 or scores.rank < 2 or self._swaps_axes(views) is not False:
            return None
        return (node, quantiser, after) if parameters and parameters.scale >= SMALLEST_WEIGHT_SCALE else None

    def _operands(self, product: Node) -> tuple[_Operand | None, _Operand | None]:
        """Both inputs of a product, each seen with the summed axis last, or None without a constant zero point."""
        assert isinstance(product.operator, IntegerMatMul)
        x, weights, zero = product.reads
        left = right = None
        if zero in self._editor.constants:
            left = _Operand(x, AttentionOperand(self._editor.constants[zero].item(), product.operator.transpose_a))
        if (found := self._uncentred(weights)) is not None:
            right = _Operand(found[0], AttentionOperand(found[1], not product.operator.transpose_b))
        return left, right

    def _uncentred(self, weights: int) -> tuple[int, int] | None:
        """The uint8 levels and the zero point whose difference `join_products` has made these weights."""
        node = self._editor.writer(weights, FlipSign | DequantizeLinear)
        if node is None or self._specs[node.reads[0]].dtype != UINT8:
            return None
        if isinstance(node.operator, FlipSign):
            return node.reads[0], SIGN_OFFSET
        zero = zero_point(self._editor, node)
        is_centring = self._specs[weights].dtype == INT16
        return (node.reads[0], zero.item()) if is_centring and zero is not None and zero.size == 1 else None
