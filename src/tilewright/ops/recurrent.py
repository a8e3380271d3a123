"""Recurrent layers, with ONNX's inputs and attributes."""

from collections.abc import Callable
from itertools import accumulate, pairwise, product
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64, RegisterTile, Target
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.products import recurrent
from tilewright.kernels.products.gemm import Gemm
from tilewright.kernels.products.recurrent import ACTIVATIONS, Cell
from tilewright.ops.attributes import Floats
from tilewright.ops.checks import FLOATS, INTEGERS, common_type
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, as_rows, copy, fill, reshaped, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.formats.plain import plain
from tilewright.routines.matmul import multiply
from tilewright.routines.packing import PanelLayout
from tilewright.routines.tiling import Tiling, choose_tiling
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import typical

# Two multiply-adds start in each cycle, and each takes four.
_SUMS_IN_FLIGHT = 8
# Ctrl-C is seen only between tasks, so a long sequence takes several calls.
_MOST_CALL_CYCLES = 50_000_000
_MULTIPLY = Formula.of("multiply", 2)


class GateWeights(NamedTuple):
    """W or R as [direction, gate, input], and the format that multiplies them."""

    values: Array
    number_format: NumberFormat
    scales: Array | None = None
    """For integer weights, the scale of each [direction, gate]."""


