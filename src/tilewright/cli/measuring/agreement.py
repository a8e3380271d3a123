"""Measures how far a candidate's outputs are from a reference's, over many samples."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tilewright.cli.measuring.parts import NEAR_ONE, Part, find_parts, probability_axis

# An output's meaning is found from the first samples, since only those stay in memory. Where the outputs are small,
# as a list of detections is, there is room for more of them, and the first few may be empty.
_LEAST_FIRST_SAMPLES = 8
_MOST_FIRST_SAMPLES = 200
_ENOUGH_VALUES = 1 << 20
# The margin, in standard errors of one set of samples. It is two standard errors of the difference between two sets.
_MARGIN = 2 * math.sqrt(2)
_NOTHING = np.empty(0)

Outputs = Mapping[str, np.ndarray]


class Pair(NamedTuple):
    """Both models' outputs on one sample, under the reference's names."""

    title: str
    reference: Outputs
    candidate: Outputs


class Meaning(NamedTuple):
    """What an output's values say of how to measure it."""

    parts: Sequence[Part] = ()
    class_axis: int | None = None


def meanings_of(references: Iterable[Outputs]) -> dict[str, Meaning]:
    """Each output's meaning. It takes no more of the `references` than it needs."""
    seen: dict[str, list[np.ndarray]] = {}
    values = 0
    for count, outputs in enumerate(references, 1):
        for name, x in outputs.items():
            seen.setdefault(name, []).append(x)
            values += x.size
        if count >= (_LEAST_FIRST_SAMPLES if values >= _ENOUGH_VALUES else _MOST_FIRST_SAMPLES):
            break
    meanings = {}
    for name, arrays in seen.items():
        parts = find_parts(arrays)
        meanings[name] = Meaning(parts, None if parts else _class_axis(arrays))
    return meanings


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
    """All that is measured of one output."""

    def __init__(self, name: str, meaning: Meaning) -> None:
        self.whole = Errors(name)
        self.parts: list[tuple[Part, Errors]] = [(part, Errors(f"{name}{part}")) for part in meaning.parts]
        self.other_shapes = 0
        """On how many samples the two shapes differ. The elements that one lacks count as 0."""
        self._class_axis = meaning.class_axis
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
    """The errors of every output over all the `pairs`. The `meanings` are by default found from the first pairs."""

    def __init__(self, pairs: Iterable[Pair], meanings: Mapping[str, Meaning] | None = None) -> None:
        self.outputs: dict[str, OutputErrors] = {}
        self.samples = 0
        pairs = iter(pairs)
        first: list[Pair] = []
        if meanings is None:
            meanings = meanings_of(_references(pairs, first))
        for pair in chain(first, pairs):
            self.samples += 1
            # The items of a sequence are outputs of their own, so samples may differ in their names.
            for name in {**pair.reference, **pair.candidate}:
                if name not in self.outputs:
                    self.outputs[name] = OutputErrors(name, meanings.get(name, Meaning()))
                self.outputs[name].add(
                    pair.title, pair.reference.get(name, _NOTHING), pair.candidate.get(name, _NOTHING)
                )

    def all_errors(self) -> Iterator[Errors]:
        """The errors of each output and each part. A sample of another shape counts only for the whole."""
        for output in self.outputs.values():
            yield from (errors for _, errors in output.parts)
            yield output.whole

    def worst_samples(self, count: int) -> list[WorstSample]:
        """The samples with the largest errors, each with its worst output."""
        rows = [WorstSample(error, title, each.name) for each in self.all_errors() for title, error in each.by_sample()]
        worst: dict[str, WorstSample] = {}
        for row in sorted(rows, key=lambda row: -row.rms_error):
            worst.setdefault(row.title, row)
        return [row for row in worst.values() if row.rms_error][:count]


def _references(pairs: Iterator[Pair], taken: list[Pair]) -> Iterator[Outputs]:
    """The reference's outputs of each pair. The pairs that are taken for them are put in `taken`."""
    for pair in pairs:
        taken.append(pair)
        yield pair.reference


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
        if (axis := probability_axis(x)) is not None:
            return axis
        is_batch_of_rows = x.ndim >= 2 and x.shape[1] > 1 and x.size == x.shape[0] * x.shape[1]
        # Rows of length 1 are embeddings.
        return 1 if is_batch_of_rows and not np.allclose(np.linalg.norm(x, axis=1), 1, atol=NEAR_ONE) else None
