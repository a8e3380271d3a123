"""Products of a few rows with a matrix that is read once, where it lies: the two products of a decoder's attention.

Such a product is bound by the matrix's bytes, so packing it would double the time. The matrix is visited in blocks that
L1 holds, and the rows take turns on each block.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Literal

from tilewright.jit import FLOAT32, FLOAT64, Builder, Index, Value, View
from tilewright.kernels.loops import lanes_left, product, share, whole_and_ragged
from tilewright.kernels.products.attention_products import matrix_of

Form = Literal["shallow", "shallow, transposed", "deep"]
"""Whether `shallow_product` or `deep_product` multiplies, and whether the first finds the columns contiguous."""

# Each channel of transposed keys is a stream, and they are more than the hardware follows. On a Zen 5, fetching ahead
# made them 1.4 times as fast from main memory. It gained nothing for keys that lie in rows, and 4% for values.
_KEYS_AHEAD = 64
_VALUES_AHEAD = 16
# The terms that are summed in float32, before their sum joins a float64 total. 64 values of 64 channels are 16 KiB.
_DEEP_BLOCK = 64
# With even and odd terms apart, four vectors make the eight sums that hide the latency of a multiply-add.
_STRIP_VECTORS = 4


def few_rows(k: Builder, form: Form, ranks: tuple[int, int, int]) -> None:
    """out = x @ matrix, for each matrix of a batch. A shallow form is given the matrix as [batch..., column, depth].

    A task takes `each` matrices.
    """
    x = k.tensor("x", FLOAT32, ranks[0])
    matrices = k.tensor("matrix", FLOAT32, ranks[1], contiguous=form != "shallow, transposed")
    out = k.tensor("out", FLOAT32, ranks[2])
    totals = k.scratch("totals", FLOAT64, 2)
    each = k.size("each")
    with k.loop(*share(k, k.task, each, product(out.shape[:-2]))) as number:
        rows, matrix, result = (matrix_of(k, tensor, number) for tensor in (x, matrices, out))
        if form == "deep":
            deep_product(k, rows, matrix, totals, lambda row: result[row])
        else:
            shallow_product(k, rows, matrix, result, is_transposed=form != "shallow")


def shallow_product(
    k: Builder,
    rows: View,
    keys: View,
    out: View,
    is_transposed: bool,
    is_needed: Callable[[Value, Value], Value] | None = None,
) -> None:
    """out[row, key] = the sum over c of rows[row, c] * keys[key, c], a vector of keys at a time.

    The keys' channels are contiguous, or if `is_transposed` the keys themselves. Both forms give the same bits.
    `is_needed(row, first_key)` may rule out a vector of results, which is then not written.
    """
    lanes = k.target.lanes(FLOAT32)
    multiply = _products_across_keys if is_transposed else _products_along_channels
    for strip_loop in whole_and_ragged(k, k.index(keys.shape[0]), lanes):
        with strip_loop as (first, count), k.loop(rows.shape[0]) as row:
            with nullcontext() if is_needed is None else k.when(is_needed(row, first)):
                out.store(row, first, value=multiply(k, rows[row], keys.shifted(first), count), count=count)


def _products_along_channels(k: Builder, row: View, keys: View, key_count: Value | None) -> Value:
    """Each key has a vector of partial sums, whose lanes are then added."""
    lanes = k.target.lanes(FLOAT32)
    sums = [k.variable(k.zeros(FLOAT32)) for _ in range(lanes)]
    for strip_loop in whole_and_ragged(k, k.index(keys.shape[1]), lanes):
        with strip_loop as (channel, count):
            factors = row.vector(channel, count=count)
            key = keys.shifted(0, channel)
            for number, total in enumerate(sums):
                total.value = k.fma(factors, key.vector(0, 0, count=count), total.value)
                # Lanes past the last key repeat it. One moving address leaves LLVM no addresses to spill.
                key = key.shifted(1 if key_count is None else k.select(key_count > number + 1, 1, 0)).in_register()
    return _lane_sums([total.value for total in sums])


def _lane_sums(vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, as one vector. The halves of each are added, and then their halves."""
    lanes = len(vectors)
    width = lanes
    while len(vectors) > 1:
        low = [lane for lane in range(2 * lanes) if lane % width < width // 2]
        high = [lane + width // 2 for lane in low]
        vectors = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in zip(vectors[::2], vectors[1::2])]
        width //= 2
    return vectors[0]


def _products_across_keys(k: Builder, row: View, keys: View, key_count: Value | None) -> Value:
    """Each lane is a key. There is one partial sum for each lane of the other form, so that the bits are the same."""
    lanes = k.target.lanes(FLOAT32)
    depth = keys.shape[1]
    channels = keys.restrided(keys.shape[::-1], (keys.strides[1], 1))
    sums = [k.variable(k.zeros(FLOAT32)) for _ in range(lanes)]
    with k.loop(0, depth, lanes) as first:
        for step, total in enumerate(sums):
            channel = first + step
            with k.when(channel < depth):
                channels.prefetch(channel, _KEYS_AHEAD)
                total.value = k.fma(row.broadcast(channel), channels.vector(channel, 0, count=key_count), total.value)
    parts = [total.value for total in sums]
    while len(parts) > 1:
        half = len(parts) // 2
        parts = [a + b for a, b in zip(parts[:half], parts[half:])]
    return parts[0]


def deep_product(
    k: Builder, weights: View, values: View, totals: View, out_row: Callable[[Value], View], needed: View | None = None
) -> None:
    """out_row(row)[c] = the sum over keys of weights[row, key] * values[key, c].

    `totals` is a float64 scratch [row, c], whose rows are whole strips. `needed` is laid out like the weights. Where it
    holds 0, the value is not read.
    """
    lanes = k.target.lanes(FLOAT32)
    row_count = weights.shape[0]
    key_count, channels = values.shape
    with k.loop(row_count) as row, k.loop(0, totals.shape[1], lanes) as channel:
        totals.store(row, channel, value=k.constant(0, FLOAT64, lanes))
    with k.loop(0, key_count, _DEEP_BLOCK) as first, k.loop(row_count) as row:
        length = k.minimum(key_count - first, _DEEP_BLOCK)
        own_weights = weights[row].shifted(first)
        own_needed = None if needed is None else needed[row].shifted(first)
        with nullcontext() if own_needed is None else k.when(_is_any_needed(k, own_needed, length)):
            for strip_loop in whole_and_ragged(k, k.index(channels), _STRIP_VECTORS * lanes):
                with strip_loop as (channel, count):
                    strip = values.shifted(first, channel)
                    sums = _weighted_sums(k, own_weights, strip, length, count, row.equals(0), own_needed)
                    for j, vector in enumerate(sums):
                        place = totals[row].shifted(channel + j * lanes)
                        place.store(0, value=place.vector(0, lanes=lanes) + vector.astype(FLOAT64))
    with k.loop(row_count) as row:
        out = out_row(row)
        with k.loop(0, channels, lanes) as channel:
            total = totals.vector(row, channel, lanes=lanes)
            out.store(channel, value=total.astype(FLOAT32), count=channels - channel)


def strip_channels(lanes: int) -> int:
    """The rows of `deep_product`'s totals are a multiple of this long."""
    return _STRIP_VECTORS * lanes


def _is_any_needed(k: Builder, needed: View, length: Index) -> Value:
    lanes = k.target.lanes(FLOAT32)
    are_zero = [needed.vector(key, count=k.index(length) - key).equals(0) for key in range(0, _DEEP_BLOCK, lanes)]
    for each in are_zero[1:]:
        are_zero[0] &= each
    return ~k.all(are_zero[0])


def _weighted_sums(
    k: Builder, weights: View, strip: View, length: Value, count: Value | None, fetches: Value, needed: View | None
) -> list[Value]:
    """The weighted sums of `length` rows of a strip, which has `count` channels."""
    lanes = k.target.lanes(FLOAT32)
    line = k.target.line_bytes // FLOAT32.itemsize
    even, odd = ([k.variable(k.zeros(FLOAT32)) for _ in range(_STRIP_VECTORS)] for _ in range(2))
    with k.loop(0, length, 2, is_hot=True) as first:
        with k.when(fetches):
            for step in range(2):
                for channel in range(0, _STRIP_VECTORS * lanes, line):
                    strip.prefetch(first + step + _VALUES_AHEAD, channel)
        for step, sums in enumerate((even, odd)):
            key = first + step
            with k.when(key < length) if step else nullcontext():
                weight = weights.load(key)
                with nullcontext() if needed is None else k.when(~needed.load(key).equals(0)):
                    for j, total in enumerate(sums):
                        value = strip.vector(key, j * lanes, count=lanes_left(count, j * lanes))
                        total.value = k.fma(weight, value, total.value)
    return [a.value + b.value for a, b in zip(even, odd)]
