"""Checks that the shape rules of many ops share."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape, channels_last
from tilewright.sizes.unknown import is_unknown

DataFormat = Literal["NXC", "NCX"]
AutoPad = Literal["none", "valid", "same_upper", "same_lower"]

FLOATS = "f"
NUMBERS = "fiu"
INTEGERS = "iu"
BOOLEANS = "b"
ANY = "fiub"
"""Sets of NumPy's dtype kinds."""
_KIND_NAMES = {FLOATS: "floats", NUMBERS: "numbers", INTEGERS: "integers", BOOLEANS: "booleans"}


def common_type(kinds: str, *inputs: Spec | None) -> np.dtype:
    """The one type of all the inputs, which must be of one of `kinds`."""
    dtype, *others = [x.dtype for x in inputs if x is not None]
    for other in others:
        if other != dtype:
            raise InvalidArgumentError(f"its inputs must have one type, but have {dtype} and {other}.")
    if dtype.kind not in kinds:
        raise UnsupportedError(f"it works on {_KIND_NAMES[kinds]}, and not on {dtype}. Cast its inputs first.")
    return dtype


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            # Sizes of 1 are ruled out first, so that open sizes are only compared with those that they must equal.
            if _is_one(result[axis]):
                result[axis] = size
            elif not _is_one(size) and size != result[axis]:
                raise InvalidArgumentError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast.")
    return tuple(result)


def _is_one(size: int) -> bool:
    return not is_unknown(size) and size == 1


def common_rank(ranks: Sequence[int | None]) -> int | None:
    """The rank of tensors that must all have the same one, or None if none of their ranks is known."""
    return next((rank for rank in ranks if rank is not None), None)


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for a tensor of rank {rank}.")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> Shape:
    result = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(result)) != len(result):
        raise InvalidArgumentError(f"the axes {result} name one axis twice.")
    return result


def integers(x: Spec, name: str) -> Shape:
    """The numbers in one of an operator's `value_inputs`."""
    assert x.value is not None
    if x.dtype.kind not in INTEGERS or x.rank > 1:
        raise InvalidArgumentError(f"{name} must be a list of integers, but is {x.dtype} of shape {x.shape}.")
    return tuple(x.value.reshape(-1).tolist())


def scalar(x: Spec, name: str) -> float:
    """The one number in one of an operator's `value_inputs`. An integer stays one."""
    assert x.value is not None
    if x.value.size != 1:
        raise InvalidArgumentError(f"{name} has shape {x.shape}, but must be one number.")
    number: float = x.value.item()
    return number


def image_order(data_format: DataFormat, x: Shape) -> Shape:
    """The axes of an image as batch, space, channels."""
    if len(x) < 3:
        raise InvalidArgumentError(f"the input has shape {x}, but needs a batch, channels and at least one more axis.")
    return channels_last(len(x)) if data_format == "NCX" else tuple(range(len(x)))


def permuted(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


@lru_cache(maxsize=256)
def inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
