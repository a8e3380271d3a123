"""How sequences and optionals are held in a run.

No plan reads them. They pass from unit to unit beside the tensors, each in a box: an array of no axes that holds
one Python object. A sequence is a box with `Items`. An optional is its element, or else a box with None.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from tilewright.errors import InvalidArgumentError


class Items:
    """The tensors of a sequence, which never change: the first `length` of a list that longer sequences may share."""

    def __init__(self, shared: list[np.ndarray], length: int) -> None:
        self._shared = shared
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[np.ndarray]:
        return islice(self._shared, self._length)

    def __getitem__(self, position: int) -> np.ndarray:
        return self._shared[range(self._length)[position]]

    def inserted(self, position: int, item: np.ndarray) -> Items:
        """This sequence with one more item. Appending at the end of the shared list copies nothing."""
        is_at_end = position == len(self._shared)
        shared = self._shared if is_at_end else list(self)
        shared.insert(position, item)
        return Items(shared, self._length + 1)


def as_sequence(items: Iterable[np.ndarray]) -> np.ndarray:
    if not isinstance(items, Items):
        listed = list(items)
        items = Items(listed, len(listed))
    box = empty_optional()
    box[()] = items
    return box


def empty_optional() -> np.ndarray:
    return np.array(None, object)


def is_box(value: np.ndarray) -> bool:
    return value.dtype.kind == "O"


def has_element(optional: np.ndarray) -> bool:
    return not is_box(optional) or optional.item() is not None


def items_of(sequence: np.ndarray) -> Items:
    if not has_element(sequence):
        raise InvalidArgumentError("it needs a sequence, but was given an empty optional.")
    items: Items = sequence.item()
    return items
