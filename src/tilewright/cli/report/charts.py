"""The report's two charts, in SVG: time by step, and the roofline."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.cli.report.markup import Markup, tag
from tilewright.cli.report.profile import Profile, Row

_WIDTH = 1200
_LEFT = 64
_RIGHT = 1180
_TOP = 12
_BELOW = 44
_TIMES_BOTTOM = 210
_ROOFLINE_BOTTOM = 400
_WIDEST_BAR = 40


class Axis(NamedTuple):
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    title: str
    low: float
    high: float
    start: float
    end: float
    is_logarithmic: bool = False

    def at(self, value: float) -> float:
        low, high, value = map(math.log if self.is_logarithmic else float, (self.low, self.high, value))
        return self.start + (value - low) / (high - low) * (self.end - self.start)

    def ticks(self, least_gap: float = 0) -> list[float]:
        """Round values, few enough to label."""
        if self.is_logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            values = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if len(powers) < 6 else (1,))]
        else:
            rough = max(least_gap, (self.high - self.low) * 36 / min(abs(self.end - self.start), 500))
            power = 10.0 ** math.floor(math.log10(rough))
            gap = next(digit * power for digit in (1, 2, 5, 10) if digit * power >= rough)
            values = [count * gap for count in range(int(self.high / gap) + 1)]
        return [value for value in values if self.low <= value <= self.high]


def times(profile: Profile) -> Markup:
    """A bar for each step, in running order."""
    rows = profile.rows
    x = Axis("step", 0.5, len(rows) + 0.5, _LEFT, min(_RIGHT, _LEFT + len(rows) * _WIDEST_BAR))
    y = Axis("ms", 0, 1.05e3 * max(row.step.seconds for row in rows) or 1, _TIMES_BOTTOM, _TOP)
    width = 0.85 * (x.at(2) - x.at(1))
    bars = []
    for row in rows:
        left = x.at(row.number) - width / 2
        top = y.at(row.step.seconds * 1e3)
        bars.append(_linked(row, tag("rect", x=left, y=top, width=width, height=y.start - top, fill=row.colour)))
    return _chart("The time of each step", x, y, bars)


def roofline(profile: Profile) -> Markup:
    """A dot for each step that multiplies, under the two limits of the machine."""
    peak = profile.peak_flops / 1e9
    bandwidth = profile.bandwidth / 1e9
    # The small dots come last, so that they lie on top.
    rows = sorted((row for row in profile.rows if row.flop_rate and row.byte_rate), key=lambda row: -row.share)
    ridge = peak / bandwidth
    intensities = [row.flop_rate / row.byte_rate for row in rows]
    rates = [row.flop_rate / 1e9 for row in rows]
    low = min([ridge / 4, *intensities]) / 1.5
    high = max([ridge * 4, *intensities]) * 1.5
    x = Axis("operations for each byte moved", low, high, _LEFT, _RIGHT, True)
    y = Axis("GFLOP/s", min([low * bandwidth, *rates]) / 1.3, max([peak, *rates]) * 1.5, _ROOFLINE_BOTTOM, _TOP, True)
    left = x.start
    bottom = y.at(low * bandwidth)
    corner = x.at(ridge)
    top = y.at(peak)
    slope = math.degrees(math.atan2(top - bottom, corner - left))
    along_slope = f"translate({(left + corner) / 2:.1f} {(bottom + top) / 2:.1f}) rotate({slope:.1f})"
    marks = [tag("path", class_="roof", d=f"M{left} {bottom:.1f}L{corner:.1f} {top:.1f}H{x.end}")]
    for row, intensity, rate in zip(rows, intensities, rates):
        radius = 3 + 9 * math.sqrt(row.share / max(rows[0].share, 0.05))
        marks.append(_linked(row, tag("circle", cx=x.at(intensity), cy=y.at(rate), r=radius, fill=row.colour)))
    marks += [
        tag("text", f"memory, {bandwidth:.1f} GB/s", class_="limit", y=-8, transform=along_slope, text_anchor="middle"),
        tag("text", f"FMA peak, {peak:.0f} GFLOP/s", class_="limit", x=corner, y=top - 8),
    ]
    return _chart("Each step's speed against its arithmetic intensity", x, y, marks)


def _linked(row: Row, mark: Markup) -> Markup:
    return tag("a", tag("title", row.summary), mark, href=row.link)


def _chart(description: str, x: Axis, y: Axis, marks: list[Markup]) -> Markup:
    box = f"0 0 {_WIDTH} {y.start + _BELOW}"
    return tag("svg", _frame(x, y), marks, class_="chart", viewBox=box, aria_label=description)


def _frame(x: Axis, y: Axis) -> Iterator[Markup]:
    for value in y.ticks():
        yield tag("line", x1=x.start, x2=x.end, y1=y.at(value), y2=y.at(value))
        yield tag("text", f"{value:g}", x=x.start - 8, y=y.at(value) + 4, text_anchor="end")
    for value in x.ticks(least_gap=1):
        yield tag("line", x1=x.at(value), x2=x.at(value), y1=y.end if x.is_logarithmic else y.start, y2=y.start + 4)
        yield tag("text", f"{value:g}", x=x.at(value), y=y.start + 18, text_anchor="middle")
    yield tag("text", x.title, x=(x.start + x.end) / 2, y=y.start + 38, text_anchor="middle")
    yield tag("text", y.title, transform=f"translate(12 {(y.start + y.end) / 2}) rotate(-90)", text_anchor="middle")
