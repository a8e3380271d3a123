"""Passes that need shapes. They run once for each class of sizes, between inference and fusion."""

from collections.abc import Mapping
from typing import NamedTuple

from tilewright.compiler.editor import Derived, Editor
from tilewright.compiler.program import Program
from tilewright.compiler.shaped_passes.compose_views import compose_views
from tilewright.compiler.shaped_passes.expect_zeros import expect_zeros
from tilewright.compiler.shaped_passes.join_attention import join_attention
from tilewright.compiler.shaped_passes.pointwise import (
    convolve_before_depthwise,
    gate_weights,
    merge_products,
    project_before_resizing,
)
from tilewright.compiler.shaped_passes.quantise_in_stems import quantise_in_stems
from tilewright.compiler.shaped_passes.scatter_whole_rows import scatter_whole_rows
from tilewright.compiler.shaped_passes.share_keys import share_keys
from tilewright.compiler.shaped_passes.views import hoist_above_views, skip_identities
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Array

__all__ = ["Derived", "specialise"]

PASSES = (
    skip_identities,
    scatter_whole_rows,
    project_before_resizing,
    merge_products,
    gate_weights,
    convolve_before_depthwise,
    hoist_above_views,
    compose_views,
    join_attention,
    share_keys,
    quantise_in_stems,
    expect_zeros,
)
# `exact` leaves these out, so that each sum keeps the terms that the model gives it.
INEXACT = {project_before_resizing, merge_products, gate_weights}


class Specialised(NamedTuple):
    """A program for one class of sizes. It holds only the nodes that run: a known value is in the tensor's spec."""

    program: Program
    specs: dict[int, Spec]
    constants: dict[int, Array]
    """The constants that the passes have derived from the weights."""


def specialise(program: Program, specs: Mapping[int, Spec], derived: Derived, exact: bool) -> Specialised:
    editor = Editor(program, specs, derived)
    editor.run(*(rewrite for rewrite in PASSES if not (exact and rewrite in INEXACT)))
    return Specialised(editor.program(), editor.specs, editor.derived_arrays)
