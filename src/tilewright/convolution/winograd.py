"""The algorithms `winograd2`, `winograd4` and `winograd6`, which trade multiplications for transforms."""

import math
from dataclasses import fields, replace
from itertools import product
from typing import Any

import numpy as np

from tilewright.convolution.algorithm import Algorithm, Cost, NotApplicable, Operands
from tilewright.convolution.geometry import Window
from tilewright.convolution.phases import phases_of
from tilewright.convolution.problem import Problem
from tilewright.convolution.transform_check import check_layer, margin_record, repair_panels, weight_sizes
from tilewright.convolution.windows import windows_record
from tilewright.jit import FLOAT32, INT64, Target
from tilewright.kernels.convolution.winograd import (
    TABLE_COLUMNS,
    WinogradOptions,
    products_stride,
    winograd,
    winograd_weights,
)
from tilewright.kernels.convolution.winograd_scheme import Scheme
from tilewright.routines.elementwise import fill
from tilewright.routines.packing import PanelLayout, converted, pack_panels
from tilewright.routines.tiling import Tasks, Tiling, choose_tiling, split_into_tasks
from tilewright.routines.weight_facts import first_choice
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import is_open, typical

# The rounding error grows about threefold with each further pair of points on an axis.
_MOST_POINTS = 8
_MOST_ACCURATE_POINTS = 36
# It also grows with the root of the channels. Large patches reach 2e-5 first, though winograd6 is allowed 1e-4.
_MOST_CHANNELS = 8192
_MOST_CHANNELS_OF_LARGE_PATCHES = 512
# Up to here, as in a network's first layer, even a large patch stays under 7e-6.
_FEW_CHANNELS = 16
# Without masks for bytes, a ragged vector is gathered in one 64-bit word.
_MOST_BYTES_WITHOUT_MASK = 8
# A transform's error on a sum up to this deep is no more than a deep direct sum has anyway.
_SHALLOW_SUM = 128
# A patch on the border tests each of its pixels, which adds this share to its set-up. It shows on small, narrow maps.
_BORDER_SET_UP = 0.7
# For a thread to transform one more patch costs as much as to read the weights of so many more output channels.
# Two threads were a quarter faster with their own halves of 49 patches by 128 channels, and slower with 16 by 256.
_COLUMNS_FOR_A_PATCH = 6
# Each group reads and writes only a short piece of every pixel. It was fitted to groups of 4 to 56 channels.
_GROUPED_SLOWDOWN = 1.1
# Listing the patches that need a point takes a little time, and another kernel. It has to leave at most this share.
_WORTH_SKIPPING = 0.95


