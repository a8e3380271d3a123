"""Sizes that have no value yet, for applying shape rules before there is any input."""

from collections.abc import Hashable
from typing import Any, cast

from tilewright.sizes.size import Size, Trace, is_open

_LARGEST = 1 << 40


class NeedsValueError(Exception):
    """Some code has tried to pin an unknown size."""


class UnknownTrace(Trace):
    """A trace that has no values to compare, and so assumes that a shape rule's checks pass.

    The checks ask that sizes are equal, or that one does not exceed another. So two sizes count as equal wherever
    their bounds allow it, and a size that equals a number becomes that number. The checks are made again when the
    sizes arrive.
    """

    has_values = False

    def __init__(self) -> None:
        super().__init__()
        self.assumed_nonempty = False
        """Whether a size was taken not to be 0. A refusal may then not hold for an empty tensor."""
        self._remainders: set[Hashable] = set()

    def unknown(self) -> int:
        """A new size. Its value is a placeholder that nothing reads."""
        return self.variable(1, 1, 0, _LARGEST)

    def apply(self, name: str, left: Size | int, right: Size | int) -> Any:
        result = super().apply(name, left, right)
        if name == "remainder" and isinstance(result, Size):
            self._remainders.add(result.key)
        return result

    def guard(self, name: str, left: Size | int, right: Size | int) -> None:
        if name == "equal":
            raise NeedsValueError

    def decide_equal(self, size: Size, other: Size | int) -> bool:
        if isinstance(other, Size):
            return True
        # A rule compares a remainder with 0 to check it, but a size with 0 to treat an empty tensor apart.
        if other == 0 and size.key not in self._remainders:
            self.assumed_nonempty = True
            return False
        size.settle(other)
        return True

    def decide_less(self, left: Size | int, right: Size | int) -> bool:
        return False


def is_unknown(size: int) -> bool:
    """Whether this is an open size with no value. A shape rule must not pick between two results by comparing one."""
    return isinstance(size, Size) and not size.has_value and is_open(size)


def another_unknown(size: int) -> int:
    """The result of computing with an unknown size in a way that has no expression."""
    return cast(UnknownTrace, cast(Size, size).trace).unknown()
