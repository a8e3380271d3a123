"""Each op's schema, shape rule and lowering, side by side, by family."""

# Importing a family enters its operators in `KINDS`.
from tilewright.ops import (  # noqa: F401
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
from tilewright.ops.movement import (
    arrangement,  # noqa: F401
    indexing,  # noqa: F401
    scatter,  # noqa: F401
    shapes,  # noqa: F401
    views,  # noqa: F401
)
from tilewright.ops.operator import KINDS as KINDS
from tilewright.ops.sampling import (
    blocks,  # noqa: F401
    resize,  # noqa: F401
    warping,  # noqa: F401
)
