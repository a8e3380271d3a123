"""Computes small tensors of open sizes, such as a Reshape's target, as expressions."""

import math
import operator as python
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.arrangement import Tile
from tilewright.ops.movement.indexing import Concat, Gather
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import Expand, Slice, Split, StaticTranspose
from tilewright.ops.operator import Operator, Spec, as_list
from tilewright.ops.reduction import ReduceMax, ReduceMin, ReduceProd, ReduceSum
from tilewright.sizes.size import Size, is_open, maximum, minimum, size_hint

_MOST_ELEMENTS = 64
# Below this, float32 holds every whole number, and rounding never carries a quotient of two across a third.
_EXACT_IN_FLOAT32 = 1 << 23

_MOVES_FIRST_INPUT = (Reshaping, Gather, Slice, Split, StaticTranspose, Expand, Tile)
_REDUCTIONS: dict[type, Callable[[list[int]], int]] = {
    ReduceProd: math.prod,
    ReduceSum: sum,
    ReduceMax: lambda sizes: maximum(*sizes),
    ReduceMin: lambda sizes: minimum(*sizes),
}
# These functions mean the same on whole numbers of any type. A comparison records a guard, and gives a plain bool.
_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": python.add,
    "subtract": python.sub,
    "multiply": python.mul,
    "negate": python.neg,
    "abs": abs,
    "maximum": maximum,
    "minimum": minimum,
    "floor": lambda x: x,
    "ceil": lambda x: x,
    "round": lambda x: x,
    "cast": lambda x: x,
    "clamp": lambda x, low, high: minimum(maximum(x, low), high),
    "equal": python.eq,
    "less": python.lt,
    "less_equal": python.le,
    "greater": python.gt,
    "greater_equal": python.ge,
    "where": lambda condition, x, y: x if condition else y,
}


class _Fraction(NamedTuple):
    """A float between a division and the rounding that follows it, as in ceil(height / 2.0)."""

    numerator: int
    denominator: int

    def __float__(self) -> float:
        """The value, under the guard that the ratio is just that. A scale such as 2 * width / width pins no size."""
        if not is_open(self.denominator):
            return int(self.numerator) / int(self.denominator)
        ratio = Fraction(size_hint(self.numerator), size_hint(self.denominator))
        # The comparison is true, and is made for the guard that it records.
        python.eq(self.numerator * ratio.denominator, self.denominator * ratio.numerator)
        return float(ratio)


class _NoExpression(Exception):
    """This arithmetic needs the plain values of the sizes."""


def holds_sizes(x: Spec | None) -> bool:
    """Whether `x` has a value with open sizes among its elements."""
    return x is not None and x.value is not None and x.value.dtype.hasobject


def without_sizes(x: Spec) -> Spec:
    """`x`, with no value if that holds open sizes. A formula may be specialised only to plain numbers."""
    return x._replace(value=None) if holds_sizes(x) else x


def pinned(x: Spec) -> Spec:
    """`x` with plain numbers in place of any open sizes, which this pins."""
    if x.value is None or not holds_sizes(x):
        return x
    number = float if x.dtype.kind == "f" else int
    return Spec.of(np.array([number(item) for item in x.value.flat], x.dtype).reshape(x.shape))


def with_whole_numbers(x: Spec) -> Spec:
    """`x`, with its sizes pinned if there is a fraction among its elements."""
    if x.value is None or not holds_sizes(x):
        return x
    try:
        return Spec.of_sizes([_whole(item) for item in x.value.flat], x.shape, x.dtype)
    except _NoExpression:
        return pinned(x)


def unless_settled(x: Spec) -> Spec:
    """`x`, with plain numbers if all its sizes have been pinned since it was made."""
    if x.value is None or not holds_sizes(x):
        return x
    sizes = [size for item in x.value.flat for size in (item if isinstance(item, _Fraction) else (item,))]
    return x if is_open(*sizes) else pinned(x)


def fold_sizes(
    operator: Operator, inputs: Sequence[Spec | None], results: Sequence[Spec], with_floats: bool
) -> list[Spec] | None:
    """The `results` with their values, or None if these have no expression. All the inputs have values."""
    if any(is_open(*x.shape) or math.prod(x.shape) > _MOST_ELEMENTS for x in results):
        return None
    if results[0].dtype.kind not in ("biuf" if with_floats else "biu"):
        return None
    values = [x and x.value for x in inputs]
    if any(holds_sizes(x) for x in inputs[1:]) and not isinstance(operator, Concat | Elementwise):
        return None
    try:
        if isinstance(operator, (Concat, *_MOVES_FIRST_INPUT)):
            lists = _moved(operator, values)
        elif isinstance(operator, Elementwise):
            lists = [_elementwise(operator, [x for x in inputs if x is not None], results[0])]
        elif type(operator) in _REDUCTIONS and math.prod(results[0].shape) == 1 and values[0] is not None:
            total = _REDUCTIONS[type(operator)]([_whole(item) for item in values[0].flat])
            lists = [[_checked(total, results[0].dtype)]]
        else:
            return None
    except _NoExpression:
        return None
    return [unless_settled(Spec.of_sizes(items, x.shape, x.dtype)) for items, x in zip(lists, results)]


