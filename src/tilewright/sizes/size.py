"""Sizes that a model leaves open, so that one lowering serves many of them.

A `Size` stands in for an int, and is annotated as one. Integer arithmetic on it builds an expression. A comparison
records a guard, which a later size must meet to reuse the lowering. Any other use pins the size: it records the guard
that the size is exactly this one. So code that knows nothing of sizes stays correct, and is only lowered more often.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial, reduce
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

import numpy as np

from tilewright.sizes.algebra import Algebra, Form

_Sizes = TypeVar("_Sizes", int, tuple[int, ...])

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": min,
    "maximum": max,
}
GUARDS: dict[str, Callable[[int, int], bool]] = {
    "equal": operator.eq,
    "unequal": operator.ne,
    "less": operator.lt,
    "at_least": operator.ge,
}


def typical(sizes: _Sizes) -> _Sizes:
    """A size, or a shape, at the representative of its class. It may steer speed, but never what is computed.

    It is positive wherever the real size can be, so that estimates can divide by it.
    """
    if isinstance(sizes, tuple):
        return tuple([typical(size) for size in sizes])
    if not isinstance(sizes, Size):
        return sizes
    return max(sizes.typical, 1) if sizes.high > 0 else sizes.typical


def minimum(*sizes: int) -> int:
    """`min` as an expression, with no guard."""
    return reduce(_smaller, sizes)


def maximum(*sizes: int) -> int:
    """`max` as an expression, with no guard."""
    return reduce(_larger, sizes)


def is_open(*sizes: object) -> bool:
    """Whether any of the sizes differs between the plans that the present lowering serves."""
    for size in sizes:
        if type(size) is Size and size.low != size.high:
            return True
    return False


def always_equal(a: int, b: int) -> bool:
    """`a == b`, for a short cut that may be passed up. Sizes that are equal only by chance then need no guard."""
    if type(a) is Size or type(b) is Size:
        return _unclamped_typical(a) == _unclamped_typical(b) and a == b
    return a == b


def settled(size: Any) -> Any:
    """A pinned size as a plain int. Any other size is returned as it is."""
    return size.value if type(size) is Size and size.low == size.high else size


def key_of(sizes: Iterable[int]) -> tuple[Hashable, ...]:
    """A dict key that pins nothing, valid for one lowering. Sizes that are equal by chance get different keys."""
    return tuple([size.key if isinstance(size, Size) else size for size in sizes])


def size_hint(size: Size | int) -> int:
    """The value for the input that is being lowered, with no guard. It is for messages and reports only."""
    return size.value if isinstance(size, Size) else size


class Operation(NamedTuple):
    """How a size is computed, or a guard. `name` is in `ARITHMETIC` or `GUARDS`."""

    name: str
    left: Size | int
    right: Size | int
    result: Size | None = None


class Trace:
    """The variables, expressions and guards of one lowering, in the order that they arose.

    Its sizes refer to it weakly, so that all is freed at once when the lowering drops it.
    """

    has_values: ClassVar[bool] = True
    """Whether its sizes have values, by which comparisons are decided."""

    def __init__(self) -> None:
        self.variables: list[Size] = []
        self.operations: list[Operation] = []
        self.pins: list[str] = []
        """The places in the source that pinned a size."""
        self.misfits = 0
        """How many guards the typical sizes fail. If any, those sizes are no fair sample of what the guards admit."""
        self.results: dict[Hashable, Any] = {}
        """A cache of the result of each arithmetic operator, for each pair of operands."""
        self._algebra = Algebra()
        self._sizes: dict[Form, Size] = {}
        self._constants: dict[int, Size] = {}
        self._guards: set[Hashable] = set()

    def variable(self, value: int, typical: int, low: int, high: int) -> int:
        """A size that is now `value`, and that lies from `low` to `high` in every plan."""
        size = Size(self, self._algebra.opaque("variable", len(self.variables)), value, typical, low, high)
        self.variables.append(size)
        self._sizes[size.form] = size
        return cast(int, size)

    def fix(self, size: int) -> int:
        """Pin a variable on purpose, so that it is not listed in `pins`."""
        value = int(size)
        self.pins = []
        self.misfits = 0
        return value

    def pin_factors(self, product: Size) -> None:
        """Pin the factors of a pinned product. If they stayed open, the algebra could not tell that they divide it."""
        for factor in product.form.factors if product.value else ():
            if (size := self._sizes.get(Form(1, (factor,)))) is not None:
                size.pin()

    def guard(self, name: str, left: Size | int, right: Size | int) -> None:
        key = (name, _key(left), _key(right))
        if key not in self._guards:
            self._guards.add(key)
            self.operations.append(Operation(name, left, right))
            # Open sizes of one class have one typical size, so they always fail to be unequal.
            if name != "unequal" and not GUARDS[name](_unclamped_typical(left), _unclamped_typical(right)):
                self.misfits += 1

    def decide_equal(self, size: Size, other: Size | int) -> bool:
        """`size == other`, where the bounds do not settle it. `other` is open too, or a plain int."""
        if size.value != size_hint(other):
            self.guard("unequal", size, other)
            return False
        if isinstance(other, Size):
            self.guard("equal", size, other)
        else:
            size.pin()
        return True

    def decide_less(self, left: Size | int, right: Size | int) -> bool:
        """`left < right`, where the bounds do not settle it."""
        is_less = size_hint(left) < size_hint(right)
        self.guard("less" if is_less else "at_least", left, right)
        return is_less

    def apply(self, name: str, left: Size | int, right: Size | int) -> Any:
        """The result of one of the `ARITHMETIC` operations, on at least one open size."""
        a = self._as_size(left)
        b = self._as_size(right)
        value = ARITHMETIC[name](a.value, b.value)
        is_division = name in ("floor_divide", "remainder")
        if is_division and b.low <= 0 <= b.high:
            self.guard("unequal", right, 0)
        form = getattr(self._algebra, name)(a.form, b.form)
        if form in self._sizes:
            return settled(self._sizes[form])
        low, high = _bounds(name, a, b)
        if low == high or not form.factors:
            return value
        usual = ARITHMETIC[name](a.typical, (b.typical or 1) if is_division else b.typical)
        size = self._sizes[form] = Size(self, form, value, usual, low, high)
        self.operations.append(Operation(name, left, right, size))
        return size

    def _as_size(self, size: Size | int) -> Size:
        if isinstance(size, Size):
            return size
        if size not in self._constants:
            self._constants[size] = Size(self, Form(size), size, size, size, size)
        return self._constants[size]


def _arithmetic(name: str, reflected: bool = False) -> Callable[[Size, Any], Any]:
    function = ARITHMETIC[name]
    tag = f"reflected {name}" if reflected else name

    def method(self: Size, other: Any) -> Any:
        # A lowering does the same few operations thousands of times.
        if self.low != self.high and (type(other) is int or type(other) is Size):
            results = self.trace.results
            key = (tag, self.key, other.key if type(other) is Size else other)
            known = results.get(key)
            if known is not None:
                return known if type(known) is int or known.low != known.high else known.value
            result = results[key] = derive(self, other)
            return result
        return derive(self, other)

    def derive(self: Size, other: Any) -> Any:
        own: Any = settled(self)
        if isinstance(other, Size):
            other = settled(other)
        elif isinstance(other, int | np.integer):
            other = int(other)
        else:
            own = self.pin()
        left, right = (other, own) if reflected else (own, other)
        if type(own) is Size:
            return self.trace.apply(name, left, right)
        return other.trace.apply(name, left, right) if type(other) is Size else function(left, right)

    return method


def _pinning(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        return function(*others, self.pin()) if reflected else function(self.pin(), *others)

    return method


class Size:
    """An integer that depends on the open sizes. It is no subclass of int, which C code would read with no guard."""

    __slots__ = ("form", "has_value", "high", "key", "low", "trace", "typical", "value")
    __array_ufunc__ = None

    def __init__(self, trace: Trace, form: Form, value: int, typical: int, low: int, high: int) -> None:
        self.trace: Trace = weakref.proxy(trace)
        self.form = form
        self.value = value
        self.has_value = trace.has_values
        self.typical = typical
        self.low = low
        self.high = high
        """`low` and `high` bound the size over the whole class. A comparison that they settle needs no guard."""
        self.key: Hashable = object()

    def pin(self) -> int:
        """The value, under the guard that the size equals it. From here on the size acts as a plain int.

        Caches hand pinned sizes to other lowerings, so these never touch their trace again.
        """
        if self.low != self.high:
            self.trace.guard("equal", self, self.value)
            self.trace.pins.append(_caller())
            self.settle(self.value)
            self.trace.pin_factors(self)
        return self.value

    def settle(self, value: int) -> None:
        """Act as the plain int `value` from here on. This records no guard."""
        self.low = self.high = self.typical = self.key = self.value = value

    __add__ = _arithmetic("add")
    __radd__ = _arithmetic("add", True)
    __sub__ = _arithmetic("subtract")
    __rsub__ = _arithmetic("subtract", True)
    __mul__ = _arithmetic("multiply")
    __rmul__ = _arithmetic("multiply", True)
    __floordiv__ = _arithmetic("floor_divide")
    __rfloordiv__ = _arithmetic("floor_divide", True)
    __mod__ = _arithmetic("remainder")
    __rmod__ = _arithmetic("remainder", True)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __eq__(self, other: Any) -> Any:
        if other is self:
            return True
        if not isinstance(other, Size | int | np.integer):
            return self.pin() == other if isinstance(other, float | np.generic | np.ndarray) else NotImplemented
        return _is_equal(self, other if isinstance(other, Size) else int(other))

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __lt__(self, other: Any) -> Any:
        return _is_less(self, other)

    def __gt__(self, other: Any) -> Any:
        return _is_less(other, self)

    def __le__(self, other: Any) -> Any:
        return _is_less(other, self) ^ True if _is_integer(other) else self.pin() <= other

    def __ge__(self, other: Any) -> Any:
        return _is_less(self, other) ^ True if _is_integer(other) else self.pin() >= other

    __index__ = __int__ = __trunc__ = __floor__ = __ceil__ = _pinning(int)
    __hash__ = _pinning(hash)
    __float__ = _pinning(float)
    __round__ = _pinning(round)
    __truediv__ = _pinning(operator.truediv)
    __rtruediv__ = _pinning(operator.truediv, True)
    __pow__ = _pinning(operator.pow)
    __rpow__ = _pinning(operator.pow, True)
    __and__ = _pinning(operator.and_)
    __rand__ = _pinning(operator.and_, True)
    __or__ = _pinning(operator.or_)
    __ror__ = _pinning(operator.or_, True)
    __lshift__ = _pinning(operator.lshift)
    __rlshift__ = _pinning(operator.lshift, True)
    __rshift__ = _pinning(operator.rshift)
    __rrshift__ = _pinning(operator.rshift, True)
    bit_length = _pinning(int.bit_length)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pin(), dtype)

    def __repr__(self) -> str:
        return repr(self.value) if self.has_value or self.low == self.high else "None"

    def __format__(self, specification: str) -> str:
        return format(self.value, specification) if self.has_value else repr(self)


def _key(size: Size | int) -> Hashable:
    return size.key if isinstance(size, Size) else size


def _unclamped_typical(size: Any) -> Any:
    return size.typical if type(size) is Size else size


def _is_integer(number: object) -> bool:
    return isinstance(number, Size | int | np.integer)


def _limits(size: Any) -> tuple[int, int]:
    return (size.low, size.high) if type(size) is Size else (size, size)


def _is_equal(a: Any, b: Any) -> bool:
    a_low, a_high = _limits(a)
    b_low, b_high = _limits(b)
    if a_high < b_low or b_high < a_low:
        return False
    a = settled(a)
    b = settled(b)
    if type(a) is Size:
        return a.trace.decide_equal(a, b)
    return b.trace.decide_equal(b, a) if type(b) is Size else True


def _is_less(a: Any, b: Any) -> Any:
    if a is b:
        return False
    if not (_is_integer(a) and _is_integer(b)):
        return a.pin() < b if type(a) is Size else a < b.pin()
    a, b = (x if type(x) is Size else int(x) for x in (a, b))
    a_low, a_high = _limits(a)
    b_low, b_high = _limits(b)
    if a_high < b_low or a_low >= b_high:
        return a_high < b_low
    a = settled(a)
    b = settled(b)
    return (a if type(a) is Size else b).trace.decide_less(a, b)


def _extreme(name: str, a: Any, b: Any) -> int:
    a = settled(a)
    b = settled(b)
    if type(a) is not Size and type(b) is not Size:
        return ARITHMETIC[name](a, b)
    for small, large in ((a, b), (b, a)):
        if _limits(small)[1] <= _limits(large)[0]:
            return cast(int, small if name == "minimum" else large)
    return cast(int, (a if type(a) is Size else b).trace.apply(name, a, b))


_smaller = partial(_extreme, "minimum")
_larger = partial(_extreme, "maximum")


def _bounds(name: str, a: Size, b: Size) -> tuple[int, int]:
    """The least and the most that an operation can give."""
    if name in ("floor_divide", "remainder") and b.low <= 0 <= b.high:
        largest = max(-a.low, a.high, -b.low, b.high)
        return 0 if min(a.low, b.low) >= 0 else -largest, largest
    if name == "remainder":
        return (0, b.high - 1) if b.low > 0 else (b.low + 1, 0)
    corners = [ARITHMETIC[name](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return min(corners), max(corners)


def _caller() -> str:
    """The innermost place on the stack that lies outside this file."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}:{frame.f_lineno}"
