"""Runs two or three depthwise and pointwise layers as one, when the maps between them outgrow the cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.convolution.depthwise import Depthwise
from tilewright.convolution.geometry import Problem
from tilewright.jit import Target
from tilewright.kernels import bands
from tilewright.kernels.depthwise import PIXELS
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.gemm import Gemm
from tilewright.routines.elementwise import as_rows
from tilewright.routines.matmul import packed
from tilewright.routines.tail import Tail
from tilewright.routines.tiling import MANY_ROWS, choose_tiling, rows_in_cache
from tilewright.runtime.array import Array
from tilewright.runtime.memory import ceil_div, odd_lines, round_up
from tilewright.runtime.planner import Planner

# Strips narrower than this spend too much on the columns that neighbours both compute.
_LEAST_COLUMNS = 48
_WHOLE_TILES = 24
"""This many rows are a whole number of register tiles 4, 6 or 8 high."""


class Layer(NamedTuple):
    problem: Problem
    weights: Array
    tail: Tail
    """Like `weights`, it is as in `Operands`."""


def band_length(problems: Sequence[Problem], target: Target, forced: bool = False) -> int:
    """How many of these layers, from the first on, to run as one band; or 0. Each one feeds only the next."""
    form = "".join(map(_letter, problems[:3]))
    if forced:
        return 2 if form.startswith("dp") else 0
    if form.startswith("pd") and problems[0].window.rank == 2 and _outgrows_cache(problems[0], target):
        return 3 if form == "pdp" and _weights_fit(problems[:3], target) else 2 * _weights_fit(problems[:2], target)
    # Before a depthwise layer, the second of two pointwise ones is better left to start a band of its own.
    is_pair = form.startswith(("dp", "pp")) and form != "ppd"
    return 2 * (is_pair and _outgrows_cache(problems[0], target) and _weights_fit(problems[:2], target))


def _letter(problem: Problem) -> str:
    if not problem.flops:
        return "-"
    return "p" if problem.groups == 1 and problem.window.is_pointwise else "d" if problem.channels == 1 else "-"


def _outgrows_cache(problem: Problem, target: Target) -> bool:
    """A map a little over L2 costs less to pass on than a band does, unless it dwarfs the layer's input."""
    # On Zen 5, bands of up to three times L2 lost 2 to 3% of an OCR model, and gained 2% of MobileNetV2.
    most = target.l2_bytes * (1 if problem.out_channels >= 4 * problem.channels else 3)
    return problem.pixels * problem.groups * problem.out_channels * problem.dtype.itemsize > most


def _weights_fit(problems: Sequence[Problem], target: Target) -> bool:
    """A band passes over its weights once for every few dozen pixels."""
    return sum(problem.weight_bytes for problem in problems) <= target.l2_bytes // 2


def run_band(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    form = _letter(layers[0].problem) + _letter(layers[1].problem)
    {"pp": _pointwise_pair, "dp": _separable, "pd": _expanding}[form](planner, layers, x, out)


class _Call:
    """Collects the arguments of a band's kernel. The layers are bound in order."""

    def __init__(self, planner: Planner, x: Array, out: Array) -> None:
        self.planner, self.out = planner, out
        self.arguments: dict[str, Any] = {"x": x}
        self._sources = [x]

    def bind(self, layer: Layer, name: str, rows: int) -> Epilogue:
        """The layer's epilogue. Unless its result is named `out`, that is a scratch of `rows` pixels."""
        planner, problem = self.planner, layer.problem
        channels = problem.groups * problem.out_channels
        if name == "out":
            epilogue, arguments = layer.tail.bind(planner, self.out, *self._sources)
        else:
            epilogue, fields = layer.tail.bind_operands(planner, (problem.batch, *problem.window.out_size, channels))
            # This layer also reads pixels that other tasks write, so `out` may not replace its operands.
            self._sources += fields.values()
            arguments = {name: fields}
            fields["values"] = planner.scratch((rows, channels), problem.dtype, (odd_lines(channels, problem.dtype), 1))
        self.arguments |= arguments
        return epilogue


def _pointwise(call: _Call, layer: Layer, name: str, rows: int = 0) -> Gemm:
    problem = layer.problem
    tiling = choose_tiling(call.planner.target, problem.dtype, MANY_ROWS, problem.out_channels)
    weights = packed(call.planner, layer.weights, tiling.width)
    call.arguments[f"{name}_weights"] = weights.view(weights.shape[1:])
    return tiling.gemm(call.bind(layer, name, rows))


def _cycles(layers: Sequence[Layer], target: Target) -> float:
    return sum(layer.problem.flops for layer in layers) / target.lanes(layers[0].problem.dtype) / 2


def _pointwise_pair(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    (first, last), pixels = layers, layers[0].problem.pixels
    call = _Call(planner, as_rows(planner, x, (pixels, x.shape[-1])), out)
    most = rows_in_cache(planner.target, (first.problem.channels + last.problem.channels) * x.dtype.itemsize)
    each = round_up(min(most, planner.share(pixels, _cycles(layers, planner.target) / pixels)), _WHOLE_TILES)
    gemms = _pointwise(call, first, "middle", each), _pointwise(call, last, "out")
    planner.call(planner.kernel(bands.pointwise_pair, *gemms), ceil_div(pixels, each), each=each, **call.arguments)


def _separable(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    first, last = layers
    depthwise, call = Depthwise(first.problem, planner.target), _Call(planner, x, out)
    # A multiple of three tiles is a whole number of register tiles too.
    most = rows_in_cache(planner.target, 4 * last.problem.channels * x.dtype.itemsize) // (3 * PIXELS) * 3
    each = min(most, planner.share(depthwise.tiles, _cycles(layers, planner.target) / depthwise.tiles))
    call.arguments |= depthwise.arguments(planner, first.weights)
    stencil = depthwise.with_epilogue(call.bind(first, "middle", each * PIXELS))
    gemm = _pointwise(call, last, "out")
    planner.call(
        planner.kernel(bands.separable, stencil, gemm), ceil_div(depthwise.tiles, each), each=each, **call.arguments
    )


def _expanding(planner: Planner, layers: Sequence[Layer], x: Array, out: Array) -> None:
    first, middle, *last = layers
    problem, window, call = middle.problem, middle.problem.window, _Call(planner, x, out)
    depthwise, (height, width) = Depthwise(problem, planner.target), window.out_size
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(window.taps, window.dilations)]
    column_bytes = (spans[0] * window.strides[1] + 1) * problem.groups * problem.dtype.itemsize
    strips = ceil_div(width, max(_LEAST_COLUMNS, planner.target.l2_bytes // 3 // column_bytes))
    columns = round_up(ceil_div(width, strips), PIXELS)
    strips, ring_columns = ceil_div(width, columns), min((columns - 1) * window.strides[1] + spans[1], window.size[1])
    # Each task computes its first lines' inputs anew, so there are only as many as it takes to occupy the threads.
    units = problem.batch * strips * height
    lines = min(height, planner.share(units, _cycles(layers, planner.target) / units, each_thread=2))
    lines = ceil_div(height, ceil_div(height, lines))

    call.arguments |= depthwise.arguments(planner, middle.weights)
    expand = _pointwise(call, first, "ring", spans[0] * ring_columns)
    stencil = depthwise.with_epilogue(call.bind(middle, "middle" if last else "out", columns))
    kernel = planner.kernel(bands.expanding, expand, stencil, _pointwise(call, last[0], "out") if last else None)
    tasks = problem.batch * strips * ceil_div(height, lines)
    planner.call(kernel, tasks, lines=lines, columns=columns, ring_columns=ring_columns, **call.arguments)