class Recurrent(Operator):
    """A recurrent layer. Its outputs are the hidden state at every time, and then the last value of each state."""

    hidden_size: int | None = None
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    batch_first: bool = False
    activations: tuple[str, ...] = ()
    activation_alpha: Floats = ()
    activation_beta: Floats = ()
    clip: float | None = None

    kernel: ClassVar[Callable[..., None]]
    products: ClassVar[tuple[int, ...]]
    """The number of gates in each matrix product of a time step."""
    usual_activations: ClassVar[tuple[str, ...]]
    scratch_names: ClassVar[tuple[str, ...]] = ()
    """The names of the kernel's further scratch tensors, each with a row of hidden units for each sequence."""

    def __post_init__(self) -> None:
        each = len(self.usual_activations)
        # ONNX's default for RNN lists two, whatever the direction.
        if self.activations and len(self.activations) not in (each * self.directions, each * 2):
            raise InvalidArgumentError(f"activations is {self.activations}, but needs {each} for each direction.")
        for name in self.activations:
            if name.lower() not in ACTIVATIONS:
                raise InvalidArgumentError(f"the activation {name!r} is none of {', '.join(ACTIVATIONS)}.")
        if self.clip is not None and not self.clip > 0:
            raise InvalidArgumentError(f"clip is {self.clip}, but must be positive.")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def output_count(self) -> int:
        return 2

    def cells(self) -> list[Cell]:
        """The cell of each direction. Alphas and betas go, in order, to the activations that take them."""
        supplies = (iter(self.activation_alpha), iter(self.activation_beta))
        chosen = []
        for name in map(str.lower, self.activations or self.usual_activations * 2):
            chosen.append((name, tuple(map(next, supplies, ACTIVATIONS[name].defaults))))
        each = len(self.usual_activations)
        return [Cell(tuple(chosen[n * each : (n + 1) * each]), self.clip) for n in range(self.directions)]

    def results(self, x: Spec, w: Spec, r: Spec, lengths: Spec | None, **others: Spec | None) -> list[Spec]:
        dtype = common_type(FLOATS, x, w, r, *others.values())
        if x.rank != 3 or r.rank != 3 or not r.shape[2]:
            raise InvalidArgumentError(f"X and R have shapes {x.shape} and {r.shape}, but need 3 axes and some units.")
        times, batch = x.shape[1::-1] if self.batch_first else x.shape[:2]
        directions = self.directions
        size = self.hidden_size or r.shape[2]
        gates = sum(self.products) * size
        state = (batch, directions, size) if self.batch_first else (directions, batch, size)
        needed = {
            "W": (directions, gates, x.shape[2]),
            "R": (directions, gates, size),
            "B": (directions, 2 * gates),
            "P": (directions, 3 * size),
            "sequence_lens": (batch,),
            "initial_h": state,
            "initial_c": state,
        }
        for name, given in {"W": w, "R": r, "sequence_lens": lengths, **others}.items():
            if given is not None and given.shape != needed[name]:
                raise InvalidArgumentError(
                    f"{name} has shape {given.shape}, but X {x.shape} and {size} hidden units need {needed[name]}."
                )
        if lengths is not None:
            common_type(INTEGERS, lengths)
        whole = (batch, times, directions, size) if self.batch_first else (times, *state)
        return [Spec(dtype, whole), *[Spec(dtype, state)] * (self.output_count() - 1)]

    def infer(
        self, x: Spec, w: Spec, r: Spec, b: Spec | None = None, lengths: Spec | None = None, h: Spec | None = None
    ) -> list[Spec]:
        return self.results(x, w, r, lengths, B=b, initial_h=h)

    def lower(self, site: Site, x: Array, w: Array, r: Array, *optional: Array | None) -> list[Array]:
        return self.lower_with(site, x, GateWeights(w, plain(x.dtype)), GateWeights(r, plain(x.dtype)), *optional)

    def lower_with(self, site: Site, x: Array, w: GateWeights, r: GateWeights, *optional: Array | None) -> list[Array]:
        planner = site.planner
        number_format = r.number_format
        directions, gates, size = r.values.shape
        bias, lengths, *initial, peepholes = (*optional, *(None,) * 5)[:5]
        inputs = _projected(planner, x if self.batch_first else x.transposed((1, 0, 2)), w)
        _, batch, times, _ = inputs.shape

        # Directions lie side by side, as the Reshape that nearly always follows wants them.
        result = site.output(None if self.batch_first else (0, 2, 1, 3))
        out = result.transposed((2, 0, 1, 3) if self.batch_first else (1, 2, 0, 3))
        if lengths is not None:
            fill(planner, out)
        states = [self._state(site, number, initial[number - 1]) for number in range(1, self.output_count())]
        if times == 0:
            # A stream's empty chunk leaves the states as they were.
            return [result, *states][: len(site.specs)]

        zeros = Array.of(np.zeros(gates, x.dtype)).broadcast((directions, 2, gates))
        arrays = {"inputs": inputs, "out": out, **dict(zip(("hidden", "memory"), map(self._swapped, states)))}
        arrays["bias"] = zeros if bias is None else as_rows(planner, bias, zeros.shape)
        if peepholes is not None:
            arrays["peepholes"] = with_rows(planner, peepholes)
        if r.scales is not None:
            arrays["scales"] = r.scales
        tiling = _tiling(planner.target, number_format, batch, self.products[0] * size)
        tile = tiling.tile
        for number, (start, stop) in enumerate(pairwise(accumulate(self.products, initial=0))):
            layout = PanelLayout.of(r.values.sliced(1, start * size, stop * size).transposed((0, 2, 1)), tiling.width)
            arrays[f"weights{number}"] = number_format.pack(planner, layout)

        gemm = Gemm(number_format, tile, size % planner.target.lanes(x.dtype) != 0, EpilogueOptions())
        cells = [
            cell._replace(peepholes=peepholes is not None, has_scales=r.scales is not None) for cell in self.cells()
        ]
        forwards = int(self.direction != "reverse")
        lengths = _lengths(planner, lengths, batch, times)
        read_cycles = number_format.weight_bytes(1) / planner.target.timings.recurrent_bytes_per_cycle
        step_cycles = gates * size * max(read_cycles, tile.rows / planner.target.lanes(x.dtype))
        pieces = max(1, ceil_div(typical(times), max(1, int(_MOST_CALL_CYCLES / step_cycles))))
        spans = [(0, directions)] if cells[0] == cells[-1] else [(0, 1), (1, 2)]
        for (start, stop), piece in product(spans, range(pieces)):
            scratch = {"sums": planner.scratch((tile.rows, round_up(gates, tiling.width)), x.dtype)}
            scratch |= {name: planner.scratch((tile.rows, size), x.dtype) for name in self.scratch_names}
            planner.call(
                planner.kernel(type(self).kernel, gemm, cells[start]),
                (stop - start) * ceil_div(batch, tile.rows),
                lengths=lengths,
                conversion=tiling.conversion(planner, layout, None, tile.rows),
                forwards=forwards - start,
                piece=piece,
                steps_each=ceil_div(times, pieces),
                **{name: array.sliced(0, start, stop) for name, array in arrays.items()},
                **scratch,
            )
        planner.step.algorithm = "recurrent"
        if r.scales is not None:
            planner.step.precision = number_format.name
        planner.step.flops = 2 * inputs.size * (x.shape[2] + size)
        return [result, *states][: len(site.specs)]

    def _swapped(self, state: Array) -> Array:
        return state.transposed((1, 0, 2)) if self.batch_first else state

    def _state(self, site: Site, number: int, initial: Array | None) -> Array:
        """The memory of a state, holding its first value."""
        whole = site.specs[0]
        shape = (whole.shape[0], *whole.shape[2:]) if self.batch_first else whole.shape[1:]
        state = site.output(number=number) if number < len(site.specs) else site.planner.empty(shape, whole.dtype)
        if initial is None:
            fill(site.planner, state)
        else:
            copy(site.planner, initial, state)
        return state


