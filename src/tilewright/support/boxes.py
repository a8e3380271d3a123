"""How sequences and optionals are held in a run.

No plan reads them. They pass from stage to stage beside the tensors, each in a box: an array of no axes that holds
one Python object. A sequence is a box with a tuple of arrays. An optional is its element, or else a box with None.
"""

from collections.abc import Iterable

import numpy as np

from tilewright.errors import InvalidArgumentError


def as_sequence(items: Iterable[np.ndarray]) -> np.ndarray:
    box = empty_optional()
    box[()] = tuple(items)
    return box


def empty_optional() -> np.ndarray:
    return np.array(None, object)


def is_box(value: np.ndarray) -> bool:
    return value.dtype.kind == "O"


def has_element(optional: np.ndarray) -> bool:
    return not is_box(optional) or optional.item() is not None


def items_of(sequence: np.ndarray) -> tuple[np.ndarray, ...]:
    if not has_element(sequence):
        raise InvalidArgumentError("it needs a sequence, but was given an empty optional.")
    items: tuple[np.ndarray, ...] = sequence.item()
    return items