class Winograd(Algorithm):
    transforms = True
    takes_integers = True
    on_the_fly = False
    in_blocks = False

    def __init__(self, problem: Problem, target: Target, outputs: int, outputs_down: int | None = None) -> None:
        """A patch has `outputs` on each axis, unless `outputs_down` is given."""
        super().__init__(problem, target)
        if not problem.depth:
            raise NotApplicable("the kernel is empty")
        number_format = problem.number_format.for_winograd()
        if number_format is None or not number_format.fills_steps(problem.channels):
            raise NotApplicable("it multiplies floats, or int16 on an even number of channels")
        self.number_format = number_format
        """The format of the products of transformed pixels and transformed weights."""
        self._axes = _arrange(problem.window, outputs)
        self.window = window = self._arranged_window(problem.window)
        down, across = map(ceil_div, window.taps[1:], window.strides[1:])
        is_integer = number_format.has_integer_scheme
        sides = ((outputs_down or outputs) if down > 1 else 1, outputs if across > 1 else 1)
        self.scheme = Scheme(sides, (down, across), is_integer)
        self.phases = phases_of(self.scheme, window.taps[1:], window.strides[1:])
        self.slots = len(self.phases.starts) * window.taps[0]
        """How many times the channels appear in a point's sum: once for each phase and each tap of the depth axis."""
        self.depth = self.slots * problem.channels
        self._check_error(outputs)

        self.dtype = problem.float_type
        self.lanes = target.lanes(self.dtype)
        self.input_lanes = target.lanes(number_format.dtype)
        if is_integer and problem.channels % self.input_lanes and not target.cheap_masks:
            self.input_lanes = _MOST_BYTES_WITHOUT_MASK
        self.parts = number_format.parts(self.scheme, self.depth)
        axes = zip(window.out_size[1:], self.scheme.outputs, window.dilations[1:])
        self.patches = tuple(ceil_div(size, m * dilation) * dilation for size, m, dilation in axes)
        count = problem.batch * window.out_size[0] * math.prod(self.patches)
        self._set_tiling(self._tiling(count))

    def _spare_outputs(self) -> list[int]:
        """By how many outputs the patches are longer than the map, down and across, if the kernel can use that."""
        window = self.window
        if not self.scheme.is_integer or is_open(*window.out_size[1:]) or window.dilations[1:] != (1, 1):
            return [0, 0]
        return [-size % outputs for size, outputs in zip(window.out_size[1:], self.scheme.outputs)]

    def _needed_shares(self) -> list[float]:
        """For each point, the share of the patches whose products are made. See `spare_points`."""
        axes = []
        for spare, side, count in zip(self._spare_outputs(), self.scheme.patch, self.patches):
            # One spare output lies past the map's end. With more, the patches also start one before the map.
            at_end = 1 - 1 / count if spare else 1
            axes.append([at_end if spare > 1 else 1, *[1] * (side - 2), at_end][:side])
        shares = [down * across for down, across in product(*axes)]
        return shares if sum(shares) < _WORTH_SKIPPING * len(shares) else [1] * len(shares)

    def _set_tiling(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.sweep = max(1, min(tiling.panels, self.target.timings.winograd_sweep_channels // tiling.width))
        operand_bytes = self.number_format.types.weights.itemsize
        self.weight_bytes = math.prod(self._stored_taps()) * self.depth * tiling.panels * tiling.width * operand_bytes
        point_bytes = self.depth * operand_bytes + self.sweep * tiling.width * self.dtype.itemsize
        self.patch_bytes = self.scheme.points * point_bytes
        self.block = self._block()

    def _tiling(self, patches: int) -> Tiling:
        return choose_tiling(self.target, self.number_format, patches, self.problem.out_channels, may_narrow=True)

    def _share_width(self, weights: Array) -> None:
        """Take the panel width that other sizes have given this form of the weights. A width changes no bit."""
        form = ("width", self.scheme, self.on_the_fly, self.number_format.packing)
        width = first_choice(weights, form, self.tiling.width)
        if width != self.tiling.width:
            rows = self.tiling.rows
            self._set_tiling(choose_tiling(self.target, self.number_format, rows, self.tiling.columns, True, width))

    def _stored_taps(self) -> tuple[int, int]:
        """The size of one kernel, as the weights are kept."""
        return self.scheme.patch

    def _check_error(self, outputs: int) -> None:
        """Refuse what would break even a forced algorithm's promise, and mark what `auto` must not take."""
        problem = self.problem
        points = self.scheme.points
        if objection := self.number_format.objection(self.scheme, self.depth):
            raise NotApplicable(objection)
        if self.number_format.has_float_sums and problem.float_type == FLOAT32:
            is_large = points > _MOST_ACCURATE_POINTS
            if self.depth > (_MOST_CHANNELS_OF_LARGE_PATCHES if is_large and outputs != 6 else _MOST_CHANNELS):
                raise NotApplicable(f"its rounding error over {self.depth} channels would pass what is promised")
            if is_large and self.depth > _FEW_CHANNELS:
                self.is_accurate = False
            elif self.depth > _SHALLOW_SUM and not problem.quantisation:
                # No model's output is made from a gradient, so only the single layer's bound on error applies.
                self.is_accurate = problem.is_input_gradient or _pays_for_its_error(self.scheme)

    def _arranged_window(self, window: Window) -> Window:
        """The window on the kernel's three axes. An axis that the problem lacks has one pixel and one tap."""
        arranged = {}
        for field in fields(Window):
            arranged[field.name] = self._arranged(getattr(window, field.name), 0 if "padding" in field.name else 1)
        return Window(**arranged)

    def _arranged(self, values: Shape, missing: int) -> Shape:
        return tuple(missing if axis is None else values[axis] for axis in self._axes)

    def _block(self) -> int:
        """The patches of one task. Each block reads all the weights, so large weights are worth a block beyond L2."""
        timings = self.target.timings
        l2_bytes = self.target.l2_bytes
        if self.weight_bytes > 2 * l2_bytes:
            return timings.winograd_patches_for_large_weights
        fitting = l2_bytes // 3 // self.patch_bytes
        # Weights of over half of L2 partly leave it in every block. Twice the patches then saved 8% on stride 2.
        least = timings.winograd_least_patches * (2 if self.weight_bytes > l2_bytes // 2 else 1)
        return max(min(fitting, timings.winograd_most_patches), least)

    def cost(self) -> Cost:
        problem = self.problem
        tiling = self.tiling
        points = self.scheme.points
        timings = self.target.timings
        set_up = timings.winograd_set_up_vectors * (1 + _BORDER_SET_UP * self._border_share())
        vectors_in = self.slots * (ceil_div(problem.channels, self.input_lanes) + set_up)
        vectors_in -= timings.winograd_hidden_vectors
        vectors_out = ceil_div(problem.out_channels, self.lanes) * self._output_share()
        vector_cycles = timings.winograd_point_cycles + timings.winograd_spill_cycles * points
        converting = self.number_format.conversion_cycles(self.target, self.depth)
        if problem.quantisation and not self.scheme.is_integer:
            converting += vectors_in * timings.byte_to_float_cycles
        transforms = tiling.rows * ((vectors_in + vectors_out) * vector_cycles + converting)
        arithmetic = problem.groups * (self._multiplying_cycles() + points * transforms)
        arithmetic *= _GROUPED_SLOWDOWN if problem.groups > 1 else 1
        # Only the transforms fetch pixels, so the products do not hide their way from main memory.
        arithmetic += max(problem.data_bytes - timings.cached_map_bytes, 0) / timings.memory_bytes_per_cycle
        blocks = ceil_div(tiling.rows, self.block)
        return self.blocked_cost(arithmetic, problem.groups * self.weight_bytes, blocks, self.block * self.patch_bytes)

    def _output_share(self) -> float:
        """The time to transform a vector of points back, as a share of the time to transform one of input."""
        problem = self.problem
        is_narrow = self.number_format.is_plain and not problem.quantisation and problem.channels < self.lanes
        return self.target.timings.winograd_narrow_output_share if is_narrow and max(self.scheme.taps) > 3 else 1

    def _border_share(self) -> float:
        """Roughly the share of the patches that reach into the padding. With stride 2, those at the end seldom do."""
        window = self.window
        inner_share = 1.0
        for count, padding, stride in zip(typical(self.patches), window.padding[1:], window.strides[1:]):
            if typical(padding) > 0 and count:
                inner_share *= max(1 - 2 / stride / count, 0)
        return 1 - inner_share

    def _multiplying_cycles(self) -> float:
        points = self.scheme.points
        mean_depth = self.depth * self.phases.terms // (points * len(self.phases.starts))
        cycles = {parts: parts * self.tiling.cycles(mean_depth // parts) for parts in set(self.parts)}
        return sum(share * cycles[parts] for share, parts in zip(self._needed_shares(), self.parts))

    def lower(self, planner: Planner, operands: Operands) -> None:
        self._share_width(operands.weights)
        problem = self.problem
        tiling = self.tiling
        scheme = self.scheme
        row_steps = (operands.row_steps[0], *self._arranged(operands.row_steps[1:], 0))
        tasks = self._tasks(planner)
        checks_accuracy = self.number_format.is_plain and problem.quantisation is None
        plain_panels = repair_panels(planner, operands.weights, tiling.width) if checks_accuracy else None
        skips_points = min(self._needed_shares()) < 1
        # Where points are skipped, the spare rows of a point's last tile read and write one more patch, a dummy.
        block = tasks.block + int(skips_points)
        points = self._points_record(planner, operands.weights, plain_panels, block)
        patches = self._patches_record(planner, operands)
        if skips_points:
            patches["overhang"] = tuple(int(spare > 1) for spare in self._spare_outputs())
        epilogue, arguments = operands._replace(row_steps=row_steps).bind(planner)
        is_ragged = problem.channels % self.input_lanes != 0
        is_narrow = is_ragged and problem.channels < self.input_lanes
        options = WinogradOptions(
            scheme,
            problem.dtype,
            self.input_lanes,
            is_ragged,
            self.on_the_fly,
            checks_accuracy,
            is_narrow,
            self.in_blocks,
            skips_points,
        )
        if plain_panels is not None:
            arguments["check"] = self._check_record(planner, operands, plain_panels, tasks.total)
        patch = products_stride(scheme, tiling.width, self.lanes)
        products_shape = (self.sweep, block, scheme.points, tiling.width)
        planner.call(
            planner.kernel(winograd, tiling.gemm(epilogue), options),
            tasks.total,
            patches=patches,
            points=points,
            out_channels=problem.out_channels,
            insists_on_finite=planner.optimistic,
            products=planner.scratch(products_shape, self.dtype, (block * patch, patch, tiling.width, 1)),
            table=planner.scratch((tasks.block, TABLE_COLUMNS), INT64),
            task=tasks.share(),
            sweep=self.sweep,
            **arguments,
        )
        if checks_accuracy:
            check_layer(planner, arguments["check"]["margin"])

    def _tasks(self, planner: Planner) -> Tasks:
        """Tasks that share patches each transform them, so there are no more than it takes to occupy the threads."""
        depth = self.scheme.points * self.depth
        least_patches = ceil_div(typical(self.tiling.columns), _COLUMNS_FOR_A_PATCH)
        groups = self.problem.groups
        return split_into_tasks(
            planner, self.tiling, groups, depth, self.block, each_thread=1, least_own_rows=least_patches
        )

    def _check_record(self, planner: Planner, operands: Operands, plain_panels: Array, tasks: int) -> dict[str, Any]:
        """The fields of the kernel's `PatchCheck`."""
        arranged = replace(self.problem, window=self.window)
        windows = windows_record(planner, arranged, operands._replace(x=self._arranged_input(operands.x)))
        return {
            "direct": {"windows": windows, "weights": plain_panels},
            "sizes": weight_sizes(planner, operands.weights, plain_panels),
            "margin": margin_record(planner, operands, tasks),
        }

    def _arranged_input(self, x: Array) -> Array:
        return x.view((self.problem.batch, *self.window.size, x.shape[-1]))

    def _patches_record(self, planner: Planner, operands: Operands) -> dict[str, Any]:
        problem = self.problem
        return {
            "x": self._arranged_input(operands.x),
            "padding_pixel": operands.padding_pixel(planner, problem.channels),
            "window": self.window.arguments(),
            "counts": self.patches,
            "phases": self.phases.starts_table,
            "channels": problem.channels,
        }

    def _points_record(
        self, planner: Planner, weights: Array, plain_panels: Array | None, block: int
    ) -> dict[str, Any]:
        """The fields of the kernel's `StoredWeights`."""
        number_format = self.number_format
        points = self.scheme.points
        layout = self._transformed_layout(weights, plain_panels)
        panels = number_format.pack(planner, layout)
        # The last vector of the channels is written whole.
        spare = self.lanes if number_format.converts_rows else -self.problem.channels % self.input_lanes
        dtype = number_format.types.left
        row = odd_lines(self.depth + spare, dtype)
        record = {
            "weights": panels,
            "spans": self.phases.spans,
            # Rows are an odd number of cache lines, so an odd number of them is too.
            "values": planner.scratch((points, block, row), dtype, ((block // 2 * 2 + 1) * row, row, 1)),
            "conversion": number_format.arguments(planner, layout, None, block * points),
        }
        if self.scheme.is_integer:
            lengths = [round_up(ceil_div(self.depth, parts), 2) for parts in self.parts]
            record["parts"] = Array.of(np.array(lengths, np.int64))
            record["order"] = planner.scratch((block + self.tiling.tile.rows,), INT64)
        if number_format.converts_rows:
            record["staged"] = planner.scratch((points, odd_lines(self.depth + spare, self.dtype)), self.dtype)
        return record

    def _transformed_layout(self, weights: Array, plain_panels: Array | None) -> PanelLayout:
        """The transformed weights as floats, [group, panel, point, slot, channel, column]."""
        problem = self.problem
        width = self.tiling.width

        def transform(planner: Planner, out: Array) -> None:
            self._transform_weights(planner, converted(planner, weights, self.dtype), plain_panels, out)

        form = (self.scheme, self.window.strides, width)
        outer = (problem.groups, self.tiling.panels, self.scheme.points)
        return PanelLayout(weights, form, outer, (self.slots, problem.channels), width, self.dtype, transform)

    def _transform_weights(self, planner: Planner, weights: Array, plain_panels: Array | None, out: Array) -> None:
        problem = self.problem
        scheme = self.scheme
        width = self.tiling.width
        shape = (problem.groups, self.tiling.panels, self.slots, *scheme.taps, problem.channels, width)
        if plain_panels is not None and plain_panels.shape[-1] == width and self.window.strides[1:] == (1, 1):
            by_phase = plain_panels.view(shape)
        else:
            by_phase = planner.empty(shape, self.dtype)
            self._pack_by_phase(planner, weights, by_phase)
        transform_kernels(planner, scheme, by_phase, out)

    def _pack_by_phase(self, planner: Planner, weights: Array, out: Array) -> None:
        """Fill [group, panel, slot, tap down, tap across, channel, column]. A phase that is a tap short gets zeros."""
        taps = self.window.taps
        _, down, across = self.window.strides
        source = weights.view((self.problem.groups, *taps, *weights.shape[-2:]))
        if down * across > 1:
            fill(planner, out)
        for number, (row, column) in enumerate(self.phases.starts):
            phase = source.sliced(2, row, taps[1], down).sliced(3, column, taps[2], across)
            place = out.sliced(2, number * taps[0], (number + 1) * taps[0])
            pack_panels(planner, phase, place.sliced(3, 0, phase.shape[2]).sliced(4, 0, phase.shape[3]))


def transform_kernels(planner: Planner, scheme: Scheme, kernels: Array, out: Array) -> None:
    """From the dense [group, panel, slot, *the scheme's taps, ...] to [group, panel, point, slot, ...]."""
    groups, group_panels, slots = kernels.shape[:3]
    panels = groups * group_panels
    numbers = math.prod(kernels.shape[3:]) // math.prod(scheme.taps)
    each = round_up(planner.share(panels * slots * numbers, scheme.points / 2), planner.target.lanes(out.dtype))
    planner.call(
        planner.kernel(winograd_weights, out.dtype, scheme),
        panels * slots * ceil_div(numbers, each),
        x=kernels.view((panels, slots, *scheme.taps, numbers)),
        out=out.view((panels, scheme.points, slots, numbers)),
        each=each,
    )


def _pays_for_its_error(scheme: Scheme) -> bool:
    """Whether a scheme saves enough products to be worth its extra rounding, which some models magnify a thousandfold.

    It must save more than half of them, and a little more for each point beyond four on an axis, as each adds error.
    """
    saving = math.prod(scheme.outputs) * math.prod(scheme.taps) / scheme.points
    return saving > 2 + 0.1 * max(max(scheme.patch) - 4, 0)


def _arrange(window: Window, outputs: int) -> tuple[int | None, ...]:
    """Which of the problem's axes are the kernel's depth, down and across. Only the last two are transformed.

    None is an axis of size 1. So (0, None, 1) transforms only the width of an image, and sums its rows as depth.
    """
    runs = list(map(ceil_div, window.taps, window.strides))
    axes = zip(runs, window.strides, window.dilations)
    fits = [
        (stride == 1 or (stride, dilation) == (2, 1)) and run + outputs - 1 <= _MOST_POINTS
        for run, stride, dilation in axes
    ]
    if window.rank <= 3 and all(fits[-2:]) and max(runs[-2:]) > 1:
        return (None, None, *range(window.rank))[-3:]
    if window.rank == 2 and fits[1] and runs[1] > 1:
        return (0, None, 1)
    raise NotApplicable(
        f"it needs 2 to {_MOST_POINTS + 1 - outputs} taps on the last axes, in each phase of a stride of 1 or 2, "
        f"and this has taps {window.taps} with stride {window.strides}"
    )
