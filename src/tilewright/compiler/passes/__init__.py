"""Passes that rewrite a program and keep its results. They run once, before any shape is known."""

from tilewright.compiler.editor import Editor
from tilewright.compiler.passes.fold_batch_norm import fold_batch_norm
from tilewright.compiler.passes.fold_constants import fold_constants
from tilewright.compiler.passes.fold_pads import fold_pads
from tilewright.compiler.passes.join_activations import join_activations
from tilewright.compiler.passes.join_atan2 import join_atan2
from tilewright.compiler.passes.join_layer_norm import join_layer_norm
from tilewright.compiler.passes.join_quantised import join_quantised
from tilewright.compiler.passes.join_softmax import join_softmax
from tilewright.compiler.passes.keep_narrow_weights import keep_blocked_weights
from tilewright.compiler.passes.merge_branches import merge_branches
from tilewright.compiler.passes.merge_duplicates import merge_duplicates
from tilewright.compiler.passes.nest_concats import nest_concats
from tilewright.compiler.passes.remove_identities import remove_identities
from tilewright.compiler.passes.remove_zero_channels import remove_zero_channels
from tilewright.compiler.passes.resolve_sequences import resolve_sequences
from tilewright.compiler.passes.skip_half_casts import skip_half_casts
from tilewright.compiler.passes.skip_splits import skip_splits
from tilewright.compiler.passes.split_batch_norms import split_batch_norms
from tilewright.compiler.passes.split_einsums import split_einsums
from tilewright.compiler.passes.split_resizes import split_resizes
from tilewright.compiler.program import Program

PASSES = (
    remove_identities,
    keep_blocked_weights,
    join_quantised,
    fold_constants,
    skip_half_casts,
    resolve_sequences,
    merge_duplicates,
    fold_pads,
    fold_batch_norm,
    merge_branches,
    join_activations,
    join_layer_norm,
    join_softmax,
    join_atan2,
    split_batch_norms,
    split_einsums,
    split_resizes,
    skip_splits,
    remove_zero_channels,
    nest_concats,
)
# `exact` leaves these out: 0 x NaN has to stay NaN, and no two weights may be added.
INEXACT = {merge_branches, remove_zero_channels}


def optimise(program: Program, exact: bool = False) -> Program:
    editor = Editor(program)
    editor.run(*(rewrite for rewrite in PASSES if not (exact and rewrite in INEXACT)))
    return editor.program()
