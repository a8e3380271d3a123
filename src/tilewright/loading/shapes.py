"""The sizes that a model is compiled for in advance: checks those that are given, guesses the rest, and covers them."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.coverage.walk import Doubt
from tilewright.compiler.ranges import Range, RangedInput, cover
from tilewright.compiler.runner import Runner
from tilewright.dtypes import computed_type, widened
from tilewright.errors import Error, InvalidArgumentError, blame
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.runtime.machine import Machine

Extent = int | tuple[int, int]
"""A size, or a range of sizes with both ends included."""
Sample = Mapping[str, Sequence[Extent] | np.ndarray]
Shapes = Sample | Sequence[Sample]
Trial = Sequence[RangedInput]
"""One set of inputs to compile for, with an entry for each of the model's inputs."""

# Small, usual and large images take different algorithms. Networks that halve a size five times accept all of these.
_IMAGE_SIDES = (64, 224, 640)
_VOLUME_SIDES = (32, 64)


class Coverage(NamedTuple):
    accepted: list[Trial]
    doubts: set[Doubt]
    """Why some shapes of the accepted trials were only sampled."""

    @property
    def caveats(self) -> list[str]:
        """What the user has to know: which sizes were guessed, and why some shapes were only sampled."""
        caveats = [] if self.accepted else ["Nothing was planned, since the model takes a sequence."]
        if guesses := _guesses(self.accepted):
            caveats.append(guesses)
        if reasons := "; ".join(doubt.value for doubt in Doubt if doubt in self.doubts):
            caveats.append(f"Some shapes were only sampled, so a plan or a kernel may be missing: {reasons}.")
        return caveats

    def warn(self) -> None:
        """Give each caveat as a warning to the caller of the calling function."""
        for caveat in self.caveats:
            warnings.warn(caveat, stacklevel=3)


def cover_trials(runner: Runner, trials: Sequence[Trial], machine: Machine | None = None) -> Coverage:
    """Plan the model for each trial. It must accept every sample: of the guesses for one sample, at least one."""
    accepted: list[Trial] = []
    doubts = set[Doubt]()
    for _, group in groupby(trials, key=lambda trial: [None if x.guess else x.shape for x in trial]):
        alternatives = list(group)
        refusals = []
        for trial in alternatives:
            try:
                doubts |= cover(runner, trial, machine)
                accepted.append(trial)
            except Error as error:
                refusals.append(error)
        guesses = _guesses(alternatives)
        if len(refusals) == len(alternatives) or refusals and not guesses:
            raise type(refusals[-1])(f"{refusals[-1]} {guesses}".strip())
    return Coverage(accepted, doubts)


def _guesses(trials: Sequence[Trial]) -> str:
    """A sentence on the sizes that were guessed, or none."""
    guessed = dict.fromkeys(f"{x.guess} [{', '.join(map(str, x.shape))}]" for trial in trials for x in trial if x.guess)
    return f"These sizes were guessed: {', '.join(guessed)}. Give the inputs' shapes, or --shape." if guessed else ""


def checked_input(info: TensorInfo, x: RangedInput) -> RangedInput:
    """The input, checked against what the model states, and in the type that the kernels take."""
    with blame(f"The input {info.name!r} is given as {x.dtype}[{', '.join(map(str, x.shape))}]"):
        _check_stated(info.shape, x.shape)
        if info.is_sequence or info.dtype not in (None, x.dtype):
            raise InvalidArgumentError(f"the model takes {'a sequence' if info.is_sequence else info.dtype}.")
    return RangedInput(computed_type(x.dtype), x.shape, None if x.sample is None else widened(x.sample))


def trials_of(inputs: Sequence[TensorInfo], shapes: Shapes | None) -> list[Trial]:
    """The trials for the `shapes` of `Model.save` and `Model.warm`."""
    samples: Sequence[Any] = (
        shapes if isinstance(shapes, list | tuple) and shapes else [{} if shapes is None else shapes]
    )
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise InvalidArgumentError(
            f"shapes is {shapes!r}, but must be a dict of shapes by the inputs' names, or a list of such dicts."
        )
    return [trial for sample in samples for trial in _sample_trials(inputs, sample)]


