"""Takes sparse tensors as weights. They enter a program as dense constants, so any algorithm can be chosen for them."""

import math
from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.support.forking import imported

# Ten times VGG-16's largest layer. A tiny sparse tensor can state any shape.
_MOST_ELEMENTS = 1 << 30


def is_sparse(value: Any) -> bool:
    """Whether `value` is a sparse tensor of Tilewright, SciPy, torch, Paddle or CuPy, none of which is imported."""
    if isinstance(value, np.ndarray):
        return False
    if callable(getattr(value, "is_sparse", None)):
        return bool(value.is_sparse())
    return hasattr(value, "nnz") or "sparse" in str(getattr(value, "layout", ""))


def check_expandable(shape: tuple[int, ...], earlier: int = 0) -> None:
    """Refuse weights that are too large to make dense. `earlier` counts the elements of the model's other ones."""
    if earlier + math.prod(size or 1 for size in shape) > _MOST_ELEMENTS:
        raise UnsupportedError(
            f"sparse weights of shape {shape} are too large: with their zeros, the most is {_MOST_ELEMENTS:,} elements"
            + (f" in all, and others have taken {earlier:,}." if earlier else ".")
        )


def expanded(value: Any) -> np.ndarray:
    """The dense form of a sparse tensor."""
    tensor = imported("tilewright.sparse.foreign").convert(value)
    check_expandable(tensor.shape)
    return tensor.to_dense()
