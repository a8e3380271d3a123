"""Measures how far a candidate's outputs are from a reference's, over many samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from tilewright.cli.measuring.parts import Part, find_parts

# An output's parts and its axis of classes are found from so many samples. The others are not kept in memory.
_FIRST_SAMPLES = 8
# How near 1 a sum of probabilities or an embedding's length is, even in 16-bit floats.
_NEAR_ONE = 1e-2
# Two standard errors of the difference between two sets of samples, in standard errors of one set.
_MARGIN = 2 * math.sqrt(2)
_NOTHING = np.empty(0)

Outputs = Mapping[str, np.ndarray]


class Pair(NamedTuple):
    """Both models' outputs on one sample, under the reference's names."""

    title: str
    reference: Outputs
    candidate: Outputs


class Errors:
    """The errors of an output, or of a part of one. Each list has an item for each sample."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.max_error = 0.0
        self._titles: list[str] = []
        self._squared_errors: list[float] = []
        self._squared_values: list[float] = []
        self._counts: list[int] = []

    def add(self, title: str, reference: np.ndarray, errors: np.ndarray) -> None:
        self.max_error = max(self.max_error, float(errors.max(initial=0)))
        self._titles.append(title)
        self._squared_errors.append(float(np.square(errors).sum()))
        self._squared_values.append(float(np.square(reference).sum(where=np.isfinite(reference))))
        self._counts.append(errors.size)

    @property
    def rms_error(self) -> float:
        """The root mean square of the errors, as a share of the reference's."""
        return math.sqrt(_share(sum(self._squared_errors), sum(self._squared_values)))

    @property
    def cautious_rms_error(self) -> float:
        """The `rms_error` with a margin, so that as many other samples of the same kind are unlikely to pass it."""
        samples = len(self._counts)
        ratio = self.rms_error**2
        if samples < 2 or not 0 < ratio < math.inf:
            return self.rms_error
        residuals = np.subtract(self._squared_errors, ratio * np.array(self._squared_values))
        standard_error = residuals.std(ddof=1) * math.sqrt(samples) / sum(self._squared_values)
        return math.sqrt(ratio + _MARGIN * standard_error)

    def by_sample(self) -> Iterable[tuple[str, float]]:
        """Each sample's title and root-mean-square error, as a share of the reference's over all samples."""
        mean_square = _share(sum(self._squared_values), sum(self._counts))
        for title, squared_error, count in zip(self._titles, self._squared_errors, self._counts):
            yield title, math.sqrt(_share(squared_error, count * mean_square))


class OutputErrors:
    """All that is measured of one output. `first` holds the reference's values on the first samples."""

    def __init__(self, name: str, first: Sequence[np.ndarray]) -> None:
        self.whole = Errors(name)
        self.parts: list[tuple[Part, Errors]] = [(part, Errors(f"{name}{part}")) for part in find_parts(first)]
        self.other_shapes = 0
        """On how many samples the two shapes differ. The elements that one lacks count as 0."""
        self._class_axis = None if self.parts else _class_axis(first)
        self._same_choices = 0
        self._choices = 0

    def add(self, title: str, reference: np.ndarray, candidate: np.ndarray) -> None:
        self.other_shapes += reference.shape != candidate.shape
        reference, candidate = _in_one_shape(reference, candidate)
        errors = _errors(reference, candidate)
        self.whole.add(title, reference, errors)
        for part, part_errors in self.parts:
            if part.fits(errors.shape):
                part_errors.add(title, part.of(reference), part.of(errors))
        if self._class_axis is not None and self._class_axis < reference.ndim and reference.size:
            is_same = reference.argmax(self._class_axis) == candidate.argmax(self._class_axis)
            self._same_choices += int(is_same.sum())
            self._choices += is_same.size

    @property
    def top1_agreement(self) -> float | None:
        """The share of the rows, steps or pixels whose likeliest class is the same, if the output scores classes."""
        return self._same_choices / self._choices if self._choices else None


class WorstSample(NamedTuple):
    rms_error: float
    title: str
    output: str


class Agreement:
    """The errors of every output over all the `pairs`."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.outputs: dict[str, OutputErrors] = {}
        self.samples = 0
        pairs = iter(pairs)
        first = list(islice(pairs, _FIRST_SAMPLES))
        for pair in chain(first, pairs):
            self.samples += 1
            # The items of a sequence are outputs of their own, so samples may differ in their names.
            for name in {**pair.reference, **pair.candidate}:
                if name not in self.outputs:
                    known = [each.reference[name] for each in first if name in each.reference]
                    self.outputs[name] = OutputErrors(name, known or [_NOTHING])
                self.outputs[name].add(
                    pair.title, pair.reference.get(name, _NOTHING), pair.candidate.get(name, _NOTHING)
                )

    def finest(self) -> list[Errors]:
        """The errors of each part, and of each output that has no parts. No whole has a larger error than these."""
        return [
            errors
            for output in self.outputs.values()
            for errors in [each for _, each in output.parts] or [output.whole]
        ]

    def worst_samples(self, count: int) -> list[WorstSample]:
        """The samples with the largest errors, each with its worst output."""
        rows = [WorstSample(error, title, each.name) for each in self.finest() for title, error in each.by_sample()]
        worst: dict[str, WorstSample] = {}
        for row in sorted(rows, key=lambda row: -row.rms_error):
            worst.setdefault(row.title, row)
        return [row for row in worst.values() if row.rms_error][:count]


def _share(amount: float, whole: float) -> float:
    if not amount:
        return 0.0
    return amount / whole if 0 < whole < math.inf else math.inf


def _errors(reference: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """The absolute differences. A NaN or an infinity is no error if both have it, and an infinite one otherwise."""
    with np.errstate(invalid="ignore"):
        errors = np.abs(candidate - reference)
    if np.isfinite(errors).all():
        return errors
    is_same = (candidate == reference) | np.isnan(candidate) & np.isnan(reference)
    return np.where(is_same, 0, np.where(np.isfinite(errors), errors, math.inf))


def _in_one_shape(*arrays: np.ndarray) -> list[np.ndarray]:
    """The arrays in float64, padded with zeros. Detectors, for one, may list different numbers of boxes."""
    if len({x.ndim for x in arrays}) > 1:
        arrays = tuple(x.ravel() for x in arrays)
    shape = tuple(map(max, zip(*(x.shape for x in arrays))))
    padded = [np.zeros(shape) for _ in arrays]
    for x, result in zip(arrays, padded):
        result[tuple(map(slice, x.shape))] = x
    return padded


def _class_axis(references: Sequence[np.ndarray]) -> int | None:
    """The axis along which an output scores classes: one whose values sum to 1, or the second of a batch of rows."""
    x = max(references, key=np.size)
    if x.dtype.kind in "iub" or not x.size:
        return None
    x = x.astype(np.float64)
    with np.errstate(all="ignore"):
        for axis in reversed(range(x.ndim)):
            if x.shape[axis] > 1 and x.min() >= 0 and np.allclose(x.sum(axis), 1, atol=_NEAR_ONE):
                return axis
        is_batch_of_rows = x.ndim >= 2 and x.shape[1] > 1 and x.size == x.shape[0] * x.shape[1]
        # Rows of length 1 are embeddings.
        return 1 if is_batch_of_rows and not np.allclose(np.linalg.norm(x, axis=1), 1, atol=_NEAR_ONE) else None