class RNN(Recurrent, kind="RNN"):
    kernel = recurrent.rnn
    products = (1,)
    usual_activations = ("tanh",)


class GRU(Recurrent, kind="GRU"):
    linear_before_reset: bool = False

    kernel = recurrent.gru
    products = (2, 1)
    usual_activations = ("sigmoid", "tanh")
    scratch_names = ("updates", "resets")

    def cells(self) -> list[Cell]:
        return [cell._replace(linear_before_reset=self.linear_before_reset) for cell in super().cells()]


class LSTM(Recurrent, kind="LSTM"):
    input_forget: bool = False
    may_quantise: bool = False
    """Whether the model lets the input and the state be quantised to 8 bits for the products."""

    kernel = recurrent.lstm
    products = (4,)
    usual_activations = ("sigmoid", "tanh", "tanh")

    def output_count(self) -> int:
        return 3

    def cells(self) -> list[Cell]:
        return [cell._replace(input_forget=self.input_forget) for cell in super().cells()]

    def infer(
        self,
        x: Spec,
        w: Spec,
        r: Spec,
        b: Spec | None = None,
        lengths: Spec | None = None,
        h: Spec | None = None,
        c: Spec | None = None,
        p: Spec | None = None,
    ) -> list[Spec]:
        return self.results(x, w, r, lengths, B=b, initial_h=h, initial_c=c, P=p)


def _tiling(target: Target, number_format: NumberFormat, batch: int, columns: int) -> Tiling:
    """The register tile. With only one or two sequences, it fills the registers with columns instead of rows."""
    tiling = choose_tiling(target, number_format, batch, columns)
    if batch > 2:
        return tiling
    lanes = target.lanes(number_format.types.sums)
    vectors = min(_SUMS_IN_FLIGHT // batch, ceil_div(columns, lanes))
    return tiling._replace(tile=RegisterTile(batch, vectors), width=vectors * lanes)


def _projected(planner: Planner, x: Array, w: GateWeights) -> Array:
    """What x[sequence, time, :] adds to the gates, as [direction, sequence, time, gate]."""
    directions, gates, depth = w.values.shape
    order = (0, 1, 2) if x.strides[0] >= x.strides[1] else (1, 0, 2)
    x = x.transposed(order)
    out = planner.empty((*x.shape[:2], directions * gates), x.dtype)
    if out.size and depth:
        weights = reshaped(planner, w.values, (1, directions * gates, depth)).transposed((0, 2, 1))
        scaling = Epilogue() if w.scales is None else Epilogue(_MULTIPLY, (w.scales.view((directions * gates,)),))
        multiply(planner, as_rows(planner, x, (1, x.size // depth, depth)), weights, out, scaling, w.number_format)
    else:
        fill(planner, out)
    return out.view((*x.shape[:2], directions, gates)).transposed((2, *order[:2], 3))


def _lengths(planner: Planner, given: Array | None, batch: int, times: int) -> Array:
    if given is None:
        return planner.numbers([times], ()).broadcast((batch,))
    lengths = planner.empty((batch,), INT64)
    apply(planner, Formula.of("cast", 1, INT64), [given], lengths)
    return lengths
