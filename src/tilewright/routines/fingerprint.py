"""Tells whether any byte of some ranges of memory has changed, without keeping a copy of them."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from tilewright.kernels.fingerprint import UINT32, UINT64, hash_pieces
from tilewright.runtime.array import Array
from tilewright.runtime.memory import allocate
from tilewright.runtime.plan import Plan
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspaces
from tilewright.sizes.rounding import ceil_div

# Whatever the change, one random key misses it with a chance of at most 2**-32. Two make that 2**-64.
_KEY_COUNT = 2
# A key is as long as a piece, and both keys stay in half of the smallest L1 cache.
_PIECE_BYTES = 8192
# What one core reads from main memory.
_BYTES_PER_CYCLE = 8


class Fingerprinter:
    """Hashes the bytes at some ranges of addresses. The ranges must be readable whenever `read` is called."""

    def __init__(self, ranges: Iterable[range], workspaces: Workspaces) -> None:
        pieces = [(start, min(_PIECE_BYTES, each.stop - start)) for each in ranges for start in each[::_PIECE_BYTES]]
        self._pieces = np.array(pieces, np.int64).reshape(-1, 2)
        self._hashes_shape = (len(pieces), _KEY_COUNT)
        self._keys = _random_keys()
        self._workspaces = workspaces
        self._plans: dict[int, Plan] = {}
        """A plan for each number of threads."""

    def read(self, threads: int) -> bytes:
        """The fingerprint of what the ranges hold now. It does not depend on `threads`."""
        if threads not in self._plans:
            self._plans[threads] = self._plan(threads)
        hashes = np.empty(self._hashes_shape, UINT64)
        with self._workspaces.borrowed() as workspace:
            self._plans[threads].run([hashes], workspace)
        return hashes.tobytes()

    def _plan(self, threads: int) -> Plan:
        planner = Planner(Settings(threads))
        count = len(self._pieces)
        mean_bytes = int(self._pieces[:, 1].sum()) / max(count, 1)
        each = planner.share(count, mean_bytes / _BYTES_PER_CYCLE)
        planner.call(
            planner.kernel(hash_pieces, _KEY_COUNT),
            ceil_div(count, each),
            pieces=Array.of(self._pieces),
            keys=Array.of(self._keys),
            hashes=planner.port(self._hashes_shape, UINT64),
            each=each,
        )
        return planner.finish()


@cache
def _random_keys() -> np.ndarray:
    """The keys of the hash. They have no fixed seed, so a change that one process misses is seen by the next."""
    keys = allocate(_KEY_COUNT * _PIECE_BYTES).view(UINT32).reshape(_KEY_COUNT, -1)
    keys[...] = np.random.default_rng().integers(0, 1 << 32, keys.shape, UINT32)
    return keys
