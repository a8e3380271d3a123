"""The time loop of recurrent layers. What the inputs add to the gates is one matrix product, made beforehand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilewright.jit import INT64, Builder, Status, Value, View
from tilewright.kernels.elementwise.functions import FUNCTIONS
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, share
from tilewright.kernels.products.gemm import Gemm, conversion_record, panels_argument


class Activation(NamedTuple):
    function: Callable[..., Any]
    defaults: tuple[float, ...] = ()
    """The default values of alpha and beta, if the activation takes them."""


ACTIVATIONS = {
    "relu": Activation(FUNCTIONS["relu"]),
    "tanh": Activation(FUNCTIONS["tanh"]),
    "sigmoid": Activation(FUNCTIONS["sigmoid"]),
    "affine": Activation(FUNCTIONS["affine"], (1.0, 0.0)),
    "leakyrelu": Activation(FUNCTIONS["leaky_relu"], (0.01,)),
    "thresholdedrelu": Activation(FUNCTIONS["thresholded_relu"], (1.0,)),
    "scaledtanh": Activation(lambda m, x, alpha, beta: m.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": Activation(FUNCTIONS["hardsigmoid"], (0.2, 0.5)),
    "elu": Activation(FUNCTIONS["elu"], (1.0,)),
    "softsign": Activation(FUNCTIONS["softsign"]),
    "softplus": Activation(FUNCTIONS["softplus"]),
}


class Cell(NamedTuple):
    """The options that any kind of cell may have."""

    activations: tuple[tuple[str, tuple[float, ...]], ...]
    """The name and parameters of each activation."""
    clip: float | None = None
    peepholes: bool = False
    input_forget: bool = False
    linear_before_reset: bool = False
    has_scales: bool = False
    """Whether the state's weights are integers, with a scale for each gate."""


class Units(NamedTuple):
    """One vector of hidden units, of one sequence at one time."""

    row: Value
    time: Value
    first: Value
    lanes: Value | None
    """How many units there are from `first` on, if that can be fewer than a vector."""

    def read(self, line: View, skip: Value | int = 0) -> Value:
        return line.vector(self.first + skip, count=self.lanes)

    def write(self, line: View, value: Value) -> None:
        line.store(self.first, value=value, count=self.lanes)


class Recurrence:
    """What the cells share. A task takes one direction of one tile of sequences.

    A call takes piece number `piece` of the time steps, which come in pieces of `steps_each`.

    Directions from number `forwards` on run backwards. `hidden` holds the first state, and is left with the last.
    """

    def __init__(self, k: Builder, gemm: Gemm, cell: Cell) -> None:
        self.k = k
        self.gemm = gemm
        self.cell = cell
        inputs = k.tensor("inputs", gemm.dtype, 4)
        out = k.tensor("out", gemm.dtype, 4)
        hidden = k.tensor("hidden", gemm.dtype, 3)
        bias = k.tensor("bias", gemm.dtype, 3)
        lengths = k.tensor("lengths", INT64, 1, contiguous=False)
        forwards = k.size("forwards")
        self._piece = k.size("piece")
        self._steps_each = k.size("steps_each")
        self.size = k.index(hidden.shape[2])
        self._times = inputs.shape[2]
        self.direction, tile = k.unravel(k.task, (0, pieces(hidden.shape[1], gemm.tile.rows)))
        self._first, stop = share(k, tile, k.index(gemm.tile.rows), hidden.shape[1])
        self._rows = stop - self._first
        self._is_backward = self.direction >= forwards
        self._inputs = self.own(inputs)
        self._out = self.own(out)
        self.hidden = self.own(hidden)
        self._bias = bias[self.direction]
        self._scales = k.tensor("scales", gemm.dtype, 2)[self.direction] if cell.has_scales else None
        self._conversion = k.record("conversion", conversion_record, gemm)
        self._lengths = lengths.shifted(self._first)
        self.sums = k.scratch("sums", gemm.dtype, 2)

    def own(self, view: View) -> View:
        """This task's rows of view[direction, sequence, ...]."""
        return view[self.direction].shifted(self._first)

    def weights(self, name: str) -> View:
        return panels_argument(self.k, name, self.gemm, 4)[self.direction]

    @contextmanager
    def steps(self, *states: View) -> Iterator[Value]:
        k = self.k
        longest = self.k.variable(0)
        with k.loop(self._rows) as row:
            length = self._lengths.load(row)
            k.fail_if(~length.within(self._times + 1), Status.BAD_INDEX)
            longest.value = k.maximum(longest.value, length)
            # An empty sequence has no last state, and gives zeros, as do the times past a sequence's end.
            with k.when(length.equals(0)), k.loop(self.size) as unit:
                for state in (self.hidden, *states):
                    state.store(row, unit, value=0)
        with k.loop(*share(k, self._piece, self._steps_each, longest.value)) as step:
            yield step

    def multiply(self, state: View, weights: View, step: Value) -> None:
        """sums = state @ weights. Every other step takes the panels backwards, from those that the cache still has."""
        k = self.k
        number_format = self.gemm.number_format
        conversion = self._conversion
        if conversion.rows is not None:
            number_format.convert_rows(conversion, state, self._rows, conversion.rows)
            state = conversion.rows
        rows = [k.minimum(self._rows - 1, row) for row in range(self.gemm.tile.rows)]
        with k.loop(weights.shape[0]) as turn:
            number = k.select((step & 1).equals(0), turn, weights.shape[0] - 1 - turn)
            panel = weights[number]
            sums = number_format.start_sums(conversion, panel, number)
            sums.add_products([state[row] for row in rows], panel, self.size)
            for row, totals in enumerate(number_format.finish_sums(conversion, sums, panel, rows)):
                for j, total in enumerate(totals):
                    self.sums.store(row, number * panel.shape[1] + j * sums.lanes, value=total)

    @contextmanager
    def units(self, step: Value) -> Iterator[Units]:
        """Visit the hidden units of the sequences that have not ended."""
        k = self.k
        with k.loop(self._rows) as row:
            length = self._lengths.load(row)
            time = k.select(self._is_backward, length - 1 - step, step)
            with k.when(step < length), k.loop(0, self.size, k.target.lanes(self.gemm.dtype)) as first:
                yield Units(row, time, first, self.size - first if self.gemm.ragged else None)

    def from_input(self, at: Units, gate: int) -> Value:
        return at.read(self._inputs[at.row, at.time], self.size * gate) + at.read(self._bias[0], self.size * gate)

    def from_state(self, at: Units, gate: int, place: int) -> Value:
        """What the state adds to a gate, which is the one at `place` in the latest product."""
        sums = at.read(self.sums[at.row], self.size * place)
        if self._scales is not None:
            sums = sums * at.read(self._scales, self.size * gate)
        return sums + at.read(self._bias[1], self.size * gate)

    def gate(self, at: Units, gate: int) -> Value:
        return self.from_input(at, gate) + self.from_state(at, gate, gate)

    def activate(self, number: int, x: Value, clipped: bool = True) -> Value:
        name, parameters = self.cell.activations[number]
        clip = self.cell.clip
        if clipped and clip is not None:
            x = self.k.minimum(self.k.maximum(x, -clip), clip)
        result: Value = ACTIVATIONS[name].function(VectorMath(self.k), x, *parameters)
        return result

    def finish(self, at: Units, hidden: Value) -> None:
        at.write(self.hidden[at.row], hidden)
        at.write(self._out[at.row, at.time], hidden)


