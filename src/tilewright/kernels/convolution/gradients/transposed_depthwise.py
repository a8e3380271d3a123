"""A strided transposed convolution with one channel in each group, which writes its pixels in one pass, in order."""

import numpy as np

from tilewright.jit import INT64, Builder, Value, View
from tilewright.kernels.elementwise.epilogue import EpilogueOptions, Output, TileRow
from tilewright.kernels.loops import dot, lanes_left, product, share, walk
from tilewright.kernels.window import Sliding

_TAP, _LINE, _SHIFT, TABLE_COLUMNS = range(4)
"""What a task notes for each tap that reaches a line of outputs: its number, where its line of the input starts, and
which pixel of that line the phase's first output reads."""


def transposed_depthwise(
    k: Builder, dtype: np.dtype, rank: int, vectors: int, is_ragged: bool, epilogue: EpilogueOptions
) -> None:
    """Input pixel i adds x[i, g] * weights[tap, g] to the output i * stride - padding + tap * dilation.

    A task takes `each` lines of the output. `zeros` is read in place of a pixel outside `x`.
    """
    x = k.tensor("x", dtype, rank + 2)
    weights = k.tensor("weights", dtype, 2)
    zeros = k.tensor("zeros", dtype, 1)
    window = k.record("window", Sliding, rank)
    out = k.record("out", Output, dtype, epilogue)
    each = k.size("each")
    table = k.scratch("table", INT64, 3)
    counts = k.scratch("counts", INT64, 1)

    lanes = k.target.lanes(dtype)
    groups = weights.shape[1]
    *outer_size, length = window.out_size
    lines = (x.shape[0], *outer_size)
    with walk(k, *share(k, k.task, each, product(lines)), lines) as ((image, *outer), line):
        _list_taps(k, window, x, outer, table, counts)
        first_line = x[image].restrided(x.shape[-2:], x.strides[-2:])
        phase = k.variable(0)
        step = k.variable(0)
        with k.loop(length) as column:
            with k.loop(0, groups, vectors * lanes) as group:
                count = groups - group if is_ragged else None
                out.prefetch((line + 1) * length + column, group, vectors * lanes)
                sums = [k.variable(k.zeros(dtype)) for _ in range(vectors)]
                with k.loop(counts.load(phase.value)) as entry:
                    tap, start, shift = (table.load(phase.value, entry, fact) for fact in (_TAP, _LINE, _SHIFT))
                    position = step.value + shift
                    pixel = first_line.moved(start + group)[position].where(position.within(x.shape[-2]), zeros)
                    for j, total in enumerate(sums):
                        used = lanes_left(count, j * lanes)
                        weight = weights.vector(tap, group + j * lanes, count=used)
                        total.value = k.fma(pixel.vector(j * lanes, count=used), weight, total.value)
                out.write_tile([TileRow(line * length + column, [total.value for total in sums])], group, count)
            is_last_phase = phase.value + 1 >= window.strides[-1]
            step.value += k.select(is_last_phase, 1, 0)
            phase.value = k.select(is_last_phase, 0, phase.value + 1)


def _list_taps(k: Builder, window: Sliding, x: View, outer: list[Value], table: View, counts: View) -> None:
    """Fill table[phase, :counts[phase]] with the taps that reach each phase of the line of outputs at `outer`."""
    stride = window.strides[-1]
    with k.loop(stride) as phase:
        counts.store(phase, value=0)
    with walk(k, k.index(0), k.index(product(window.taps)), window.taps) as (tap, number):
        *outer_reach, reach = (far - padding for far, padding in zip(window.reach(tap), window.padding))
        phase = (reach % stride + stride) % stride
        arrives = phase >= 0
        sources = []
        for place, far, spacing, size in zip(outer, outer_reach, window.strides, x.shape[1:]):
            sources.append((place - far) // spacing)
            arrives &= (sources[-1] * spacing).equals(place - far) & sources[-1].within(size)
        with k.when(arrives):
            entry = table[phase, counts.load(phase)]
            entry.store(_TAP, value=number)
            entry.store(_LINE, value=dot(sources, x.strides[1:]))
            entry.store(_SHIFT, value=(phase - reach) // stride)
            counts.store(phase, value=counts.load(phase) + 1)
