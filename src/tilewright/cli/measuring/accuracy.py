"""The promises on a whole model's outputs, and the distances that they are stated in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TOLERANCE = 1e-4
"""The distance allowed from a peer, or else from float64, as a share of the reference's largest magnitude."""
QUANTISED_TOLERANCE = 5e-2
"""The tolerance for a file that quantises its activations. A value next to a tie may round either way, and each
layer passes such steps on. Two runs that saturate nowhere differ by up to 2.4e-2 on ResNets, and 4e-2 on MiniLM."""
FAST_TOLERANCE = 1e-2
"""No promise bounds the largest gap of precision="fast". Beyond this one, the user should hear of it."""
PEER_ERROR_FACTOR = 4
"""A model that magnifies rounding may instead be this many times as far from float64 as the peer is."""
# A peer that is this far from float64, where Tilewright is within the tolerance, is computing something else.
_BEYOND_ROUNDING = 1e-2

Outputs = Sequence[np.ndarray]


class Difference(NamedTuple):
    """The largest gap between two engines' outputs: absolute, and as a share of that output's largest magnitude."""

    absolute: float
    relative: float


class Verdict(NamedTuple):
    """What a run in float64 says about a gap between Tilewright and a peer."""

    ours: float
    theirs: float
    """The relative distances of Tilewright and of the peer from float64, each on its worst output."""
    holds: bool
    """Whether every output keeps the promise."""
    is_rounding: bool
    """Whether rounding can explain the gap. If not, one engine may misread the model, and float64 cannot say which."""

    @property
    def is_acceptable(self) -> bool:
        return self.holds and self.is_rounding

    def describe(self, peer: str) -> str:
        distances = f"From the same model in float64, Tilewright is {self.ours:.1e} away and {peer} {self.theirs:.1e}"
        if self.ours == self.theirs:
            return f"{distances}: neither is closer."
        closer = "Tilewright" if self.ours < self.theirs else peer
        doubt = " That is more than rounding explains, and the float64 run is Tilewright's own."
        return f"{distances}: {closer} is closer.{'' if self.is_rounding else doubt}"


def judge(ours: Outputs, theirs: Outputs, exact: Outputs, tolerance: float = TOLERANCE) -> Verdict:
    """Judge each output by itself. `exact` holds the outputs in float64."""
    our_distance, their_distance = (largest_difference(outputs, exact).relative for outputs in (ours, theirs))
    holds = True
    is_rounding = len(ours) == len(theirs)
    for our_output, their_output, exact_output in zip(ours, theirs, exact):
        if _distance(our_output, their_output) <= tolerance:
            continue
        our_error = _distance(our_output, exact_output)
        their_error = _distance(their_output, exact_output)
        if our_error > max(tolerance, PEER_ERROR_FACTOR * their_error) or our_error == math.inf:
            holds = False
        # A peer may be far from a quantised file's definition, because its sums saturate.
        if tolerance == TOLERANCE and our_error <= TOLERANCE and their_error > _BEYOND_ROUNDING:
            is_rounding = False
    return Verdict(our_distance, their_distance, holds, is_rounding)


def _distance(output: np.ndarray, reference: np.ndarray) -> float:
    return largest_difference([output], [reference]).relative


def largest_difference(outputs: Outputs, references: Outputs) -> Difference:
    """The worst gap over all outputs. It is infinite if they differ in shape, or in where they are not finite."""
    if [np.shape(output) for output in outputs] != [np.shape(reference) for reference in references]:
        return Difference(math.inf, math.inf)
    absolute = relative = 0.0
    for pair in zip(outputs, references):
        output, reference = (np.asarray(array, np.float64) for array in pair)
        finite = np.isfinite(output) & np.isfinite(reference)
        if not np.array_equal(output[~finite], reference[~finite], equal_nan=True):
            return Difference(math.inf, math.inf)
        if gap := float(np.abs(output[finite] - reference[finite]).max(initial=0)):
            scale = float(np.abs(reference[finite]).max())
            absolute = max(absolute, gap)
            relative = max(relative, gap / scale if scale else math.inf)
    return Difference(absolute, relative)
