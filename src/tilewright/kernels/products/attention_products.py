"""Attention's two products, in float32 or in int16. Each class declares the arguments that hold the keys and values.

In int16, the operands are scaled as `int16.py` describes. A key is a row, and a query is a filter. Within a block of
keys, a query's weights are a row, and a channel of the values is a filter. So that a large value cannot take the digits
of the others in its block, least of all under a mask, each key's value is divided by its own length first, and the
key's weights are multiplied by that length.
"""

from collections.abc import Callable, Sequence

from tilewright.jit import BOOL, FLOAT32, INT16, Builder, Index, RegisterTile, Status, Value, View
from tilewright.jit.products import INT16_PRODUCTS, OperandTypes
from tilewright.kernels.loops import pieces, share, walk
from tilewright.kernels.products.int16 import ROW_LENGTH, measure_rows, rounded_product, scale_rows, scaled_sums
from tilewright.kernels.products.pack_integers import scale_columns, trailer
from tilewright.kernels.products.sums import Sums

ROUNDED_BLOCK = 120
"""The keys that share their scales. Their scores stay in L1, and 168 or 264 were no faster."""

# This is more than the sum of a block's squares that underflow, and far below the shortest allowed value's square.
_LOST_SQUARES = 1e-35
_MOST_SQUARES = 1e38

Weight = Callable[[Value, int], Value]
"""`weight(row, j)` is vector j of the weights of one of a block's keys."""


class FloatProducts:
    """Reads the `keys` and the `values` where they lie. Results are tiles, [row][vector], with a query in each lane."""

    def __init__(self, k: Builder, tile: RegisterTile, key_rank: int, value_rank: int) -> None:
        self._all_keys = k.tensor("keys", FLOAT32, key_rank, contiguous=False)
        self._all_values = k.tensor("values", FLOAT32, value_rank, contiguous=False)
        self.key_count = self._all_keys.shape[-2]
        self._k = k
        self._tile = tile

    def move_to(self, matrix: Value) -> None:
        self._keys = matrix_of(self._k, self._all_keys, matrix)
        self._values = matrix_of(self._k, self._all_values, matrix)

    def take_queries(self, queries: View, depth: Index) -> None:
        """Multiply by the panel queries[:depth] from now on."""
        self._queries = queries

    def scores(self, keys: Sequence[Value]) -> list[list[Value]]:
        return self._multiply([self._keys[key] for key in keys], self._queries, self._keys.shape[1])

    def store_weights(self, weight: Weight, first_key: Value, length: Value, out: View) -> None:
        """Keep a block's weights in `out`, for `mixed`."""
        k = self._k
        self._weights = out
        with k.loop(length) as row:
            for j in range(self._tile.vectors):
                out.store(row, j * k.target.lanes(FLOAT32), value=weight(row, j))

    def mixed(self, first_key: Value, length: Value, channels: Sequence[Value]) -> list[list[Value]]:
        """Some channels of a block's values, summed with its weights."""
        values = self._values.shifted(first_key)
        by_channel = values.restrided(values.shape[::-1], values.strides[::-1])
        return self._multiply([by_channel[channel] for channel in channels], self._weights, length)

    def _multiply(self, rows: Sequence[View], panel: View, depth: Index) -> list[list[Value]]:
        sums = Sums(self._k, OperandTypes.plain(FLOAT32), self._tile)
        sums.add_products(rows, panel, depth)
        return sums.values()


class RoundedOperands:
    """A record: the keys and the values in int16. The first axis of each field is the matrix.

    `keys[key, channel]` has `key_scales[key]`. `values[block]` is a packed panel, whose depth is the block's keys and
    whose columns are the channels. Each key's value was divided by `value_lengths[key]`.
    """

    def __init__(self, k: Builder) -> None:
        self.keys = k.tensor("keys", INT16, 3)
        self.key_scales = k.tensor("key_scales", FLOAT32, 2)
        self.values = k.tensor("values", INT16, 4)
        self.value_lengths = k.tensor("value_lengths", FLOAT32, 2)


