"""Loop, Scan and SequenceMap. Python drives the iterations, and the body runs as a program with plans of its own.

So a body may hold any op, and its state may have another shape in each iteration.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.errors import Error, InvalidArgumentError, blame
from tilewright.jit import BOOL, FLOAT32, INT64
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import BOOLEANS, INTEGERS, axis_of, common_type, scalar
from tilewright.ops.containers import BOX, Interpreted
from tilewright.ops.operator import Spec
from tilewright.runtime.interruption import check_interruption
from tilewright.support.boxes import as_sequence, is_box, items_of

RunBody = Callable[[Sequence[np.ndarray]], list[np.ndarray]]
"""Runs the body once, on the inputs that it does not capture."""


class Declared(NamedTuple):
    """What a file says about one of a body's scan outputs, with None for whatever the file leaves open."""

    dtype: np.dtype | None
    shape: tuple[int | None, ...] | None


class Iterating(Interpreted):
    """An op with a body. Its `execute` takes a `RunBody`, and then the inputs that the body does not capture."""

    body: Program
    captured: int
    """How many outer tensors the body reads. They are the last inputs of the op, and of the body."""

    def infer(self, *inputs: Spec) -> list[Spec]:
        return [BOX] * self.output_count()

    def output_count(self) -> int:
        return len(self.body.outputs)


class Loop(Iterating, kind="Loop"):
    """From (trip count, condition, *state) to (*state, *scan outputs).

    The body maps (iteration, condition, *state) to (condition, *state, *scan outputs).
    """

    scan_outputs: tuple[Declared, ...]
    counter_shape: Ints = ()
    condition_shape: Ints | None = None
    """The body gets the iteration and the first condition in the ranks that it declares, as in ONNX Runtime."""

    def output_count(self) -> int:
        return len(self.body.outputs) - 1

    def execute(
        self, run_body: RunBody, trip_count: np.ndarray, condition: np.ndarray, *initial: np.ndarray
    ) -> list[np.ndarray]:
        state = list(initial)
        iterations = list[list[np.ndarray]]()
        if self.condition_shape is not None:
            condition = np.full(self.condition_shape, _number(condition, BOOLEANS, "the condition"), BOOL)
        for iteration in range(_number(trip_count, INTEGERS, "the trip count")):
            if not _number(condition, BOOLEANS, "the condition"):
                break
            with _iteration(f"iteration {iteration}"):
                condition, *results = run_body([np.full(self.counter_shape, iteration, INT64), condition, *state])
            state = results[: len(state)]
            if self.scan_outputs:
                iterations.append(results[len(state) :])
        if iterations:
            return [*state, *map(_stacked, zip(*iterations))]
        first_inputs = [np.zeros(self.counter_shape, INT64), np.ones_like(condition), *state]
        return [*state, *_without_iterations(self.scan_outputs, lambda: run_body(first_inputs))]


