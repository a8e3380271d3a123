"""Finds the fewest layers that must stay in float32 for a quantised model to keep within a bound."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import onnx

import tilewright as tw
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.samples import Sample
from tilewright.cli.measuring.agreement import Agreement, Outputs, Pair, meanings_of
from tilewright.cli.measuring.two_models import Candidate
from tilewright.cli.quantising.balancing import balanced
from tilewright.cli.quantising.calibration import Calibrated, calibrate
from tilewright.cli.quantising.sites import Site
from tilewright.cli.quantising.switches import SwitchedModel
from tilewright.cli.quantising.writing import quantised
from tilewright.cli.terminal import warn
from tilewright.errors import InvalidArgumentError
from tilewright.support import progress

# Ranking runs the model once for each site and sample, and needs only the order of the errors.
_RANKING_SAMPLES = 4
# Balancing fits each channel to the samples, and adds ops. So it must lower the error by more than chance would.
_BALANCING_GAIN = 0.9


class Reference(NamedTuple):
    """A sample, and the float model's outputs on it."""

    sample: Sample
    outputs: Outputs


class Trial(NamedTuple):
    """A quantised file, and its errors."""

    file: bytes
    kept: Sequence[Site]
    """The sites that stay in float32 because they hurt most."""
    int8_layers: int
    agreement: Agreement
    """The errors on the samples that it was not calibrated on."""
    error: float
    """The largest RMS error of any output or part, on either set of samples, with a margin."""


class Search:
    """Tries quantised files of the `original` model."""

    def __init__(self, original: tw.Model, calibrating: Sequence[Reference], judging: Sequence[Reference]) -> None:
        self._original = original
        self._calibrating = calibrating
        self._judging = judging
        self._meanings = meanings_of(each.outputs for each in (*calibrating, *judging))

    def best_within(self, prepared: onnx.ModelProto, sites: Sequence[Site], max_error: float) -> Trial:
        """The trial that keeps the fewest sites and meets the bound, or else one that quantises only the mildest."""
        plain = calibrate(prepared, sites, [each.sample for each in self._calibrating], self._original.threads)
        if not plain.sites:
            raise InvalidArgumentError("On these samples, the input of every layer holds NaN or infinity.")
        calibrated = plain
        whole = self._trial(plain, 0)
        if whole.error > max_error:
            even = balanced(plain)
            if (trial := self._trial(even, 0, ", with balanced channels")).error < _BALANCING_GAIN * whole.error:
                calibrated = even
                whole = trial
        if whole.error <= max_error or len(calibrated.sites) == 1:
            return whole
        return self._fewest_kept(calibrated._replace(sites=self._worst_first(calibrated)), max_error)

    def _fewest_kept(self, ranked: Calibrated, max_error: float) -> Trial:
        """The error falls as more sites are kept. So their count doubles until it is enough, and is then bisected."""
        most = len(ranked.sites) - 1
        too_few = 0
        count = 1
        while (best := self._trial(ranked, count)).error > max_error:
            if count == most:
                return best
            too_few = count
            count = min(2 * count, most)
        while (middle := (too_few + count) // 2) > too_few:
            trial = self._trial(ranked, middle)
            if trial.error <= max_error:
                best = trial
                count = middle
            else:
                too_few = middle
        return best

    def _trial(self, calibrated: Calibrated, kept: int, remark: str = "") -> Trial:
        """Quantise all but the first `kept` sites."""
        rounded = calibrated.sites[kept:]
        with progress.activity("writing a quantised model"):
            file = quantised(calibrated, rounded)
        candidate = Candidate(tw.load(file, threads=self._original.threads), self._original)
        with progress.bar("Judging", len(self._judging) + len(self._calibrating)) as advance:
            agreement = self._agreement(self._judging, candidate.run, advance)
            # Some kinds of input suffer far more from rounding than others, and may be in either set.
            on_calibrated = self._agreement(self._calibrating, candidate.run, advance)
        error = max(_largest_error(agreement), _largest_error(on_calibrated))
        trial = Trial(file, calibrated.sites[:kept], count_layers(rounded), agreement, error)
        warn(f"Layers in int8: {trial.int8_layers}{remark}. The error is up to {trial.error:.3g}.")
        return trial

    def _worst_first(self, calibrated: Calibrated) -> list[Site]:
        """The sites, by the error that each causes when it alone is quantised."""
        model = SwitchedModel(calibrated, self._original.threads)
        count = min(_RANKING_SAMPLES, len(self._calibrating))
        references = [self._calibrating[number * len(self._calibrating) // count] for number in range(count)]
        with progress.bar("Ranking layers", len(calibrated.sites) * count) as advance:

            def error_of(site: Site) -> float:
                run = partial(model.run, rounded=[site.tensor])
                return _largest_error(self._agreement(references, run, advance))

            return sorted(calibrated.sites, key=error_of, reverse=True)

    def _agreement(
        self, references: Sequence[Reference], run: Callable[[Feeds], Outputs], advance: Callable[[], None]
    ) -> Agreement:
        def pair(reference: Reference) -> Pair:
            outputs = run(reference.sample.feeds)
            advance()
            return Pair(reference.sample.title, reference.outputs, outputs)

        return Agreement(map(pair, references), self._meanings)


def count_layers(sites: Sequence[Site]) -> int:
    return sum(len(site.layers) for site in sites)


def _largest_error(agreement: Agreement) -> float:
    return max((errors.cautious_rms_error for errors in agreement.all_errors()), default=0.0)
