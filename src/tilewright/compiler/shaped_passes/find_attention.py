"""Finds attention in a program, however it was spelled, once the shapes are known.

Attention is a product, a softmax over one of its last two axes, and a second product that sums over that axis. Between
the first two may stand any elementwise ops, such as a scale and a mask. Between the last two may stand those that
only scale weights or set them to 0. Views that together keep each matrix whole may stand anywhere.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32
from tilewright.ops.casts import CastLike, TypeCast
from tilewright.ops.einsum import EinsumProduct
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import Expand, StaticTranspose
from tilewright.ops.operator import KINDS
from tilewright.ops.softmax import SoftMax
from tilewright.routines.attention import MOST_CHANNELS
from tilewright.routines.few_rows import swapped
from tilewright.runtime.array import Array, Buffer, Shape, dense_strides

# A formula is repeated for each vector of a register tile, so its length multiplies the time to compile.
LONGEST_PATH = 10
_MOST_INLINED = 4


class PathNode(NamedTuple):
    """A node on the way from the first product to the second. A view only hands its input on."""

    node: Node
    source: int
    """The input that comes from the path's previous node."""
    keys_last: bool
    """Whether the node's result is [..., query, key], and not [..., key, query]."""
    inlined: tuple[Node, ...] = ()
    """The elementwise nodes that make its other inputs, in running order. Their results would be as large as scores."""

    @property
    def operands(self) -> list[int]:
        """The tensors that the node and its inlined nodes read beside the source."""
        if not isinstance(self.node.operator, Elementwise):
            return []
        made = {self.source, *(node.outputs[0] for node in self.inlined)}
        return [tensor for node in (*self.inlined, self.node) for tensor in node.reads if tensor not in made]


class ProductInput(NamedTuple):
    """An input of a product. It is [..., token, channel], or the other way round if it `is_transposed`."""

    tensor: int
    is_transposed: bool


class AttentionNodes(NamedTuple):
    """The nodes of one attention. `scoring` is its first product, and `mixing` its second."""

    queries: ProductInput
    keys: ProductInput
    values: ProductInput
    scales: tuple[PathNode, ...]
    """The multiplications of the queries and the keys by single numbers."""
    scoring: Node
    on_scores: tuple[PathNode, ...]
    softmax: Node
    on_weights: tuple[PathNode, ...]
    mixing: Node
    is_transposed: bool
    """Whether the result is [..., channel, query]."""
    order: Shape
    """The result's axes as they should lie in memory."""

    @property
    def nodes(self) -> list[Node]:
        """All the nodes, in running order."""
        scales, on_scores, on_weights = (
            [node for member in path for node in (*member.inlined, member.node)]
            for path in (self.scales, self.on_scores, self.on_weights)
        )
        return [*scales, self.scoring, *on_scores, self.softmax, *on_weights, self.mixing]

    @property
    def inputs(self) -> list[int]:
        """The tensors that the kernel reads from memory, in the order of the `Attention` op's inputs."""
        operands = [x for member in (*self.scales, *self.on_scores, *self.on_weights) for x in member.operands]
        return [self.queries.tensor, self.keys.tensor, self.values.tensor, *operands]


def find_attentions(editor: Editor) -> list[AttentionNodes]:
    """Each attention in the program. No two of them share a node."""
    finder = Finder(editor)
    attentions = []
    taken = set[int]()
    for softmax in editor.nodes(SoftMax):
        attention = finder.around(softmax)
        if attention is not None and taken.isdisjoint(members := {node.outputs[0] for node in attention.nodes}):
            attentions.append(attention)
            taken |= members
    return attentions


