"""Formulas over arrays of any layouts, and so copies between layouts."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.jit import FLOAT32, Kernel
from tilewright.kernels.elementwise import interleave, reorder
from tilewright.kernels.elementwise.apply import Access, elementwise
from tilewright.kernels.elementwise.formula import IDENTITY, Formula
from tilewright.routines.in_place import overwrite_spent_input
from tilewright.runtime.array import Array, Shape, is_always_one, memory_order
from tilewright.runtime.planner import Planner
from tilewright.runtime.step import Step
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import always_equal, is_open, maximum, minimum, typical

# Arrays of lower rank get leading axes of size 1, so that nearly all of them share one kernel.
_RANK = 4


def apply(planner: Planner, formula: Formula, inputs: Sequence[Array], out: Array) -> None:
    """out = formula(*inputs), with NumPy's broadcasting."""
    if 0 in out.shape:
        return
    out, *inputs = _merge_axes(out, inputs)
    for number, x in enumerate(inputs):
        axis = _crossing_axis(x)
        if axis is not None and formula == IDENTITY:
            return _transpose(planner, x, out, axis)
        if axis is not None:
            inputs[number] = planner.empty(out.shape, x.dtype)
            copy(planner, x, inputs[number])

    total_rows = math.prod(out.shape[:-1])
    length = out.shape[-1]
    # In place, each short row of levels would wait for the masked store of the row before it: 2.5 times as slow.
    is_ragged = typical(total_rows) > 1 and typical(length) % planner.target.lanes(FLOAT32) != 0
    if out.dtype.itemsize > 1 or not is_ragged:
        overwrite_spent_input(out, inputs)
    cycles = (1 + len(inputs) + len(formula.terms)) / planner.target.lanes(out.dtype)
    each = planner.share(out.size, cycles)
    rows, columns = maximum(1, each // length), minimum(length, round_up(each, 64))
    accesses = tuple((x.dtype, _access(x)) for x in inputs)
    planner.call(
        planner.kernel(elementwise, formula, accesses, out.rank),
        ceil_div(total_rows, rows) * ceil_div(length, columns),
        out=out,
        rows=rows,
        columns=columns,
        total_rows=total_rows,
        **{f"x{number}": x for number, x in enumerate(inputs)},
    )


def copy(planner: Planner, x: Array, out: Array) -> None:
    if not x.is_same(out):
        apply(planner, IDENTITY, [x], out)


def fill(planner: Planner, out: Array, value: float = 0) -> None:
    copy(planner, Array.of(np.array(value, out.dtype)), out)


def unfold_depth(planner: Planner, x: Array, out: Array) -> None:
    """Copy x[image, ..., channel, i, j], whose last two axes are a square block of a pixel shuffle."""
    *outer, channels, side, _ = x.shape
    axis = len(outer)
    if out.strides[-1] == x.strides[-1] == 1 and 1 < side <= interleave.FEW:
        # From pixels to planes, a direct copy would move a row of one block at a time. Two whole-vector passes win.
        x = reordered(planner, x, (0, axis, axis + 1, axis + 2, *range(1, axis)))
    is_interleaved = x.strides[-3:] == (side * side, side, 1) and out.strides[-3] == 1
    if not is_interleaved or not 1 < side * side <= interleave.FEW:
        return copy(planner, x, out)
    x = x.view((*outer, channels, side * side))
    out = out.transposed([*range(axis), axis + 1, axis + 2, axis])
    kernel = planner.kernel(interleave.deinterleave_blocks, x.dtype, x.rank, side)
    _call_on_blocks(planner, kernel, x, out, ceil_div(channels, interleave.STRIP))


def reordered(planner: Planner, x: Array, order: Sequence[int] | None = None) -> Array:
    """A dense copy of `x` with its axes in `order`. The copy is a step of its own, and later callers share it."""
    key = (x.key, None if order is None else tuple(order))
    copies = planner.copies.setdefault(x.buffer, {})
    if key not in copies:
        copies[key] = planner.empty(x.shape, x.dtype, order)
        with planner.aside(Step(("Reorder",), "reorder", f"for {'+'.join(planner.step.ops)}", shape=x.shape)):
            copy(planner, x, copies[key])
    return copies[key]


def with_rows(planner: Planner, x: Array) -> Array:
    """`x`, reordered unless its last axis is contiguous."""
    return x if x.strides[-1] == 1 or x.shape[-1] <= 1 else reordered(planner, x)


def reshaped(planner: Planner, x: Array, shape: Sequence[int]) -> Array:
    """`x` with another shape, reordered if no view has it."""
    return x.reshaped(shape) or reordered(planner, x).view(shape)


def as_rows(planner: Planner, x: Array, shape: Sequence[int]) -> Array:
    """`x` with another shape, whose last axis is contiguous."""
    view = x.reshaped(shape)
    if view is not None and (view.strides[-1] == 1 or view.shape[-1] <= 1):
        return view
    return reordered(planner, x).view(shape)


def order_like(x: Array, shape: Shape) -> Shape:
    """An order for a result of `shape` that keeps the rows of `x`. Strides of axes that hold one value say nothing."""
    order = x.order
    inner = next((axis for axis in reversed(order) if x.shape[axis] > 1 and x.strides[axis]), x.rank - 1)
    return tuple(sorted(order, key=lambda axis: (axis == inner, not is_always_one(shape[axis]))))


def _merge_axes(out: Array, inputs: Sequence[Array]) -> list[Array]:
    """The same elements on as few axes as possible, in the order of `out`, whose last axis is then contiguous."""
    arrays = [out, *[x.broadcast(out.shape) for x in inputs]]
    shape, strides = _merged(out.shape, tuple([x.strides for x in arrays]))
    return [x.restrided(shape, own) for x, own in zip(arrays, strides)]


def _merged(shape: Shape, strides: tuple[Shape, ...]) -> tuple[Shape, list[Shape]]:
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in memory_order(shape, strides[0]):
        size = shape[axis]
        step = [own[axis] for own in strides]
        if is_always_one(size):
            continue
        if steps and all(always_equal(outer, inner * size) for outer, inner in zip(steps[-1], step)):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(step)
    if not steps or steps[-1][0] != 1:
        sizes.append(1)
        steps.append([1] * len(strides))
    missing = max(0, _RANK - len(sizes))
    return (*(1,) * missing, *sizes), [(0,) * missing + own for own in zip(*steps)]


def _access(x: Array) -> Access:
    stride = x.strides[-1]
    return Access.CONSTANT if stride == 0 else Access.CONTIGUOUS if stride == 1 else Access.STRIDED


def _crossing_axis(x: Array) -> int | None:
    """The axis along which `x` is contiguous, if that is not the last."""
    if _access(x) != Access.STRIDED or 1 not in x.strides:
        return None
    return x.strides.index(1)


def _transpose(planner: Planner, x: Array, out: Array, axis: int) -> None:
    last = x.rank - 1
    outer = [other for other in range(last) if other != axis]
    x = x.transposed([*outer, last, axis])
    out = out.transposed([*outer, axis, last])
    rows, columns = x.shape[-2:]
    # A square transpose would leave most lanes idle on an image's few channels, so few channels have their own kernel.
    if _is_few(rows) and out.strides[-2] == rows:
        kernel = planner.kernel(interleave.interleave, x.dtype, x.rank, rows)
        blocks = ceil_div(columns, interleave.STRIP)
    elif _is_few(columns) and x.strides[-2] == columns:
        kernel = planner.kernel(interleave.deinterleave, x.dtype, x.rank, columns)
        blocks = ceil_div(rows, interleave.STRIP)
    else:
        kernel = planner.kernel(reorder.reorder, x.dtype, x.rank)
        blocks = ceil_div(rows, reorder.BLOCK_ROWS) * ceil_div(columns, reorder.BLOCK_COLUMNS)
    _call_on_blocks(planner, kernel, x, out, blocks)


def _is_few(size: int) -> bool:
    """Whether an interleaving kernel takes this many channels. Each count has its own kernel, so it must be fixed."""
    return not is_open(size) and size <= interleave.FEW


def _call_on_blocks(planner: Planner, kernel: Kernel, x: Array, out: Array, blocks: int) -> None:
    """Run a kernel that moves each matrix of `x` in `blocks` blocks."""
    total = math.prod(x.shape[:-2]) * blocks
    each = planner.share(total, typical(x.size) / typical(total))
    planner.call(kernel, ceil_div(total, each), x=x, out=out, blocks=each, total_blocks=total)
