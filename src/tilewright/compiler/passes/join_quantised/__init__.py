"""Turns float ops between quantisers into integer ones, and keeps the tensors between them in 8 bits.

Every front end gives one form: DequantizeLinear, a float op, QuantizeLinear. That form runs as it is, so each stage
here may decline whatever it does not know.
"""

from collections.abc import Mapping

from tilewright.compiler.passes.fold_constants import fold_constants
from tilewright.compiler.passes.join_activations import join_activations
from tilewright.compiler.passes.join_quantised.movement import move_levels
from tilewright.compiler.passes.join_quantised.products import join_products
from tilewright.compiler.passes.join_quantised.requantising import fold_requantising
from tilewright.compiler.passes.join_quantised.tables import tabulate
from tilewright.compiler.passes.join_quantised.transforms import allow_transforms
from tilewright.compiler.passes.join_quantised.unsigned import restate_unsigned
from tilewright.compiler.passes.remove_identities import remove_identities
from tilewright.compiler.program import Node, Program
from tilewright.ops.operator import Spec
from tilewright.ops.quantisation import DequantizeLinear


def join_quantised(program: Program) -> Program:
    if not any(isinstance(node.operator, DequantizeLinear) for node in program.nodes):
        return program
    program = fold_constants(program, keep=_dequantises_weights)
    program = move_levels(restate_unsigned(program))
    # Weights may have been transposed or reshaped on their way to a product.
    program = fold_constants(program, keep=_dequantises_weights)
    # Folding would take the last factor out of a spelled-out GELU or hard-swish.
    program = join_activations(join_products(program))
    return tabulate(remove_identities(fold_requantising(allow_transforms(program))))


def _dequantises_weights(node: Node, constants: Mapping[int, Spec]) -> bool:
    if not isinstance(node.operator, DequantizeLinear):
        return False
    levels = constants[node.reads[0]]
    return levels.dtype.itemsize == 1 and levels.rank > 0
