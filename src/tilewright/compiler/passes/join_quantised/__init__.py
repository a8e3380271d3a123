"""Turns float ops between quantisers into integer ones, and keeps the tensors between them in 8 bits.

Every front end gives one form: DequantizeLinear, a float op, QuantizeLinear. That form runs as it is, so each pass
here may decline whatever it does not know. A tensor's "levels" are its quantised values: the 8-bit integers.
"""

from collections.abc import Mapping

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.fold_constants import fold_constants
from tilewright.compiler.passes.join_activations import join_activations
from tilewright.compiler.passes.join_quantised.movement import move_levels
from tilewright.compiler.passes.join_quantised.products import join_products
from tilewright.compiler.passes.join_quantised.recurrent import join_recurrent
from tilewright.compiler.passes.join_quantised.requantising import fold_requantising
from tilewright.compiler.passes.join_quantised.tables import tabulate
from tilewright.compiler.passes.join_quantised.transforms import allow_transforms
from tilewright.compiler.passes.join_quantised.unsigned import restate_unsigned
from tilewright.compiler.passes.keep_narrow_weights import keep_dequantised_weights
from tilewright.compiler.passes.remove_identities import remove_identities
from tilewright.compiler.program import Node
from tilewright.ops.operator import Spec
from tilewright.ops.quantisation import DequantizeLinear


def join_quantised(editor: Editor) -> None:
    if not editor.nodes(DequantizeLinear):
        return
    editor.run(
        fold_all_but_weights,
        join_recurrent,
        restate_unsigned,
        move_levels,
        # Weights may have been transposed or reshaped on their way to a product.
        fold_all_but_weights,
        join_products,
        keep_dequantised_weights,
        # The 8-bit constants that are left are not weights, but the scales and shifts of chains.
        fold_constants,
        # Before the requantising is folded, which would take the last factor out of a spelled-out GELU or hard-swish.
        join_activations,
        allow_transforms,
        tabulate,
        fold_requantising,
        remove_identities,
    )


def fold_all_but_weights(editor: Editor) -> None:
    """Fold constants, but leave 8-bit weights as they are, for the integer products."""
    fold_constants(editor, keep=_dequantises_weights)


def _dequantises_weights(node: Node, constants: Mapping[int, Spec]) -> bool:
    if not isinstance(node.operator, DequantizeLinear):
        return False
    levels = constants[node.reads[0]]
    return levels.dtype.itemsize == 1 and levels.rank > 0
