"""Each op's schema, shape rule and lowering, side by side, by family."""

# Importing a family enters its operators in `KINDS`.
# ruff: noqa: F401
from tilewright.ops import (
    activations,
    arithmetic,
    blocked_weights,
    casts,
    convolution,
    einsum,
    elementwise,
    fourier,
    gradients,
    heads,
    integer_products,
    matmul,
    normalisation,
    patterns,
    pooling,
    quantisation,
    recurrent,
    reduction,
    selection,
    sequences,
    softmax,
    suppression,
)
from tilewright.ops.movement import arrangement, indexing, scatter, shapes, views
from tilewright.ops.operator import KINDS as KINDS
from tilewright.ops.sampling import blocks, resize, warping
