"""Rewrites that need shapes. They run once for each class of sizes, between inference and fusion."""

from collections.abc import Mapping

from tilewright.compiler.program import Program
from tilewright.compiler.shaped_passes.compose_views import compose_views
from tilewright.compiler.shaped_passes.editor import Derived, ShapedEditor
from tilewright.compiler.shaped_passes.pointwise import (
    convolve_before_depthwise,
    gate_weights,
    merge_products,
    project_before_resizing,
)
from tilewright.compiler.shaped_passes.views import hoist_above_views, skip_identity
from tilewright.ops.operator import Spec

__all__ = ["Derived", "ShapedEditor", "specialise"]


def specialise(program: Program, specs: Mapping[int, Spec], derived: Derived, exact: bool) -> ShapedEditor:
    """With `exact`, each sum keeps the terms that the model gives it."""
    editor = ShapedEditor(program, specs, derived)
    editor.sweep(skip_identity)
    if not exact:
        editor.sweep(project_before_resizing)
        editor.sweep(merge_products)
        editor.sweep(gate_weights)
    editor.sweep(convolve_before_depthwise)
    editor.sweep(hoist_above_views)
    editor.sweep(compose_views)
    return editor
