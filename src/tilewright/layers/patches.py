"""`im2col` and `col2im`: an image as a matrix of its patches, and the sum of such patches as an image."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.convolution.geometry import Window, slide
from tilewright.dtypes import widened
from tilewright.errors import InvalidArgumentError
from tilewright.kernels.elementwise.formula import Formula
from tilewright.layers.options import Padding, Sizes, per_axis, window_attributes
from tilewright.layers.stack import checked_out, float_array
from tilewright.routines.elementwise import apply, copy, fill
from tilewright.runtime.array import Array, Shape, addressable, dense_strides
from tilewright.runtime.memory import fresh_array
from tilewright.runtime.plan import Plan
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.threads import resolve_threads
from tilewright.runtime.workspace import Workspaces
from tilewright.sizes.rounding import ceil_div

_Lowering = Callable[[Planner, Window, Array, Array], None]
_ADD = Formula.of("add", 2)
# An arena holds a padded copy of the images. One this small is kept, which saves the next call its page faults.
_KEPT_BYTES = 64 << 20
_workspaces = Workspaces()


def im2col(
    x: Any,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The patches of `x` (N, C, *size) as (N, C × taps, positions), like torch's `unfold`, in 1-D, 2-D or 3-D."""
    x = float_array("x", x)
    if not 3 <= x.ndim <= 5:
        raise InvalidArgumentError(f"x has shape {x.shape}, but needs a batch, channels and 1 to 3 spatial axes.")
    window = _window(x.shape[2:], kernel_size, stride, padding, dilation)
    out = _output(out, (len(x), x.shape[1] * math.prod(window.taps), math.prod(window.out_size)), x.dtype)
    # Copying needs no arithmetic, so 16-bit floats travel as their bits.
    bits = np.dtype(np.int16) if x.itemsize == 2 else x.dtype
    _run(_unfold, window, x.view(bits), out.view(bits))
    return out