class Scan(Iterating, kind="Scan"):
    """From (*state, *scan inputs) to (*state, *scan outputs). The body sees one slice of each scan input at a time."""

    scan_outputs: tuple[Declared, ...]
    input_axes: Ints
    output_axes: Ints
    reversed_inputs: tuple[bool, ...]
    reversed_outputs: tuple[bool, ...]

    def execute(self, run_body: RunBody, *inputs: np.ndarray) -> list[np.ndarray]:
        states = len(inputs) - len(self.input_axes)
        state = list(inputs[:states])
        iterations = list[list[np.ndarray]]()
        scanned = self._iterations_first(inputs[states:])
        for iteration in range(len(scanned[0])):
            with _iteration(f"iteration {iteration}"):
                results = run_body([*state, *(x[iteration, ...] for x in scanned)])
            state = results[:states]
            iterations.append(results[states:])
        if iterations:
            stacks = [_stacked(slices) for slices in zip(*iterations)]
        else:
            zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape[1:]) for x in scanned]
            stacks = _without_iterations(self.scan_outputs, lambda: run_body([*state, *zeros]))
        for stack, axis, is_reversed in zip(stacks, self.output_axes, self.reversed_outputs):
            state.append(np.moveaxis(stack[::-1] if is_reversed else stack, 0, axis_of(axis, stack.ndim)))
        return state

    def _iterations_first(self, scan_inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        scanned = [np.moveaxis(x, axis_of(axis, x.ndim), 0) for x, axis in zip(scan_inputs, self.input_axes)]
        lengths = [len(x) for x in scanned]
        if len(set(lengths)) > 1:
            raise InvalidArgumentError(f"its scan inputs have the lengths {lengths}, but must all have one.")
        return [x[::-1] if is_reversed else x for x, is_reversed in zip(scanned, self.reversed_inputs)]


class BatchedScan(Scan, kind="BatchedScan"):
    """The Scan of opset 8, whose tensors all have a batch axis in front.

    With `has_lengths`, a first input gives each item's number of iterations, and its scan outputs are 0 after those.
    """

    has_lengths: bool

    def execute(self, run_body: RunBody, *given: np.ndarray) -> list[np.ndarray]:
        inputs = given[1:] if self.has_lengths else given
        states = len(inputs) - len(self.input_axes)
        lengths = self._lengths(given, inputs[states:])
        items = []
        for item, length in enumerate(lengths):
            state = [x[item, ...] for x in inputs[:states]]
            scanned = [x[item, :length] for x in inputs[states:]]
            results = Scan.execute(self, run_body, *state, *scanned)
            skipped = inputs[-1].shape[1] - length
            padded = [np.pad(y, [(0, skipped)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]]
            items.append([*results[:states], *padded])
        return [_stacked(results) for results in zip(*items)]

    def _lengths(self, given: Sequence[np.ndarray], scan_inputs: Sequence[np.ndarray]) -> list[int]:
        leading = scan_inputs[0].shape[:2]
        agree = all(x.shape[:1] == leading[:1] for x in given) and all(x.shape[:2] == leading for x in scan_inputs)
        if len(leading) < 2 or not leading[0] or not agree:
            raise InvalidArgumentError(
                f"its inputs have the shapes {[x.shape for x in given]}, but must start with one batch size above 0, "
                "and the scan inputs must go on with one length."
            )
        batch, longest = leading
        lengths = given[0] if self.has_lengths else np.full(batch, longest)
        if lengths.dtype.kind not in INTEGERS or lengths.ndim != 1 or lengths.min() < 0 or lengths.max() > longest:
            raise InvalidArgumentError(f"sequence_lens is {lengths}, but must be a list of integers up to {longest}.")
        return list(lengths.tolist())


class SequenceMap(Iterating, kind="SequenceMap"):
    """Runs the body on each position of some sequences. An input that is a tensor is the same for all positions."""

    def execute(self, run_body: RunBody, *inputs: np.ndarray) -> list[np.ndarray]:
        lengths = [len(items_of(x)) for x in inputs if is_box(x)]
        if len(set(lengths)) > 1:
            raise InvalidArgumentError(f"its sequences have the lengths {lengths}, but must all have one.")
        iterations = []
        for position in range(lengths[0]):
            with _iteration(f"item {position}"):
                iterations.append(run_body([items_of(x)[position] if is_box(x) else x for x in inputs]))
        return [as_sequence(results[number] for results in iterations) for number in range(self.output_count())]


def _iteration(name: str) -> AbstractContextManager[None]:
    """The context of one run of a body. A body may have no kernel, so a request to stop is looked for here."""
    check_interruption()
    return blame(name)


def _number(value: np.ndarray, kinds: str, name: str) -> int:
    with blame(name):
        common_type(kinds, Spec.of(value))
    return int(scalar(Spec.of(value), name))


def _stacked(slices: Sequence[np.ndarray]) -> np.ndarray:
    first = slices[0]
    for number, other in enumerate(slices):
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise InvalidArgumentError(
                f"a scan output is {first.dtype}{list(first.shape)} at first and {other.dtype}{list(other.shape)} "
                f"in iteration {number}, but must stay the same."
            )
    return np.stack(slices)


def _without_iterations(declared: Sequence[Declared], trial_run: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
    """The empty scan outputs of a body that never ran. A trial run shows the types and shapes that the file omits."""
    if any(dtype is None or shape is None or None in shape for dtype, shape in declared):
        try:
            return [np.empty((0, *y.shape), y.dtype) for y in trial_run()[-len(declared) :]]
        except Error:
            pass  # The body need not work on inputs that it is never given. Sizes that stay unknown are 0.
    return [
        np.empty((0, *(size or 0 for size in shape or ())), FLOAT32 if dtype is None else dtype)
        for dtype, shape in declared
    ]
