"""Each op's schema, shape rule and lowering, side by side, by family."""

from tilewright.ops import (
    activations,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalisation,
    pooling,
    reduction,
    shapes,
)
from tilewright.ops.operator import KINDS as KINDS

FAMILIES = (activations, convolution, elementwise, indexing, matmul, normalisation, pooling, reduction, shapes)
"""Importing a family enters its operators in `KINDS`."""
