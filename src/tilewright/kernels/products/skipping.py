"""Lets each block of a product take the faster loop: the dense register tile, or one that skips zero inputs.

Both read one packing, and give the same bits. A sample of the block's rows decides. The skipping tile goes first, and
the dense tile does whatever is left: everything, the last panels, or the rest after a sum that is in doubt.
"""

from typing import Any, NamedTuple

from tilewright.jit import FLOAT32, INT64, Builder, Effort, Index, Value, View
from tilewright.kernels.loops import pieces
from tilewright.kernels.products.nonzeros import Lines, Nonzeros, Rows
from tilewright.kernels.products.prefetch import NextInput
from tilewright.kernels.products.skipping_tile import FinishTile, Progress, SkippingProduct, SkippingTile

SPARE_ROWS = 8
"""A tile may start at any row, so a scratch of sums needs room for one more after the block's last row."""
WHOLE = 1024
"""Shares and fractions of a cycle are counted in parts of this."""
# One row in so many is sampled, which is all that dense data pays for.
_SAMPLING = 20


class Rates(NamedTuple):
    """The times of a skipping tile for one term of the depth, in parts of a cycle. A kernel has them as values."""

    dense: Any
    """What the dense tile takes for one row and one panel, less the skipping tile's time between its steps."""
    step: Any
    """What one row and one panel take if the term is not skipped."""
    panel: Any
    """To bring a panel's weights into L1."""
    row: Any
    """To list a row's zeros."""

    def saving(self, rows: Any, panels: Any, share_left: Any) -> Any:
        """The time that skipping saves on so many rows and panels, if it leaves this share of the steps."""
        return panels * (rows * (self.dense - self.step * share_left // WHOLE) - self.panel) - rows * self.row


class SkippingArguments:
    """A record: the scratch and the rates of the skipping `tiles`.

    `tally` is empty, except under `explain`. The products that are skipped are then added to its one element.
    """

    def __init__(self, k: Builder, tiles: tuple[SkippingTile, ...]) -> None:
        self.tiles = tiles
        self.rates = [Rates(*k.sizes(f"rates{number}", len(Rates._fields))) for number in range(len(tiles))]
        self.slab_terms = k.size("slab_terms")
        self.entries = k.scratch("entries", INT64, 3)
        self.waiting = k.scratch("waiting", FLOAT32, 2)
        self.tally = k.tensor("tally", INT64, 1)


class SkippingBlock(NamedTuple):
    """A block of `rows` rows, and its range of `panels` in weights[panel, depth, column], which have `columns`."""

    arguments: SkippingArguments
    lines: Lines
    rows: Value
    weights: View
    panels: tuple[Index, Index]
    columns: Index
    next_input: NextInput | None

    def multiply(self, finish: FinishTile) -> Progress:
        """Do the part of the block on which skipping is the faster, and say how far that went."""
        k = self.rows.k
        arguments = self.arguments
        start, stop = self.panels
        nonzeros = Nonzeros(arguments.entries, self.lines, self.rows, arguments.slab_terms)
        next_input = self.next_input or NextInput(self.weights, k.index(0))
        progress = Progress(k, start)
        choice = self._choose(nonzeros)
        with k.when(choice >= 0):
            nonzeros.find(Rows(0, self.rows, self.rows))
            nonzeros.keep_whole_row(0)
            for number, tile in enumerate(arguments.tiles):
                with k.when(choice.equals(number)):
                    product = SkippingProduct(tile, nonzeros, self.weights, arguments.waiting, next_input)
                    product.multiply(progress, stop, finish)
                    with k.when(k.index(arguments.tally.shape[0]) > 0):
                        self._add_to_tally(nonzeros, tile, progress)
        return progress

    def _choose(self, nonzeros: Nonzeros) -> Value:
        """The number of the tile that saves the most time, or -1."""
        k = self.rows.k
        tiles = self.arguments.tiles
        tallest = max(tile.rows for tile in tiles)
        # An odd period does not keep to the same columns of an image.
        period = _SAMPLING * tallest + 1
        start = k.minimum(self.rows, period) // 2
        nonzeros.find(Rows(start, period, tallest))
        panels = k.index(self.panels[1] - self.panels[0])
        choice = k.variable(-1)
        with k.subroutine():
            sampled_terms = pieces(self.rows - start, period) * nonzeros.depth
            best = k.variable(0)
            for number, (tile, rates) in enumerate(zip(tiles, self.arguments.rates)):
                share_left = nonzeros.count_steps(start, period, tile.rows) * WHOLE // k.maximum(sampled_terms, 1)
                saving = rates.saving(self.rows, panels // tile.panels * tile.panels, share_left)
                with k.when((saving > best.value) & (sampled_terms > 0)):
                    best.value = saving
                    choice.value = number
        return choice.value

    def _add_to_tally(self, nonzeros: Nonzeros, tile: SkippingTile, progress: Progress) -> None:
        k = self.rows.k
        width = self.weights.shape[2]
        columns = k.minimum(progress.panel.value * width, self.columns) - self.panels[0] * width
        with k.subroutine(Effort.LIGHT):
            taken = nonzeros.count_steps(0, tile.rows, tile.rows) * self.rows // pieces(self.rows, tile.rows)
            self.arguments.tally.atomic("add", 0, value=(self.rows * nonzeros.depth - taken) * columns)
