"""Memory for the tensors that a training step saves, which the next step uses again.

The C library hands a step's worth of freed memory back to the system. Faulting it in again took an eighth of a step.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch

from tilewright.jit import FLOAT32
from tilewright.runtime.memory import allocate_lasting
from tilewright.support import forking
from tilewright.torch.tensors import Layout

# The C library keeps smaller blocks by itself.
_LEAST_BYTES = 128 << 10


class Recycler:
    """Gives out tensors, and takes their memory back when they die. It never holds more than was in use at once."""

    def __init__(self) -> None:
        self._returned: deque[np.ndarray] = deque()
        """A tensor may die on any thread and at any moment, so its block waits here, where no lock is needed."""
        self._free: dict[int, list[np.ndarray]] = {}
        """The blocks by their size, from the size that has been free for the longest."""

    def empty(self, layout: Layout) -> torch.Tensor:
        """A float32 tensor with this dense layout."""
        size = int(math.prod(layout.shape)) * FLOAT32.itemsize
        if size < _LEAST_BYTES:
            return layout.empty()
        block = self._block(size)
        array = np.ndarray(layout.shape, FLOAT32, block, 0, [stride * FLOAT32.itemsize for stride in layout.strides])
        weakref.finalize(array, self._returned.append, block).atexit = False
        return torch.from_numpy(array)

    def release(self) -> None:
        with forking.lock:
            self._returned.clear()
            self._free.clear()

    def _block(self, size: int) -> np.ndarray:
        with forking.lock:
            while self._returned:
                block = self._returned.popleft()
                self._free.setdefault(len(block), []).append(block)
            if size in self._free:
                return self._take(size)
            dropped = 0
            while self._free and dropped < size:
                dropped += len(self._take(next(iter(self._free))))
        return allocate_lasting(size)

    def _take(self, size: int) -> np.ndarray:
        block = self._free[size].pop()
        if not self._free[size]:
            del self._free[size]
        return block


recycler = Recycler()