def round_keys_and_values(k: Builder, key_rank: int, value_rank: int) -> None:
    """Fill `rounded` from [batch..., key, channel]. A task takes `each` blocks of keys."""
    keys = k.tensor("keys", FLOAT32, key_rank)
    values = k.tensor("values", FLOAT32, value_rank)
    rounded = k.record("rounded", RoundedOperands)
    each = k.size("each")

    matrices, blocks = rounded.values.shape[:2]
    key_count, channels = values.shape[-2:]
    lanes = k.target.lanes(FLOAT32)
    with walk(k, *share(k, k.task, each, matrices * blocks), (matrices, blocks)) as ((matrix, block), _):
        first = block * ROUNDED_BLOCK
        count = k.minimum(key_count - first, ROUNDED_BLOCK)
        own_keys = matrix_of(k, keys, matrix).shifted(first)
        key_scales = rounded.key_scales[matrix].shifted(first)
        scale_rows(k, own_keys, count, None, rounded.keys[matrix].shifted(first), key_scales)

        own_values = matrix_of(k, values, matrix).shifted(first)
        lengths = rounded.value_lengths[matrix].shifted(first)
        measure_rows(k, own_values, count, None, lengths)
        shrinking = k.local(FLOAT32, ROUNDED_BLOCK)
        with k.loop(0, count, lanes) as row:
            shrinking.store(row, value=1.0 / lengths.vector(row, count=count - row), count=count - row)
        with k.loop(0, channels, lanes) as column:

            def unit_value(row: Value) -> Value:
                return own_values.vector(row, column, count=channels - column) * shrinking.load(row)

            scale_columns(k, unit_value, count, rounded.values[matrix, block], column, k.constant(False, BOOL))


class RoundedProducts:
    """The methods of `FloatProducts`, on `rounded` operands. Queries and weights are rounded where they lie."""

    def __init__(self, k: Builder, tile: RegisterTile) -> None:
        self._rounded = k.record("rounded", RoundedOperands)
        self.key_count = self._rounded.keys.shape[1]
        self._k = k
        self._tile = tile
        self._lanes = k.target.lanes(FLOAT32)

    def move_to(self, matrix: Value) -> None:
        self._matrix = matrix

    def take_queries(self, queries: View, depth: Index) -> None:
        k = self._k
        self._queries = _as_panel(queries, depth)
        with k.loop(0, queries.shape[1], self._lanes) as column:
            scale_columns(
                k, lambda row: queries.vector(row, column), depth, self._queries, column, k.constant(True, BOOL)
            )

    def scores(self, keys: Sequence[Value]) -> list[list[Value]]:
        rounded = self._rounded
        sums = Sums(self._k, INT16_PRODUCTS, self._tile)
        sums.add_products([rounded.keys[self._matrix, key] for key in keys], self._queries, self._queries.shape[0])
        key_scales = [rounded.key_scales.load(self._matrix, key) for key in keys]
        return scaled_sums(sums, key_scales, trailer(sums, self._queries, FLOAT32))

    def store_weights(self, weight: Weight, first_key: Value, length: Value, out: View) -> None:
        k = self._k
        lanes = self._lanes
        value_lengths = self._rounded.value_lengths[self._matrix].shifted(first_key)
        squares = [k.variable(k.constant(_LOST_SQUARES, FLOAT32, lanes)) for _ in range(self._tile.vectors)]
        with k.loop(length) as row:
            value_length = value_lengths.broadcast(row)
            for j, total in enumerate(squares):
                stretched = weight(row, j) * value_length
                total.value = k.fma(stretched, stretched, total.value)
                out.store(row, j * lanes, value=stretched)
        for total in squares:
            k.fail_if(~k.all(total.value <= _MOST_SQUARES), Status.NEEDS_DIRECT_SUMS)
        self._weight_scales = [k.intrinsic("sqrt", total.value) * (1 / ROW_LENGTH) for total in squares]

        factors = [1.0 / scale for scale in self._weight_scales]
        self._weights = _as_panel(out, length)
        # Whatever follows an odd block's last weights meets values of 0.
        with k.loop(0, length, INT16_PRODUCTS.terms) as row:
            for j, factor in enumerate(factors):
                even, odd = (rounded_product(k, out.vector(row + step, j * lanes), factor) for step in (0, 1))
                words = (even & 0xFFFF) | (odd << 16)
                self._weights.store(row, j * lanes * INT16_PRODUCTS.terms, value=words.reinterpret(INT16))

    def mixed(self, first_key: Value, length: Value, channels: Sequence[Value]) -> list[list[Value]]:
        terms = INT16_PRODUCTS.terms
        depth = self._weights.shape[0]
        values = self._rounded.values[self._matrix, first_key // ROUNDED_BLOCK]
        columns = [values.moved(channel * terms).restrided((depth,), values.strides[:1]) for channel in channels]
        sums = Sums(self._k, INT16_PRODUCTS, self._tile)
        sums.add_products(columns, self._weights, depth)
        channel_scales = [column.vector(depth, lanes=terms).reinterpret(FLOAT32) for column in columns]
        return scaled_sums(sums, channel_scales, self._weight_scales)


def matrix_of(k: Builder, tensor: View, number: Value) -> View:
    """One of a tensor's matrices, by its row-major position among the batch axes."""
    return tensor[tuple(k.unravel(number, tensor.shape[:-2]))]


def _as_panel(floats: View, depth: Index) -> View:
    """The memory of dense floats[row, column], as a packed panel of int16 with the same columns."""
    terms = INT16_PRODUCTS.terms
    return floats.as_line(INT16).restrided((pieces(depth, terms) * terms, floats.shape[1]), floats.strides)