def _moved(operator: Operator, values: Sequence[Any]) -> list[list[Any]]:
    """The elements of each result of an op that only moves them. Running it on their indices shows where they go."""
    count = len(values) if isinstance(operator, Concat) else 1
    elements: list[Any] = []
    numbered = []
    for value in values[:count]:
        numbered.append(np.arange(len(elements), len(elements) + value.size).reshape(value.shape))
        elements += value.reshape(-1).tolist()
    results = as_list(operator.evaluate(*numbered, *values[count:]))
    return [[elements[number] for number in np.ravel(result)] for result in results]


def _elementwise(operator: Elementwise, inputs: Sequence[Spec], result: Spec) -> list[Any]:
    formula = operator.formula(*(x._replace(value=None) for x in inputs))
    if len(formula.terms) != 1:
        raise _NoExpression
    function, operands, parameters = formula.terms[0]
    if parameters and (function != "cast" or parameters[0] != result.dtype or result.dtype.kind == "b"):
        raise _NoExpression
    columns = []
    for x, shape in zip(inputs, operator.aligned(*inputs)):
        assert x.value is not None
        columns.append(np.broadcast_to(x.value.reshape(shape), result.shape).reshape(-1).tolist())
    rows = zip(*(columns[operand] for operand in operands))
    return [_checked(_apply(function, row, result.dtype), result.dtype) for row in rows]


def _apply(function: str, operands: Sequence[Any], dtype: np.dtype) -> Any:
    first = operands[0]
    if isinstance(first, _Fraction) and function in ("floor", "ceil", "cast"):
        if function == "cast" and dtype.kind == "f":
            raise _NoExpression
        if function == "cast":
            return _truncated(*first)
        return (first.numerator + (first.denominator - 1 if function == "ceil" else 0)) // first.denominator
    if function in ("add", "subtract", "multiply", "divide") and dtype.kind == "f":
        return _apply_to_floats(function, *operands)
    wholes = [_whole(operand) for operand in operands]
    if function in _ON_WHOLE_NUMBERS:
        return _ON_WHOLE_NUMBERS[function](*wholes)
    if function == "and" and dtype.kind == "i":
        return _masked(*(wholes[::-1] if is_open(wholes[1]) else wholes))
    if function not in ("divide", "modulo", "remainder") or wholes[1] == 0:
        raise _NoExpression
    dividend, divisor = wholes
    if function == "modulo":
        return dividend % divisor
    if divisor < 0:
        raise _NoExpression
    if function == "remainder":
        return dividend - _truncated(dividend, divisor) * divisor
    return _truncated(dividend, divisor)


def _truncated(dividend: int, divisor: int) -> int:
    """The quotient by a positive divisor, rounded towards 0."""
    return -(-dividend // divisor) if dividend < 0 else dividend // divisor


def _masked(size: int, mask: int) -> int:
    """`size & mask`, for a mask that keeps only the lowest bits, or drops only those, as in (n + 7) & ~7."""
    if is_open(mask):
        raise _NoExpression
    low_bits = int(mask) if mask >= 0 else ~int(mask)
    if low_bits & (low_bits + 1):
        raise _NoExpression
    rest = size % (low_bits + 1)
    return rest if mask >= 0 else size - rest


def _apply_to_floats(function: str, left: Any, right: Any) -> int | _Fraction:
    """The exact result of one arithmetic function, on sizes or on constants such as 0.5."""
    a, a_under = _as_ratio(left)
    b, b_under = _as_ratio(right)
    if function == "multiply":
        return _quotient(a * b, a_under * b_under)
    if function != "divide":
        return _quotient(_ON_WHOLE_NUMBERS[function](a * b_under, b * a_under), a_under * b_under)
    if b <= 0:
        raise _NoExpression
    return _quotient(a * b_under, b * a_under)


def _quotient(numerator: int, denominator: int) -> int | _Fraction:
    """A quotient of floats. Where it is whole at all sizes, it is a plain size, which any arithmetic can take."""
    remainder = numerator % denominator
    return _Fraction(numerator, denominator) if is_open(remainder) or remainder else numerator // denominator


def _as_ratio(number: Any) -> tuple[int, int]:
    return number.as_integer_ratio() if isinstance(number, float) and math.isfinite(number) else (_whole(number), 1)


def _whole(number: Any) -> Any:
    if isinstance(number, Size | int):
        return number
    if isinstance(number, float) and number.is_integer():
        return int(number)
    raise _NoExpression


def _checked(number: Any, dtype: np.dtype) -> Any:
    """`number`, unless `dtype` would round or wrap it. Such a result has no expression."""
    if dtype.kind == "b":
        return number
    low = -_EXACT_IN_FLOAT32 if dtype.kind == "f" else int(np.iinfo(dtype).min)
    high = _EXACT_IN_FLOAT32 if dtype.kind == "f" else int(np.iinfo(dtype).max)
    if not low <= (number.numerator if isinstance(number, _Fraction) else number) <= high:
        raise _NoExpression
    return number