def col2im(
    columns: Any,
    output_size: Sizes,
    kernel_size: Sizes,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The transpose of `im2col`, like torch's `fold`: patches are added where they overlap, into (N, C, *output_size).

    If no argument has an entry for each axis, there are two axes, as in torch.
    """
    columns = float_array("columns", columns)
    if columns.ndim != 3:
        raise InvalidArgumentError(f"columns has shape {columns.shape}, but must be (N, C × taps, positions).")
    rank = _stated_rank(output_size, kernel_size, stride, padding, dilation)
    if not 1 <= rank <= 3:
        raise InvalidArgumentError(
            f"output_size is {output_size!r}, with {rank} spatial axes, but there must be 1 to 3."
        )
    window = _window(per_axis("output_size", output_size, rank, 0), kernel_size, stride, padding, dilation)
    batch, rows, positions = columns.shape
    taps = math.prod(window.taps)
    if rows % taps:
        raise InvalidArgumentError(
            f"columns has {rows} rows, which is no multiple of the {taps} taps of {window.taps}."
        )
    if positions != math.prod(window.out_size):
        raise InvalidArgumentError(
            f"columns has {positions} positions, but a kernel of {window.taps} takes {window.out_size} "
            f"of them in an output of size {window.size}."
        )
    out = _output(out, (batch, rows // taps, *window.size), columns.dtype)
    _run(_fold, window, widened(columns), out)
    return out


def _stated_rank(*arguments: Any) -> int:
    """The length of the first argument that has an entry for each axis, or else 2."""
    sized = (value for value in arguments if hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0)
    return next((len(value) for value in sized if not isinstance(value, str)), 2)


def _window(size: Shape, kernel_size: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> Window:
    taps = per_axis("kernel_size", kernel_size, len(size), 1)
    return slide(size, taps, **window_attributes(taps, stride, padding, dilation))


def _output(out: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The caller's array, checked, or else a new one."""
    return _fresh(shape, dtype) if out is None else checked_out(out, shape, dtype)


def _fresh(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return fresh_array(shape, dtype, [stride * dtype.itemsize for stride in dense_strides(shape)])


def _run(lower: _Lowering, window: Window, x: np.ndarray, out: np.ndarray) -> None:
    if not (x.size and out.size):
        out[...] = 0
        return
    x = addressable(x)
    in_place = out.dtype == x.dtype and out.flags.c_contiguous and out.flags.aligned and not np.may_share_memory(x, out)
    result = out if in_place else _fresh(out.shape, x.dtype)
    strides = tuple(stride // x.itemsize for stride in x.strides)
    plan = _plan(lower, window, x.dtype, x.shape, strides, out.shape, Settings(resolve_threads(None), exact=True))
    with (_workspaces if plan.arena_bytes <= _KEPT_BYTES else Workspaces()).borrowed() as workspace:
        plan.run([x, result], workspace)
    if not in_place:
        with np.errstate(over="ignore"):
            out[...] = result


@lru_cache(maxsize=64)
def _plan(
    lower: _Lowering, window: Window, dtype: np.dtype, shape: Shape, strides: Shape, result: Shape, settings: Settings
) -> Plan:
    planner = Planner(settings)
    lower(planner, window, planner.port(shape, dtype, strides), planner.port(result, dtype))
    return planner.finish()


def _unfold(planner: Planner, window: Window, x: Array, columns: Array) -> None:
    """Lower `im2col` as a copy: the patches are a strided view of the padded image."""
    if any(window.padding + window.end_padding) or x.strides[-1] != 1:
        size = [sum(axis) for axis in zip(window.padding, window.size, window.end_padding)]
        padded = planner.empty((*x.shape[:2], *size), x.dtype)
        fill(planner, padded)
        copy(planner, x, _interior(padded, window))
        x = padded
    steps = [
        step * stride for steps in (window.dilations, window.strides) for step, stride in zip(steps, x.strides[2:])
    ]
    patches = x.restrided((*x.shape[:2], *window.taps, *window.out_size), (*x.strides[:2], *steps))
    copy(planner, patches, columns.view(patches.shape))


def _fold(planner: Planner, window: Window, columns: Array, out: Array) -> None:
    """Add one tap at a time to the padded image.

    Meanwhile position p of an axis lies at [p % stride, p // stride], so that each tap adds to whole vectors.
    """
    rank = window.rank
    images = out.shape[:2]
    size = [sum(axis) for axis in zip(window.padding, window.size, window.end_padding)]
    strides = list(map(min, window.strides, size))
    coarse = list(map(ceil_div, size, strides))
    sums = planner.empty((*images, *strides, *coarse), out.dtype)
    fill(planner, sums)
    columns = columns.view((*images, *window.taps, *window.out_size))
    for tap in np.ndindex(window.taps):
        reached = sums
        patch = columns
        for axis, at in enumerate(tap):
            start, phase = divmod(at * window.dilations[axis], strides[axis])
            reached = reached.sliced(2 + axis, phase, phase + 1)
            reached = reached.sliced(2 + rank + axis, start, start + window.out_size[axis])
            patch = patch.sliced(2 + axis, at, at + 1)
        apply(planner, _ADD, [reached, patch], reached)
    order = [0, 1]
    for axis in range(2, 2 + rank):
        order += [rank + axis, axis]
    interleaved = sums.transposed(order)
    shape = (*images, *(count * stride for count, stride in zip(coarse, strides)))
    padded = interleaved.reshaped(shape)
    if padded is None:
        padded = planner.empty(shape, out.dtype)
        copy(planner, interleaved, padded.view(interleaved.shape))
    copy(planner, _interior(padded, window), out)


def _interior(padded: Array, window: Window) -> Array:
    for axis, (before, size) in enumerate(zip(window.padding, window.size)):
        padded = padded.sliced(2 + axis, before, before + size)
    return padded
