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
from tilewright.ops.gradients import activations as activation_gradients
from tilewright.ops.gradients import convolution as convolution_gradients
from tilewright.ops.gradients import normalisation as normalisation_gradients
from tilewright.ops.gradients import pooling as pooling_gradients
from tilewright.ops.movement import arrangement, indexing, scatter, shapes, views
from tilewright.ops.operator import KINDS as KINDS
from tilewright.ops.sampling import blocks, resize, warping
