"""Runs two or three depthwise and pointwise layers as one, so that the maps between them stay in the cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.convolution.algorithm import Algorithm
from tilewright.convolution.band_choice import POINTWISE_PAIR, SEPARABLE, form_of
from tilewright.convolution.depthwise import SlidingTiles
from tilewright.jit import Target
from tilewright.kernels.convolution import bands
from tilewright.kernels.convolution.sliding_tiles import LayerOptions
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.products.gemm import Gemm
from tilewright.routines.elementwise import as_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.packing import PanelLayout
from tilewright.routines.tiling import MANY_ROWS, choose_tiling, rows_in_cache
from tilewright.runtime.array import Array
from tilewright.runtime.memory import odd_lines
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import minimum, typical

# Strips narrower than this spend too much on the columns that neighbours both compute.
_LEAST_COLUMNS = 48
_WHOLE_TILES = 24
"""A count of rows that is a whole number of register tiles 4, 6 or 8 high."""


class Layer(NamedTuple):
    """One layer of a band. The arrays are as in `Operands`."""

    algorithm: Algorithm
    weights: Array
    epilogue: Epilogue
    zero_point: Array | None
    result_type: np.dtype
    """The element type of the layer's result, after the epilogue."""


def run_band(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    form = form_of([layer.algorithm for layer in layers])
    if form == POINTWISE_PAIR:
        _pointwise_pair(planner, layers, x, out)
    elif form == SEPARABLE:
        _separable(planner, layers, x, out)
    else:
        _expanding(planner, layers, x, out)


class _Records:
    """Makes the records of a band's layers, which must be asked for in order."""

    def __init__(self, planner: Planner, x: Array, out: Array) -> None:
        self._planner = planner
        self._out = out
        self._sources = [x]

    def pointwise(self, layer: Layer, rows: int, is_last: bool) -> tuple[Gemm, dict[str, Any]]:
        """A pointwise layer of up to `rows` pixels at a time. Unless it is the last, its result holds as many."""
        planner = self._planner
        problem = layer.algorithm.problem
        tiling = choose_tiling(planner.target, problem.number_format, MANY_ROWS, problem.out_channels)
        tiling = tiling.with_skipping(planner.target, 1, problem.channels, problem.input_zeros)
        layout = PanelLayout.of(layer.weights, tiling.width)
        panels = problem.number_format.pack(planner, layout)
        epilogue_options, out = self._output(layer, None if is_last else rows)
        record = {
            "weights": panels.view(panels.shape[1:]),
            "conversion": tiling.conversion(planner, layout, layer.zero_point, rows),
            "out": out,
        }
        return tiling.gemm(epilogue_options), record

    def depthwise(self, layer: Layer, rows: int | None) -> tuple[LayerOptions, dict[str, Any]]:
        """The arguments `depthwise` and `middle`. The result is a scratch of `rows` pixels, or else the band's."""
        algorithm = layer.algorithm
        assert isinstance(algorithm, SlidingTiles)
        record = algorithm.record(self._planner, layer.weights, layer.zero_point)
        epilogue_options, out = self._output(layer, rows)
        return algorithm.options(epilogue_options), {"depthwise": record, "middle": out}

    def _output(self, layer: Layer, scratch_rows: int | None) -> tuple[EpilogueOptions, dict[str, Array]]:
        planner = self._planner
        problem = layer.algorithm.problem
        dtype = layer.result_type
        if scratch_rows is None:
            epilogue_options, arguments = layer.epilogue.bind(planner, self._out, *self._sources)
            return epilogue_options, arguments["out"]
        channels = problem.groups * problem.out_channels
        epilogue_options, operands = layer.epilogue.bind_operands(
            planner, (problem.batch, *problem.window.out_size, channels)
        )
        # This layer also computes pixels whose results other tasks write, so the result may not replace its operands.
        self._sources += operands.values()
        values = planner.scratch((scratch_rows, channels), dtype, (odd_lines(channels, dtype), 1))
        return epilogue_options, {"values": values, **operands}


def _cycles(layers: Sequence[Layer], target: Target) -> float:
    """Roughly the time of the whole band, for sizing its tasks."""
    problems = [layer.algorithm.problem for layer in layers]
    return sum(typical(problem.flops) for problem in problems) / target.lanes(problems[0].float_type) / 2


def _pointwise_pair(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    first, last = (layer.algorithm.problem for layer in layers)
    x = as_rows(planner, x, (first.pixels, x.shape[-1]))
    most = rows_in_cache(planner.target, first.channels * first.dtype.itemsize + last.channels * last.dtype.itemsize)
    share = planner.share(first.pixels, _cycles(layers, planner.target) / typical(first.pixels))
    each = round_up(minimum(most, share), _WHOLE_TILES)

    records = _Records(planner, x, out)
    first_gemm, expand = records.pointwise(layers[0], each, is_last=False)
    last_gemm, project = records.pointwise(layers[1], each, is_last=True)
    kernel = planner.kernel(bands.pointwise_pair, first_gemm, last_gemm)
    planner.call(kernel, ceil_div(first.pixels, each), x=x, expand=expand, project=project, each=each)


def _separable(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    depthwise = layers[0].algorithm
    last = layers[1].algorithm.problem
    assert isinstance(depthwise, SlidingTiles)
    tiles = depthwise.tiles(planner.threads)
    pixels = depthwise.tile_lines * depthwise.tile_pixels
    most_pixels = rows_in_cache(planner.target, 4 * last.channels * last.dtype.itemsize)
    share = planner.share(tiles, _cycles(layers, planner.target) / typical(tiles))
    if depthwise.tile_lines == 1:
        # A multiple of three tiles is a whole number of register tiles too.
        each = minimum(max(1, most_pixels // (3 * pixels)) * 3, share)
    else:
        # A task's tiles must cover a run of pixels, so they go from edge to edge.
        each = round_up(minimum(max(1, most_pixels // pixels), share), depthwise.tiles_in_line)

    records = _Records(planner, x, out)
    options, arguments = records.depthwise(layers[0], each * pixels)
    gemm, project = records.pointwise(layers[1], each * pixels, is_last=True)
    kernel = planner.kernel(bands.separable, options, gemm)
    planner.call(kernel, ceil_div(tiles, each), x=x, project=project, each=each, **arguments)


def _expanding(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    depthwise = layers[1].algorithm
    target = planner.target
    assert isinstance(depthwise, SlidingTiles)
    problem = depthwise.problem
    window = problem.window
    height, width = problem.window.out_size
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(window.taps, window.dilations)]
    tile_lines = depthwise.tile_lines
    ring_lines = (tile_lines - 1) * window.strides[0] + spans[0]
    column_bytes = (
        (ring_lines * window.strides[1] + tile_lines) * problem.groups * problem.channels * problem.dtype.itemsize
    )
    most_columns = max(_LEAST_COLUMNS, target.l2_bytes // 3 // column_bytes)
    columns = round_up(ceil_div(width, ceil_div(width, most_columns)), depthwise.tile_pixels)
    strips = ceil_div(width, columns)
    ring_columns = minimum((columns - 1) * window.strides[1] + spans[1], window.size[1])
    # Each task computes its first lines' inputs anew, so there are only as many as it takes to occupy the threads.
    units = problem.batch * strips * height
    most_lines = minimum(height, planner.share(units, _cycles(layers, target) / typical(units), each_thread=1))
    lines = ceil_div(height, ceil_div(height, most_lines))

    records = _Records(planner, x, out)
    has_projection = len(layers) == 3
    first_gemm, expand = records.pointwise(layers[0], ring_lines * ring_columns, is_last=False)
    # A tile's lines lie as far apart in the scratch as in the map.
    middle_rows = (tile_lines - 1) * width + columns
    options, arguments = records.depthwise(layers[1], middle_rows if has_projection else None)
    last_gemm, project = records.pointwise(layers[2], columns, is_last=True) if has_projection else (None, {})
    planner.call(
        planner.kernel(bands.expanding, first_gemm, options, last_gemm),
        problem.batch * strips * ceil_div(height, lines),
        x=x,
        expand=expand,
        project=project,
        lines=lines,
        columns=columns,
        ring_columns=ring_columns,
        **arguments,
    )
