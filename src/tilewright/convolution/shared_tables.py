"""Shares a table of offsets between the templates that use it, and frees it with the last of them."""

from collections.abc import Callable, Hashable
from functools import wraps
from weakref import WeakValueDictionary

import numpy as np


def shared_table(build: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Like `lru_cache`, but it keeps no table alive. That of a long filter takes megabytes."""
    tables: WeakValueDictionary[tuple[Hashable, ...], np.ndarray] = WeakValueDictionary()

    @wraps(build)
    def find(*arguments: Hashable) -> np.ndarray:
        table = tables.get(arguments)
        if table is None:
            table = build(*arguments)
            tables[arguments] = table
        return table

    return find
