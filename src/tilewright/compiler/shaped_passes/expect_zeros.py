"""Tells each product what share of zeros to expect in its input, from the ops that make that input.

No result depends on the guess being right. A product that expects none is compiled without the loop that skips them,
and one that expects many is estimated to be faster.
"""

import statistics
from dataclasses import replace

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.compiler.shape_arithmetic import without_sizes
from tilewright.ops.attention import Attention
from tilewright.ops.convolution import Convolving
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.integer_products import IntegerProduct
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.arrangement import Blocks, Pad
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import Slice, Split, StaticTranspose
from tilewright.ops.normalisation import BatchNormInference, Normalisation
from tilewright.ops.operator import KINDS
from tilewright.ops.pooling import Pooling
from tilewright.ops.sampling.resize import Resizing
from tilewright.ops.softmax import SoftMax

Shares = dict[int, float | None]
"""The expected share of zeros by tensor. It is None, or missing, where nothing is known."""

# A trained ResNet-50's layers have 40 to 85% on photos, and 63% on average.
_AFTER_RELU = 0.6
# The ReLU of a sum with a residual has as few as 20%.
_AFTER_RESIDUAL = 0.35
_RECTIFIERS = frozenset({"relu", "relu6", "thresholded_relu"})
_WITHOUT_ZEROS = frozenset(
    "celu elu exp gelu gelu_tanh leaky_relu mish multiply_add selu sigmoid silu softplus softsign swish tanh".split()
)
_SUMMING = Attention | BatchNormInference | Convolving | MatMul | Normalisation | SoftMax
_MOVING = Blocks | Pad | Reshaping | Slice | Split | StaticTranspose


def expect_zeros(editor: Editor) -> None:
    shares: Shares = {}
    for node in editor.nodes():
        shares.update(dict.fromkeys(node.outputs, _share(editor, node, shares)))
    for node in editor.visit(Convolving | MatMul):
        operator = node.operator
        assert isinstance(operator, Convolving | MatMul)
        share = shares.get(node.reads[0])
        if share is not None and not isinstance(operator, IntegerProduct):
            editor.replace(node, replace(operator, input_zeros=share), node.inputs)


def _share(editor: Editor, node: Node, shares: Shares) -> float | None:
    operator = node.operator
    inputs = [shares.get(tensor) for tensor in node.reads]
    known = [share for share in inputs if share is not None]
    if isinstance(operator, _SUMMING):
        return 0
    if isinstance(operator, _MOVING):
        return inputs[0]
    if isinstance(operator, Concat):
        return statistics.fmean(known) if known == inputs else None
    if isinstance(operator, Pooling | Resizing):
        return 0 if inputs[0] == 0 else None
    return _elementwise_share(editor, node, shares) if isinstance(operator, Elementwise) else None


def _elementwise_share(editor: Editor, node: Node, shares: Shares) -> float | None:
    assert isinstance(node.operator, Elementwise)
    terms = node.operator.formula(*(without_sizes(editor.specs[tensor]) for tensor in node.reads)).terms
    function = terms[-1].function if terms else "identity"
    variables = [shares.get(tensor) for tensor in node.reads if editor.specs[tensor].value is None]
    if function in _RECTIFIERS or _has_floor_at_zero(editor, node):
        source = editor.writer(node.reads[0], KINDS["Add"])
        has_residual = source is not None and any(shares.get(tensor) for tensor in source.reads)
        return _AFTER_RESIDUAL if has_residual else _AFTER_RELU
    if function in _WITHOUT_ZEROS or (function in ("add", "subtract") and 0 in variables):
        return 0
    if function in ("multiply", "divide", "affine") and variables:
        # A gate keeps the zeros of what it scales.
        return max((share for share in variables if share), default=None if None in variables else 0)
    return None


def _has_floor_at_zero(editor: Editor, node: Node) -> bool:
    """Whether the node is a ReLU or a ReLU6 that is spelled as a clamp or a maximum."""
    if isinstance(node.operator, KINDS["Clamp"]):
        return vars(node.operator)["min"] == 0
    if not isinstance(node.operator, (KINDS["Clip"], KINDS["Maximum"])) or len(node.inputs) < 2:
        return False
    floor = None if node.inputs[1] is None else editor.specs[node.inputs[1]].value
    return floor is not None and floor.size == 1 and floor.dtype.kind == "f" and not floor.any()
