"""A tensor's description, without its data."""

from __future__ import annotations

import builtins
import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

from tilewright.dtypes import DataType, bits_of
from tilewright.errors import InvalidArgumentError
from tilewright.support.arrays import MAX_RANK

Dims = tuple[int | None, ...]
_Choice = TypeVar("_Choice", bound=StrEnum)

UNKNOWN = -(2**63)
"""How oneDNN writes a dim or a stride that is not known."""


class LayoutType(StrEnum):
    STRIDED = "strided"
    ANY = "any"
    OPAQUE = "opaque"


class Property(StrEnum):
    UNDEF = "undef"
    VARIABLE = "variable"
    CONSTANT = "constant"
    HOST_SCALAR = "host_scalar"


class Encoding(StrEnum):
    DENSE = "dense"
    COO = "coo"
    CSR = "csr"


@dataclass(frozen=True, init=False, repr=False)
class LogicalTensor:
    """An op's output feeds every op that has an input of the same `id`. None stands for an unknown rank, dim or stride.

    `strides` count elements, and are row-major unless given. A `layout_id` comes from a compiled partition.
    A tensor whose `encoding` is coo or csr holds a sparse tensor of these dims.
    """

    id: int
    data_type: DataType
    dims: Dims | None
    layout_type: LayoutType
    property: Property
    encoding: Encoding
    _strides: Dims | None
    _layout_id: int | None

    def __init__(
        self,
        id: int,
        data_type: str = DataType.UNDEF,
        dims: Sequence[int | None] | None = None,
        *,
        layout_type: str = LayoutType.STRIDED,
        strides: Sequence[int | None] | None = None,
        layout_id: int | None = None,
        property: str = Property.UNDEF,
        encoding: str = Encoding.DENSE,
    ) -> None:
        id = checked_id(id, "A tensor's id")
        layout = _choice(id, "layout_type", layout_type, LayoutType)
        sizes = _sizes(id, "dims", dims)
        steps = _sizes(id, "strides", strides)
        encoding = _choice(id, "encoding", encoding, Encoding)
        if encoding != Encoding.DENSE and (steps is not None or layout == LayoutType.OPAQUE):
            raise InvalidArgumentError(f"Tensor {id}: it is {encoding}, so it cannot have strides or an opaque layout.")
        if encoding == Encoding.CSR and sizes is not None and len(sizes) not in (2, 3):
            raise InvalidArgumentError(f"Tensor {id}: dims is {sizes}, but csr has 2 or 3 axes. coo has any number.")
        if steps is not None and layout != LayoutType.STRIDED:
            raise InvalidArgumentError(f"Tensor {id}: its layout is {layout}, so it cannot have strides.")
        if steps is not None and (sizes is None or len(steps) != len(sizes)):
            raise InvalidArgumentError(f"Tensor {id}: strides {steps} must have one entry for each of dims {sizes}.")
        if (layout_id is None) == (layout == LayoutType.OPAQUE):
            raise InvalidArgumentError(
                f"Tensor {id}: its layout is {layout} and its layout_id is {layout_id!r}, "
                "but an opaque layout needs a layout_id, and no other has one."
            )
        if steps is None and sizes is not None and layout == LayoutType.STRIDED:
            steps = row_major(sizes)
        vars(self).update(
            id=id,
            data_type=_choice(id, "data_type", data_type, DataType),
            dims=sizes,
            layout_type=layout,
            property=_choice(id, "property", property, Property),
            encoding=encoding,
            _strides=steps,
            _layout_id=None if layout_id is None else checked_id(layout_id, f"Tensor {id}: layout_id"),
        )

    @builtins.property
    def ndims(self) -> int:
        """The rank: -1 if it is unknown, and 0 for a scalar."""
        return -1 if self.dims is None else len(self.dims)

    @builtins.property
    def strides(self) -> Dims | None:
        if self.layout_type != LayoutType.STRIDED:
            raise InvalidArgumentError(f"Tensor {self.id} has no strides: its layout is {self.layout_type}.")
        return self._strides

    @builtins.property
    def layout_id(self) -> int:
        if self._layout_id is None:
            raise InvalidArgumentError(f"Tensor {self.id} has no layout_id: its layout is {self.layout_type}.")
        return self._layout_id

    @builtins.property
    def mem_size(self) -> int:
        """The bytes of a buffer that holds the tensor. As in oneDNN, a gap after the last row counts."""
        if self.encoding != Encoding.DENSE:
            raise InvalidArgumentError(
                f"Tensor {self.id} has no mem_size: it is {self.encoding}, of any number of entries."
            )
        shape = known(self.dims)
        strides = known(row_major(shape) if shape is not None and self._layout_id is not None else self._strides)
        if shape is None or strides is None or self.data_type == DataType.UNDEF:
            raise InvalidArgumentError(f"Tensor {self.id} has no mem_size until its type, dims and layout are known.")
        axes = [(size, stride) for size, stride in zip(shape, strides) if size > 1]
        span = 1 + sum((size - 1) * stride for size, stride in axes)
        elements = max([span, *map(math.prod, axes)]) if all(shape) else 0
        return -(-elements * bits_of(self.data_type) // 8)

    def __repr__(self) -> str:
        words = [f"{self.id}, '{self.data_type}', {self.dims}"]
        if self.layout_type != LayoutType.STRIDED:
            words.append(f"layout_type='{self.layout_type}'")
        if self._layout_id is not None:
            words.append(f"layout_id={self._layout_id}")
        if self.dims is not None and self._strides not in (None, row_major(self.dims)):
            words.append(f"strides={self._strides}")
        if self.property != Property.UNDEF:
            words.append(f"property='{self.property}'")
        if self.encoding != Encoding.DENSE:
            words.append(f"encoding='{self.encoding}'")
        return f"LogicalTensor({', '.join(words)})"


def known(sizes: Dims | None) -> tuple[int, ...] | None:
    """`sizes`, if all of them are known."""
    return None if sizes is None or None in sizes else tuple(size for size in sizes if size is not None)


def agree(first: Dims | None, second: Dims | None) -> bool:
    """Whether one shape could fit both."""
    if first is None or second is None or first == second:
        return True
    return len(first) == len(second) and all(a is None or b is None or a == b for a, b in zip(first, second))


def row_major(dims: Dims) -> Dims:
    strides: list[int | None] = []
    step: int | None = 1
    for size in reversed(dims):
        strides.append(step)
        step = None if step is None or size is None else step * (size or 1)
    return tuple(reversed(strides))


def checked_id(value: Any, subject: str) -> int:
    if not _is_integer(value) or not 0 <= value < 2**64:
        raise InvalidArgumentError(f"{subject} is {value!r}, but must be an integer from 0 to 2**64 - 1.")
    return int(value)


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def _choice(id: int, name: str, value: Any, choices: type[_Choice]) -> _Choice:
    if type(value) is choices:
        return value
    try:
        return choices(value)
    except ValueError:
        raise InvalidArgumentError(
            f"Tensor {id}: {name} is {value!r}, but must be one of {', '.join(choices)}."
        ) from None


def _sizes(id: int, name: str, values: Any) -> Dims | None:
    if values is None:
        return None
    is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | dict | set)
    items = list(values) if is_list and getattr(values, "ndim", 1) == 1 else [-1]
    if not all(item is None or (_is_integer(item) and (0 <= item < 2**63 or item == UNKNOWN)) for item in items):
        raise InvalidArgumentError(
            f"Tensor {id}: {name} is {values!r}, but must be a sequence of integers that are not negative, "
            "with None for one that is unknown."
        )
    if len(items) > MAX_RANK:
        raise InvalidArgumentError(f"Tensor {id}: {name} has {len(items)} entries, but the most is {MAX_RANK}.")
    return tuple(None if item is None or item == UNKNOWN else int(item) for item in items)
