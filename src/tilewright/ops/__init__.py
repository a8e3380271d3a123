"""Each op's schema, shape rule and lowering, side by side, by family."""

from tilewright.ops import (
    activations,
    arithmetic,
    arrangement,
    casts,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalisation,
    patterns,
    pooling,
    quantisation,
    recurrent,
    reduction,
    resize,
    scatter,
    selection,
    shapes,
    softmax,
    views,
)
from tilewright.ops.operator import KINDS as KINDS

FAMILIES = (
    activations,
    arithmetic,
    arrangement,
    casts,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalisation,
    patterns,
    pooling,
    quantisation,
    recurrent,
    reduction,
    resize,
    scatter,
    selection,
    shapes,
    softmax,
    views,
)
"""Importing a family enters its operators in `KINDS`."""