class Finder:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._specs = editor.specs

    def around(self, softmax: Node) -> AttentionNodes | None:
        """The attention that this softmax belongs to, unless something else reads a tensor inside it."""
        assert isinstance(softmax.operator, SoftMax)
        scores = self._specs[softmax.reads[0]]
        axes = softmax.operator.inner(scores.rank)
        if scores.dtype != FLOAT32 or scores.rank < 2 or len(axes) > 1 or axes[0] < scores.rank - 2:
            return None
        keys_last = axes[0] == scores.rank - 1
        before = self._path_from_scoring(softmax.reads[0], keys_last, LONGEST_PATH)
        after = self._path_to_mixing(softmax.outputs[0], keys_last)
        if before is None or after is None:
            return None
        scoring, scored_keys_last, on_scores = before
        mixing, values, on_weights = after
        left, right = _product_inputs(scoring)
        queries, keys = (left, right) if scored_keys_last else (right, left)
        scales = [member for operand in (queries, keys) if (member := self._scale(operand.tensor))]
        unscaled = {member.node.outputs[0]: member.source for member in scales}
        queries, keys = (x._replace(tensor=unscaled.get(x.tensor, x.tensor)) for x in (queries, keys))
        is_transposed = mixing.reads[0] == values.tensor
        order = self._result_order(mixing.outputs[0], is_transposed)
        attention = AttentionNodes(
            queries, keys, values, tuple(scales), scoring, on_scores, softmax, on_weights, mixing, is_transposed, order
        )
        return attention if self._suits_the_kernel(attention) and self._is_closed(attention) else None

    def _path_from_scoring(
        self, tensor: int, keys_last: bool, room: int
    ) -> tuple[Node, bool, tuple[PathNode, ...]] | None:
        """The product that `tensor` comes from, whether its result has the keys last, and the path from it."""
        views: list[Node] = []
        while (node := self._editor.sole_writer(tensor)) is not None and self._is_view(node):
            views.insert(0, node)
            tensor = node.reads[0]
        swaps = self._swaps_axes(views)
        if node is None or swaps is None or room == 0:
            return None
        after = tuple(PathNode(view, view.reads[0], keys_last) for view in views)
        keys_last = keys_last != swaps
        if self._is_product(node):
            return node, keys_last, after
        for source in node.reads:
            if self._keeps_shape(node, source) and (found := self._path_from_scoring(source, keys_last, room - 1)):
                product, first_keys_last, before = found
                member = PathNode(node, source, keys_last, self._inlined(node, source))
                return product, first_keys_last, (*before, member, *after)
        return None

    def _path_to_mixing(self, tensor: int, keys_last: bool) -> tuple[Node, ProductInput, tuple[PathNode, ...]] | None:
        """The product that these weights go to, the values that it takes, and the path to it."""
        path: list[PathNode] = []
        for _ in range(LONGEST_PATH):
            views: list[Node] = []
            while (node := self._last_reader(tensor)) is not None and self._is_view(node) and node.reads[0] == tensor:
                views.append(node)
                tensor = node.outputs[0]
            swaps = self._swaps_axes(views)
            if node is None or swaps is None:
                return None
            keys_last = keys_last != swaps
            path += (PathNode(view, view.reads[0], keys_last) for view in views)
            if self._is_product(node):
                left, right = _product_inputs(node)
                weights, other = (left, right) if left.tensor == tensor else (right, left)
                # `_product_inputs` sees the summed axis last. For the values, that is the tokens.
                is_summed_over_keys = weights.is_transposed != keys_last
                values = ProductInput(other.tensor, not other.is_transposed)
                return (node, values, tuple(path)) if is_summed_over_keys else None
            if not self._keeps_shape(node, tensor) or not self._only_scales(node, tensor):
                return None
            path.append(PathNode(node, tensor, keys_last, self._inlined(node, tensor)))
            tensor = node.outputs[0]
        return None

    def _last_reader(self, tensor: int) -> Node | None:
        readers = self._editor.readers(tensor)
        return readers[-1] if readers else None

    def _keeps_shape(self, node: Node, source: int) -> bool:
        is_elementwise = isinstance(node.operator, Elementwise)
        return is_elementwise and self._specs[source].shape == self._specs[node.outputs[0]].shape

    def _is_view(self, node: Node) -> bool:
        is_moving = isinstance(node.operator, Reshaping | StaticTranspose | Expand | CastLike)
        return is_moving and self._specs[node.reads[0]].dtype == self._specs[node.outputs[0]].dtype

    def _is_product(self, node: Node) -> bool:
        """Whether the node is a plain product of float matrices."""
        if type(node.operator) not in (MatMul, EinsumProduct) or len(node.reads) > 2:
            return False
        if isinstance(node.operator, EinsumProduct):
            left, right = node.operator.depths(*(self._specs[x] for x in node.reads))
            if left != right:
                return False
        return all(self._specs[x].rank > 1 and self._specs[x].dtype == FLOAT32 for x in node.reads)

    def _swaps_axes(self, views: Sequence[Node]) -> bool | None:
        """Whether these views together swap the last two axes. It is None if they mix, move or repeat matrices."""
        if not views:
            return False
        start = self._specs[views[0].reads[0]]
        x: Array | None = Array(Buffer(0), start.dtype, start.shape, dense_strides(start.shape))
        for view in views:
            shape = self._specs[view.outputs[0]].shape
            if x is None:
                return None
            if isinstance(view.operator, StaticTranspose):
                x = x.transposed(view.operator.axes(x.rank))
            else:
                x = x.broadcast(shape) if isinstance(view.operator, Expand) else x.reshaped(shape)
        if x is not None and x.rank > 1:
            for swaps, seen in ((False, x), (True, swapped(x))):
                if seen.is_dense() and seen.shape[-2:] == start.shape[-2:]:
                    return swaps
        return None

    def _only_scales(self, node: Node, weights: int) -> bool:
        """Whether the node gives the same on weights that have not yet been divided by their total."""
        operator = node.operator
        others = [x for x in node.reads if x != weights]
        if isinstance(operator, TypeCast):
            return operator.output_type == FLOAT32
        # Only the test for NaN, by which exporters guard against rows that are wholly masked, may look at them.
        lookers = [inner for inner in self._inlined(node, weights) if weights in inner.reads]
        if len(others) != len(node.reads) - 1 or any(type(x.operator) is not KINDS["IsNaN"] for x in lookers):
            return False
        if type(operator) is KINDS["Select"]:
            filler = self._specs[others[1]].value
            is_guard = [x.outputs[0] for x in lookers] == others[:1]
            is_zero = filler is not None and filler.dtype == FLOAT32 and not filler.any()
            return is_zero and (not lookers or (is_guard and node.reads[2] == weights))
        return type(operator) is KINDS["Multiply"] and not lookers

    def _inlined(self, member: Node, source: int) -> tuple[Node, ...]:
        matrix = self._specs[member.outputs[0]].shape[-2:]
        found = list[Node]()
        pending = [tensor for tensor in member.reads if tensor != source]
        while pending and len(found) < _MOST_INLINED:
            tensor = pending.pop()
            node = self._editor.sole_writer(tensor)
            if node is not None and isinstance(node.operator, Elementwise) and self._specs[tensor].shape[-2:] == matrix:
                found.append(node)
                pending += (x for x in node.reads if x != source)
        return tuple(reversed(found))

    def _scale(self, tensor: int) -> PathNode | None:
        """The node that makes `tensor` by scaling another with one number, if nothing else reads its result."""
        if (node := self._editor.sole_writer(tensor)) is None:
            return None
        if type(node.operator) is KINDS["Multiply"]:
            pairs = [node.reads, node.reads[::-1]]
        else:
            pairs = [node.reads] if type(node.operator) is KINDS["Divide"] else []
        for source, number in pairs:
            if self._specs[source].shape == self._specs[tensor].shape and math.prod(self._specs[number].shape) == 1:
                return PathNode(node, source, keys_last=True) if source != number else None
        return None

    def _result_order(self, result: int, is_transposed: bool) -> Shape:
        """The result's layout, with the channels innermost. It follows a later transpose that joins the heads."""
        axes = tuple(range(self._specs[result].rank))
        if is_transposed:
            # As in a convolutional network, whose next layer wants all the heads' channels of a pixel together.
            return (*axes[:-3], axes[-1], *axes[-3:-1]) if len(axes) > 3 else (*axes[:-2], axes[-1], axes[-2])
        for reader in self._editor.readers(result):
            if reader is not None and isinstance(reader.operator, StaticTranspose):
                return (*(axis for axis in reader.operator.axes(len(axes)) if axis != axes[-1]), axes[-1])
        return axes

    def _suits_the_kernel(self, attention: AttentionNodes) -> bool:
        scores, out = (self._specs[node.outputs[0]].shape for node in (attention.scoring, attention.mixing))
        if 0 in scores or math.prod(scores[:-2]) != math.prod(out[:-2]):
            return False
        for tensor, is_transposed in (attention.keys, attention.values):
            spec = self._specs[tensor]
            # One constant matrix is a layer's weights, which a product of its own packs once, and may prune.
            if spec.rank == 2 and spec.value is not None:
                return False
            if not 0 < spec.shape[-2 if is_transposed else -1] <= MOST_CHANNELS:
                return False
        return True

    def _is_closed(self, attention: AttentionNodes) -> bool:
        nodes = attention.nodes
        inner = {tensor for node in nodes[:-1] for tensor in node.outputs}
        return self._editor.is_closed(nodes, attention.mixing.outputs[0]) and inner.isdisjoint(attention.inputs)


def _product_inputs(product: Node) -> tuple[ProductInput, ProductInput]:
    """Both inputs of a product, each seen with the summed axis last."""
    assert isinstance(product.operator, MatMul)
    left, right = product.reads
    return ProductInput(left, product.operator.transpose_a), ProductInput(right, not product.operator.transpose_b)
