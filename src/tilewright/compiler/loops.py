"""Loop, Scan and their kin. The first two become jumps in the schedule, and Python drives the others.

A body may hold any op, and its state may have another shape in each iteration.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import numpy as np

from tilewright.compiler.program import Program
from tilewright.errors import Error, InvalidArgumentError, blame
from tilewright.jit import FLOAT32
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import INTEGERS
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
    """An op with a body. If Python drives it, `execute` takes a `RunBody`, and then the op's own inputs."""

    body: Program
    captured: int
    """How many outer tensors the body reads. They are the last inputs of the op, and of the body."""

    def infer(self, *inputs: Spec) -> list[Spec]:
        return [BOX] * self.output_count()

    def output_count(self) -> int:
        return len(self.body.outputs)

    def split(self, reads: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
        """The op's own inputs, and those that its body captures."""
        return reads[: len(reads) - self.captured], reads[len(reads) - self.captured :]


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


class Scan(Iterating, kind="Scan"):
    """From (*state, *scan inputs) to (*state, *scan outputs). The body sees one slice of each scan input at a time."""

    scan_outputs: tuple[Declared, ...]
    input_axes: Ints
    output_axes: Ints
    reversed_inputs: tuple[bool, ...]
    reversed_outputs: tuple[bool, ...]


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
            results = self._scan(run_body, state, scanned)
            skipped = inputs[-1].shape[1] - length
            padded = [np.pad(y, [(0, skipped)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]]
            items.append([*results[:states], *padded])
        return [_stacked(results) for results in zip(*items)]

    def _scan(self, run_body: RunBody, state: list[np.ndarray], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The results of one item of the batch."""
        scanned = [x[::-1] if is_reversed else x for x, is_reversed in zip(inputs, self.reversed_inputs)]
        iterations = []
        for iteration in range(len(scanned[0])):
            with _iteration(f"iteration {iteration}"):
                results = run_body([*state, *(x[iteration, ...] for x in scanned)])
            iterations.append(results[len(state) :])
            state = results[: len(state)]
        if not iterations:
            return [*state, *_without_iterations(self.scan_outputs, run_body, state, scanned)]
        return [*state, *map(_stacked, zip(*iterations))]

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


class NoIterations(Iterating):
    """The scan outputs of a loop that has had no iteration, where the file leaves their types or shapes open.

    It takes the body's inputs, of which the last `scanned` come whole.
    """

    scan_outputs: tuple[Declared, ...]
    scanned: int

    def execute(self, run_body: RunBody, *inputs: np.ndarray) -> list[np.ndarray]:
        first_scanned = len(inputs) - self.scanned
        return _without_iterations(self.scan_outputs, run_body, inputs[:first_scanned], inputs[first_scanned:])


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


def _stacked(slices: Sequence[np.ndarray]) -> np.ndarray:
    first = slices[0]
    for number, other in enumerate(slices):
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise InvalidArgumentError(
                f"a scan output is {first.dtype}{list(first.shape)} at first and {other.dtype}{list(other.shape)} "
                f"in iteration {number}, but must stay the same."
            )
    return np.stack(slices)


def is_complete(declared: Declared) -> bool:
    return declared.dtype is not None and declared.shape is not None and None not in declared.shape


def empty_stack(declared: Declared) -> np.ndarray:
    """A scan output of no iterations. Sizes that the file leaves open are 0."""
    dtype, shape = declared
    return np.empty((0, *(size or 0 for size in shape or ())), FLOAT32 if dtype is None else dtype)


def _without_iterations(
    declared: Sequence[Declared], run_body: RunBody, state: Sequence[np.ndarray], scanned: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The empty scan outputs of a body that never ran. A trial run shows the types and shapes that the file omits."""
    if not all(map(is_complete, declared)):
        zeros = [np.zeros(x.shape[1:], x.dtype) for x in scanned]
        # The body need not work on inputs that it is never given.
        with suppress(Error):
            return [np.empty((0, *y.shape), y.dtype) for y in run_body([*state, *zeros])[-len(declared) :]]
    return list(map(empty_stack, declared))
