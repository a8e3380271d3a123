"""Each op's schema, shape rule and lowering, side by side, by family."""

# Importing a family enters its operators in `KINDS`.
from tilewright.ops import (  # noqa: F401
    activations,
    arithmetic,
    arrangement,
    blocks,
    casts,
    convolution,
    einsum,
    elementwise,
    fourier,
    heads,
    indexing,
    integer_products,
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
    sequences,
    shapes,
    softmax,
    suppression,
    views,
    warping,
)
from tilewright.ops.operator import KINDS as KINDS
