"""Finds the zeros in constant weights, and lists the other weights in the order that the kernel `pruned` reads them."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.convolution.problem import Problem, Sparsity
from tilewright.runtime.array import Array
from tilewright.runtime.memory import allocate_lasting
from tilewright.sizes.rounding import ceil_div
from tilewright.support import progress

HEIGHTS = (1, 2, 4)
"""How many neighbouring output channels may share a list. Pruning tools make blocks of these sizes."""
# With a tenth of zeros, so many samples show none once in 700,000 layers. `pruned` needs more zeros than that.
_SAMPLES = 128


def with_sparsity(problem: Problem, weights: Array, asked: str = "auto") -> Problem:
    """The problem with what is known about the zeros of its weights, for the algorithm that was `asked` for."""
    sparsity = sparsity_of(weights, asked == "pruned")
    return problem if sparsity is None else replace(problem, sparsity=sparsity)


def example_of(sparsity: Sparsity, shape: tuple[int, ...]) -> np.ndarray:
    """A random mask of the non-zero weights[..., out channel] with the given sparsity, for timing."""
    # The tallest blocks that are nine tenths full.
    full = [height for height, blocks in zip(HEIGHTS, sparsity.blocks) if 0.9 * height * blocks <= sparsity.blocks[0]]
    height = full[-1]
    kept = np.random.default_rng(0).random((*shape[:-1], ceil_div(shape[-1], height)), np.float32) >= sparsity.zeros
    return kept.repeat(height, -1)[..., : shape[-1]]


def sparsity_of(weights: Array, always: bool = False) -> Sparsity | None:
    """The zeros of constant weights[group, ..., out channel]. Unless `always`, None if a sample has no zero."""
    if not weights.is_constant or (weights.buffer.is_transient and not always):
        return None
    key = (weights[1:], always)
    facts = weights.buffer.facts
    if key not in facts:
        values = weights.numpy()
        is_counted = always or (values.size and (values[_sample(values.shape)] == 0).any())
        facts[key] = _count(values) if is_counted else None
    return facts[key]


@lru_cache(maxsize=256)
def _sample(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Positions that a prime step scatters, so that no regular pattern of zeros falls between them."""
    return np.unravel_index(np.arange(_SAMPLES) * 2_654_435_761 % np.prod(shape), shape)


def _count(values: np.ndarray) -> Sparsity:
    kept = values != 0
    counts = []
    for height in HEIGHTS:
        kept = kept if height == 1 else _either_of_pairs(kept)
        counts.append(int(np.count_nonzero(kept)))
    return Sparsity(values.size, tuple(counts))


def _either_of_pairs(kept: np.ndarray) -> np.ndarray:
    result = kept[..., ::2].copy(order="K")
    result[..., : kept.shape[-1] // 2] |= kept[..., 1::2]
    return result


class Blocking(NamedTuple):
    """How a group's weights are cut up. The cut ignores the input's size, so the weights are listed once."""

    height: int
    channels: int
    """The input channels of one tap, rounded up to a multiple of four."""
    blocks: int
    block: int
    """The depth of a block."""
    parts: int
    part: int
    """The output channels of a part."""


class Lists(NamedTuple):
    """The kernel's `WeightLists`. There is a list for each block, and each `height` output channels of a part."""

    starts: Array
    """[group, part, block]: where its first list starts in `rows` and `values`. The others follow."""
    heads: Array
    """[group, part, block, :]: each list's first output channel and its length, in pairs, longest first."""
    rows: Array
    """For each weight, the row of its block that the weight multiplies."""
    values: Array
    """[weight, height]"""


def listed(weights: Array, cut: Blocking) -> Lists:
    """The lists of constant weights[group, *taps, channel, out channel]. They stay with the constant."""
    prepared = weights.buffer.prepared
    keys = [(weights[1:], cut, name) for name in Lists._fields]
    if keys[-1] not in prepared:
        with progress.activity("packing weights"):
            prepared.update(zip(keys, map(_lasting, _list(weights.numpy(), cut))))
    return Lists(*[prepared[key] for key in keys])


def _list(weights: np.ndarray, cut: Blocking) -> tuple[np.ndarray, ...]:
    from tilewright import sparse  # Dense models never need it.

    dense = _by_out_channel(weights, cut)
    groups = len(weights)
    height = cut.height
    lists_in_part = cut.part // cut.height
    # kept[group and part, list, block, row]: whether any of a list's `height` channels has a weight in that row.
    kept = (dense != 0).reshape(groups * cut.parts, lists_in_part, height, cut.blocks, cut.block)
    kept = kept.any(axis=2) if height > 1 else kept[:, :, 0]

    # lengths and order are [group and part, block, list]. Complementing a byte makes the sort descending.
    lengths = np.add.reduce(kept.view(np.uint8), axis=-1, dtype=np.uint8).transpose(0, 2, 1)
    order = np.argsort(~lengths, axis=-1, kind="stable")
    lengths = np.take_along_axis(lengths, order, -1)
    first_numbers = np.arange(0, order.size, lists_in_part).reshape(*order.shape[:2], 1)
    list_numbers = (first_numbers + np.argsort(order, axis=-1)).transpose(0, 2, 1).ravel()

    # The entries as a sparse matrix [row, list in the kernel's order]. Its transpose sorts them into that order.
    positions = np.flatnonzero(kept)
    lists, rows = np.divmod(positions, cut.block)
    depth = cut.blocks * cut.block
    channel_groups, depths = np.divmod(positions, depth)
    values = dense.reshape(-1, height, depth)[channel_groups, :, depths]
    matrix = sparse.coo(np.stack([rows, list_numbers[lists]]), values, (cut.block, order.size, height))
    entries = sparse.transpose(matrix, (1, 0, 2), threads=1)

    shape = (groups, cut.parts, cut.blocks)
    totals = lengths.sum(axis=-1, dtype=np.int64).ravel()
    starts = (np.cumsum(totals) - totals).reshape(shape)
    heads = np.stack([(order * height).astype(np.uint8), lengths], axis=-1).reshape(*shape, 2 * lists_in_part)
    return starts, heads, entries.indices[1].astype(np.uint8), entries.values


def _by_out_channel(weights: np.ndarray, cut: Blocking) -> np.ndarray:
    """The weights as [group, out channel, depth], with zeros up to whole quads, blocks and parts."""
    groups, *taps, channels, out_channels = weights.shape
    rows = np.zeros((groups, cut.parts * cut.part, cut.blocks * cut.block), weights.dtype)
    used = rows[:, :out_channels, : int(np.prod(taps)) * cut.channels]
    used.reshape(groups, out_channels, *taps, cut.channels)[..., :channels] = np.moveaxis(weights, -1, 1)
    return rows


def _lasting(array: np.ndarray) -> Array:
    # NumPy gives an empty array strides of zero, which a kernel's contiguous argument may not have.
    shape = (max(len(array), 1), *array.shape[1:])
    data = allocate_lasting(int(np.prod(shape)) * array.itemsize).view(array.dtype).reshape(shape)
    data[: len(array)] = array
    return Array.of(data)


def even_pieces(total: int, most: int, unit: int) -> tuple[int, int]:
    """How many equal pieces of up to `most` cover `total`, and their size, which is a multiple of `unit`."""
    units = max(1, ceil_div(total, unit))
    size = ceil_div(units, ceil_div(units, most // unit))
    return ceil_div(units, size), size * unit
