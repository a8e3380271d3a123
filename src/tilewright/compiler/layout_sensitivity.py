"""Finds the tensors whose layout would show in the last bits of a result."""

from tilewright.compiler.program import Program
from tilewright.ops.blocked_weights import NarrowMatMul
from tilewright.ops.convolution import Convolving
from tilewright.ops.einsum import Einsum
from tilewright.ops.gradients.summing import SummingGradient
from tilewright.ops.matmul import MatMul
from tilewright.ops.normalisation import Normalisation
from tilewright.ops.pooling import Pooling
from tilewright.ops.recurrent import Recurrent
from tilewright.ops.reduction import Reduction
from tilewright.ops.sampling.resize import Resizing

# Whatever the layout of their inputs, these sum in one order and write one layout.
_SETS_ITS_LAYOUT = (Convolving, MatMul, NarrowMatMul, Pooling, Recurrent)


def layout_sensitive(program: Program) -> set[int]:
    """The tensors whose layout reaches a sum that runs in the order of memory, such as a reduction's.

    Most ops hand their input's layout on to their result.
    """
    tensors: set[int] = set()
    for node in reversed(program.nodes):
        hands_on = not isinstance(node.operator, _SETS_ITS_LAYOUT) and not tensors.isdisjoint(node.outputs)
        blends = isinstance(node.operator, Resizing) and node.operator.blends
        if hands_on or blends or isinstance(node.operator, Reduction | Normalisation | Einsum | SummingGradient):
            tensors.update(node.reads)
    return tensors
