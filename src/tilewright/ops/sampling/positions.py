"""The table of a resized axis: made in advance for fixed sizes, and else by a kernel in each run."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilewright.jit import FLOAT64
from tilewright.kernels.elementwise.vector_math import NumpyMath
from tilewright.kernels.sampling.positions import Filter, Sampler, resized_positions
from tilewright.routines.resample import Table, Taps, check_table
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div

# Each entry of a table takes two divisions, in vectors of float64.
_ENTRY_CYCLES = 8


class Stretch(NamedTuple):
    """One axis going from `size` to `out_size`. Its scale is `over / under`, which keeps a ratio of sizes exact."""

    size: int
    out_size: int
    over: float
    under: int = 1
    crop: tuple[float, float] = (0, 1)
    """The part of the input that tf_crop_and_resize reads, as fractions."""

    @property
    def is_identity(self) -> bool:
        return self.over == self.under and self.size == self.out_size and self.crop == (0, 1)

    def pinned(self) -> "Stretch":
        """The same in plain numbers."""
        return Stretch(int(self.size), int(self.out_size), float(self.over), int(self.under), self.crop)


def applied_scale(how: Filter, stretch: Stretch) -> Fraction:
    """The stretch's scale, as the filter rounds it."""
    sampler = _sampler(how, stretch)
    return Fraction(float(sampler.over)) / Fraction(float(sampler.under))


def coordinates(how: Filter, stretch: Stretch) -> np.ndarray:
    """Where in the input each output position lies."""
    places: np.ndarray = _sampler(how, stretch).coordinates(np.arange(stretch.out_size, dtype=FLOAT64))
    return places


@lru_cache(maxsize=32)
def taps(how: Filter, stretch: Stretch) -> Taps:
    """The table of an axis whose sizes are fixed."""
    reach = _tap_count(how, stretch) // 2
    sampler = _sampler(how, stretch)
    x = coordinates(how, stretch)
    if how.mode == "nearest":
        return Taps(sampler.nearest(x)[None])
    positions, weights = sampler.tap(x, np.arange(1 - reach, 1 + reach)[:, None])
    return Taps(positions, sampler.normalised(weights, weights.sum(0)))


def computed_table(planner: Planner, how: Filter, stretch: Stretch, over: Array, dtype: np.dtype) -> Table:
    """A table that each run makes. The scalar `over` stands for the stretch's, and the weights have `dtype`."""
    count = _tap_count(how, stretch)
    table = Table.empty(planner, count, stretch.out_size, dtype)
    weights = {} if table.weights is None else {"weights": table.weights}
    each = planner.share(stretch.out_size, _ENTRY_CYCLES * count)
    planner.call(
        planner.kernel(resized_positions, how, over.dtype, dtype if weights else None),
        ceil_div(stretch.out_size, each),
        positions=table.positions,
        size=stretch.size,
        over=over,
        under=stretch.under,
        each=each,
        **weights,
    )
    return table


def _tap_count(how: Filter, stretch: Stretch) -> int:
    """How many inputs one result reads. A table that would be too long is refused."""
    if how.mode == "nearest":
        check_table(stretch.size, stretch.out_size)
        return 1
    reach = how.radius / min(stretch.over / stretch.under, 1) if how.antialias else how.radius
    count = 2 * math.ceil(reach)
    check_table(stretch.size, stretch.out_size, count)
    return count


def _sampler(how: Filter, stretch: Stretch) -> Sampler:
    return Sampler(NumpyMath(), how, [np.float64(number) for number in stretch[:4]], stretch.crop)
