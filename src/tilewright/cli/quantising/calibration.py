"""Finds the range of values that each site's 256 levels should cover."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

import tilewright as tw
from tilewright.cli.files.samples import Sample
from tilewright.cli.quantising.sites import Site
from tilewright.support import progress

STEPS = 255
"""The steps between the lowest level and the highest."""


class Range(NamedTuple):
    """The least and the greatest value of each channel. They always hold 0, so that padding is exact."""

    lows: np.ndarray
    highs: np.ndarray

    @property
    def low(self) -> float:
        return float(self.lows.min())

    @property
    def high(self) -> float:
        return float(self.highs.max())


class Calibrated(NamedTuple):
    """A float model that is ready to be quantised."""

    model: onnx.ModelProto
    sites: Sequence[Site]
    ranges: dict[str, Range]
    """The sites' ranges, by their tensors' names."""


def calibrate(model: onnx.ModelProto, sites: Sequence[Site], samples: Sequence[Sample], threads: int) -> Calibrated:
    """The ranges hold every value that was seen. A site with a value that is not finite is left out."""
    probe = tw.load(model.SerializeToString(), threads=threads, outputs=[site.tensor for site in sites])
    ranges: dict[str, Range] = {}
    with progress.bar("Calibrating", len(samples)) as advance:
        for sample in samples:
            tensors = probe.run(sample.feeds)
            for site in sites:
                x = np.moveaxis(tensors[site.tensor], site.channel_axis, 0)
                others = tuple(range(1, x.ndim))
                seen = Range(x.min(others, initial=0), x.max(others, initial=0))
                known = ranges.get(site.tensor, seen)
                ranges[site.tensor] = Range(np.minimum(known.lows, seen.lows), np.maximum(known.highs, seen.highs))
            advance()
    return Calibrated(model, [site for site in sites if np.isfinite(ranges[site.tensor]).all()], ranges)