def _sample_trials(inputs: Sequence[TensorInfo], sample: Sample) -> list[Trial]:
    """There are several if some open sizes have to be guessed."""
    given = _checked_shapes(inputs, sample)
    if any(info.is_sequence for info in inputs):
        # What such a model plans depends on its sequences' items.
        return []
    # Inputs that name the same open size share it.
    symbols = {
        stated: extent
        for info in inputs
        for stated, extent in zip(info.shape or (), given.get(info.name, ()))
        if isinstance(stated, str)
    }
    has_volume = any(len(info.shape or ()) > 4 for info in inputs if info.name not in given)
    trials = []
    for side in _VOLUME_SIDES if has_volume else _IMAGE_SIDES:
        trial = [given[info.name] if info.name in given else _guessed(info, symbols, side) for info in inputs]
        if trial not in trials:
            trials.append(trial)
    arrays = {name: value for name, value in sample.items() if isinstance(value, np.ndarray)}
    # A shape that is the same at every side has had no size guessed, except a batch size of 1.
    guesses = [info.name if len(set(shapes)) > 1 else None for info, shapes in zip(inputs, zip(*trials))]
    return [
        [_ranged(x, shape, arrays.get(x.name))._replace(guess=guess) for x, shape, guess in zip(inputs, trial, guesses)]
        for trial in trials
    ]


def _ranged(info: TensorInfo, shape: tuple[Extent, ...], sample: np.ndarray | None) -> RangedInput:
    if sample is not None:
        return checked_input(info, RangedInput(sample.dtype, sample.shape, sample))
    names = [size if isinstance(size, str) else None for size in info.shape or [None] * len(shape)]
    sizes = tuple(Range(*extent, name) if isinstance(extent, tuple) else extent for extent, name in zip(shape, names))
    return RangedInput(computed_type(np.dtype(np.float32) if info.dtype is None else info.dtype), sizes)


def _checked_shapes(inputs: Sequence[TensorInfo], shapes: Sample) -> dict[str, tuple[Extent, ...]]:
    by_name = {info.name: info for info in inputs}
    checked = {}
    for name, value in shapes.items():
        shape = value.shape if isinstance(value, np.ndarray) else value
        if name not in by_name:
            raise InvalidArgumentError(f"The model has no input named {name!r}. Its inputs are {list(by_name)}.")
        with blame(f"The shape {shape!r} of the input {name!r}"):
            checked[name] = _checked_shape(by_name[name].shape, shape)
    return checked


def _checked_shape(stated: tuple[int | str | None, ...] | None, shape: Any) -> tuple[Extent, ...]:
    if not isinstance(shape, tuple | list):
        raise InvalidArgumentError("it must be a tuple, or an array to take as a sample.")
    extents = tuple(map(_checked_extent, shape))
    _check_stated(stated, extents)
    return extents


def _check_stated(stated: tuple[int | str | None, ...] | None, extents: Sequence[object]) -> None:
    takes = f"the model takes [{', '.join('?' if size is None else str(size) for size in stated or ())}]"
    if stated is not None and len(extents) != len(stated):
        raise InvalidArgumentError(f"it has rank {len(extents)}, but {takes}, of rank {len(stated)}.")
    for axis, (extent, size) in enumerate(zip(extents, stated or ())):
        if type(size) is int and extent != size:
            raise InvalidArgumentError(f"{takes}, so axis {axis} must have size {size}.")


def _checked_extent(extent: Any) -> Extent:
    ends = extent if isinstance(extent, tuple | list) else (extent, extent)
    if len(ends) == 2 and all(hasattr(end, "__index__") and not isinstance(end, bool) for end in ends):
        low, high = map(operator.index, ends)
        if 0 <= low <= high:
            return low if low == high else (low, high)
    raise InvalidArgumentError(f"{extent!r} is neither a size nor a pair of the least and the most size.")


def _guessed(info: TensorInfo, symbols: Mapping[str, Extent], side: int) -> tuple[Extent, ...]:
    if info.shape is None:
        raise InvalidArgumentError(
            f"The model does not state the shape of the input {info.name!r}. Give it in shapes, or by --shape."
        )
    guesses = (1, 3, side, side) if len(info.shape) == 4 else (1, *[side] * len(info.shape))
    if _is_recurrent_state(info.shape):
        guesses = (1, 1, 1)
    extents: list[Extent] = []
    for size, guess in zip(info.shape, guesses):
        if isinstance(size, str):
            extents.append(symbols.get(size, guess))
        else:
            extents.append(guess if size is None else size)
    return tuple(extents)


def _is_recurrent_state(shape: Sequence[int | str | None]) -> bool:
    """Whether a shape reads as [layers, batch, width]. A first size of 1 is more likely a batch."""
    return [type(size) is int for size in shape] == [True, False, True] and shape[0] != 1
