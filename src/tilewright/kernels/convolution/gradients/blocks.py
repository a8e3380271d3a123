"""How a task finds its part of the pixels, and its block of the weights' gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.jit import Builder, Index, Value
from tilewright.kernels.loops import pieces, share


class PixelBlock(NamedTuple):
    """The pixels, or patches, whose products are summed in registers."""

    start: Value
    stop: Value
    is_first: Value

    @property
    def length(self) -> Value:
        return self.stop - self.start


@contextmanager
def pixel_blocks(k: Builder, part: Value, parts: Index, pixels: Index, most: Index) -> Iterator[PixelBlock]:
    """Cut one of the equal `parts` into equal blocks of up to `most` pixels. An empty part has one empty block."""
    start = part * pixels // parts
    length = (part + 1) * pixels // parts - start
    blocks = k.maximum(pieces(length, most), 1)
    with k.loop(blocks) as number:
        yield PixelBlock(start + number * length // blocks, start + (number + 1) * length // blocks, number.equals(0))


class GradientShare:
    """A record: a task takes `filters` rows and `columns` columns of one matrix, over one part of the pixels."""

    def __init__(self, k: Builder, matrices: Index, total_filters: Index, total_columns: Index) -> None:
        filters = k.size("filters")
        columns = k.size("columns")
        grid = (0, matrices, pieces(total_filters, filters), pieces(total_columns, columns))
        self.part, self.matrix, filter_piece, column_piece = k.unravel(k.task, grid)
        self.first_filter, stop_filter = share(k, filter_piece, filters, total_filters)
        self.first_column, stop_column = share(k, column_piece, columns, total_columns)
        self.filters = stop_filter - self.first_filter
        self.columns = stop_column - self.first_column
