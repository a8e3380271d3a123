"""Each op's schema, shape rule and lowering, side by side, by family."""

from tilewright.ops import (
    activations,
    arrangement,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalisation,
    patterns,
    pooling,
    recurrent,
    reduction,
    resize,
    scatter,
    selection,
    shapes,
    views,
)
from tilewright.ops.operator import KINDS as KINDS

FAMILIES = (
    activations,
    arrangement,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalisation,
    patterns,
    pooling,
    recurrent,
    reduction,
    resize,
    scatter,
    selection,
    shapes,
    views,
)
"""Importing a family enters its operators in `KINDS`."""