def rnn(k: Builder, gemm: Gemm, cell: Cell) -> None:
    """h = f(x W + h R)."""
    layer = Recurrence(k, gemm, cell)
    weights = layer.weights("weights0")
    with layer.steps() as step:
        layer.multiply(layer.hidden, weights, step)
        with layer.units(step) as at:
            layer.finish(at, layer.activate(0, layer.gate(at, 0)))


def lstm(k: Builder, gemm: Gemm, cell: Cell) -> None:
    """c = f(forget) c + f(input) g(candidate), and h = f(output) h(c). Gates lie in the order i, o, f, c."""
    layer = Recurrence(k, gemm, cell)
    weights = layer.weights("weights0")
    memory = layer.own(k.tensor("memory", gemm.dtype, 3))
    peepholes = k.tensor("peepholes", gemm.dtype, 2)[layer.direction] if cell.peepholes else None

    def gate(at: Units, number: int, seen: Value) -> Value:
        total = layer.gate(at, number)
        if peepholes is not None:
            total = k.fma(at.read(peepholes, layer.size * number), seen, total)
        return layer.activate(0, total)

    with layer.steps(memory) as step:
        layer.multiply(layer.hidden, weights, step)
        with layer.units(step) as at:
            old = at.read(memory[at.row])
            admit = gate(at, 0, old)
            keep = 1.0 - admit if cell.input_forget else gate(at, 2, old)
            new = k.fma(keep, old, admit * layer.activate(1, layer.gate(at, 3)))
            at.write(memory[at.row], new)
            layer.finish(at, gate(at, 1, new) * layer.activate(2, new, clipped=False))


def gru(k: Builder, gemm: Gemm, cell: Cell) -> None:
    """h = z h + (1 - z) g(x W + (r h) R), or with r (h R) if linear before reset. Gates lie as z, r, candidate."""
    layer = Recurrence(k, gemm, cell)
    gate_weights = layer.weights("weights0")
    candidate_weights = layer.weights("weights1")
    updates = k.scratch("updates", gemm.dtype, 2)
    resets = k.scratch("resets", gemm.dtype, 2)
    with layer.steps() as step:
        layer.multiply(layer.hidden, gate_weights, step)
        with layer.units(step) as at:
            at.write(updates[at.row], layer.activate(0, layer.gate(at, 0)))
            reset = layer.activate(0, layer.gate(at, 1))
            at.write(resets[at.row], reset if cell.linear_before_reset else reset * at.read(layer.hidden[at.row]))
        layer.multiply(layer.hidden if cell.linear_before_reset else resets, candidate_weights, step)
        with layer.units(step) as at:
            recalled = layer.from_state(at, 2, 0)
            if cell.linear_before_reset:
                recalled = recalled * at.read(resets[at.row])
            candidate = layer.activate(1, layer.from_input(at, 2) + recalled)
            update = at.read(updates[at.row])
            layer.finish(at, k.fma(update, at.read(layer.hidden[at.row]), (1.0 - update) * candidate))
