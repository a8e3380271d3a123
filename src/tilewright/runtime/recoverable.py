"""Weights whose bytes are dropped once they are packed, and unpacked again for whoever reads them later.

Dropping only gives up a reference. No memory is ever changed, so threads, forks and earlier readers need no care.
"""

import logging
import weakref
from collections.abc import Callable

import numpy as np

from tilewright.runtime.memory import allocate_lasting

_log = logging.getLogger("tilewright")

Unpack = Callable[[np.ndarray], None]
"""Writes a block's bytes into the array that it is given."""


class RecoverableBytes:
    """A block of bytes that never change. It holds either the bytes, or the function that unpacks them."""

    def __init__(self, data: np.ndarray) -> None:
        self.size = data.nbytes
        data = _as_base(data)
        self._kept: np.ndarray | Unpack = data
        self._in_use = weakref.ref(data)

    def read(self) -> np.ndarray:
        """The bytes. Readers share one copy for as long as any of them holds it, or a view of it."""
        kept = self._kept
        if isinstance(kept, np.ndarray):
            return kept
        data = self._in_use()
        if data is None:
            memory = allocate_lasting(self.size)
            kept(memory)
            data = _as_base(memory)
            self._in_use = weakref.ref(data)
            _log.debug("Unpacked %d bytes of weights.", self.size)
        return data

    def drop(self, unpack: Unpack) -> None:
        """Hold `unpack` in place of the bytes."""
        self._kept = unpack


def _as_base(data: np.ndarray) -> np.ndarray:
    """A read-only array that its views keep alive. Views of a plain view would refer straight to the owner."""
    return np.frombuffer(data.data.toreadonly(), np.uint8)


class RecoverableArray:
    """Stands in for an array that fills a `block`. It has the type and the layout, and `np.asarray` reads it."""

    def __init__(self, block: RecoverableBytes, array: np.ndarray) -> None:
        self.block = block
        self.dtype = array.dtype
        self.shape = array.shape
        self.strides = array.strides
        self.ndim = array.ndim
        self.size = array.size
        self.nbytes = array.nbytes

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        array: np.ndarray = np.ndarray(self.shape, self.dtype, self.block.read(), 0, self.strides)
        return array.astype(dtype or self.dtype, copy=bool(copy))
