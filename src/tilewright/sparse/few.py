"""Transposes a COO tensor of few entries in one native call, because several would take longer than the sort."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.kernels.sparse.few import LEAST_DIGIT_BITS, transpose_few
from tilewright.runtime.immediate import Line
from tilewright.sparse import native, schedule
from tilewright.sparse.checks import INT64
from tilewright.support.internals import address_of

NO_ORDER: Line = (0, 0)


class FewEntries(NamedTuple):
    """The transpose of one shape by one permutation, for tensors that it `suits`."""

    index_type: np.dtype
    perm: tuple[int, ...]
    shape: tuple[int, ...]
    """The result's shape."""
    widths: tuple[int, ...]
    most_entries: int
    """The most entries whose positions fit one word together with their keys."""

    @staticmethod
    @lru_cache(maxsize=256)
    def of(shape: tuple[int, ...], perm: tuple[int, ...], index_type: np.dtype) -> "FewEntries":
        shape = tuple(shape[axis] for axis in perm)
        widths = tuple(schedule.field_width(size, index_type) for size in shape)
        spare_bits = schedule.KEY_BITS - sum(widths)
        has_kernel = spare_bits >= 0 and 1 <= len(shape) <= schedule.MAX_FIELDS
        return FewEntries(index_type, perm, shape, widths, 1 << spare_bits if has_kernel else 0)

    def suits(self, entries: int) -> bool:
        return 0 < entries <= self.most_entries and entries < schedule.FEW_ENTRIES

    def run(
        self, value_bytes: int, entries: int, source: tuple[Line, Line], result: tuple[Line, Line], order: Line
    ) -> int:
        """Sort the indices and values of `source` into those of `result`, and give the kernel's `Facts`."""
        work = np.empty(3 * entries + (1 << LEAST_DIGIT_BITS), INT64)
        options = (self.index_type, native.WORDS[value_bytes], len(self.perm))
        position_bits = (entries - 1).bit_length()
        sizes = (self.perm, self.shape, self.widths, position_bits)
        native.call(transpose_few, options, *source, *result, order, (address_of(work), len(work)), *sizes)
        facts: int = work.item(0)
        return facts
