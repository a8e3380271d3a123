"""The report's tables: time by algorithm, the slowest steps, and every step."""

from tilewright.cli.report.markup import Markup, tag
from tilewright.cli.report.profile import Profile, Row
from tilewright.profiling.explanation import by_algorithm
from tilewright.profiling.names import op_names, reason_for

_SLOWEST = 8


def algorithms(profile: Profile) -> Markup:
    lines = []
    for algorithm in by_algorithm([row.step for row in profile.rows]):
        rows = [row for row in profile.rows if row.algorithm == algorithm]
        seconds = sum(row.step.seconds for row in rows)
        share = sum(row.share for row in rows)
        lines.append(tag("tr", _algorithm(rows[0]), _numbers(str(len(rows)), f"{seconds * 1e3:.3f}", f"{share:.1%}")))
    return tag("table", _header("algorithm", ">steps", ">ms", ">time"), lines)


def slowest(profile: Profile) -> Markup:
    lines = (
        tag("tr", _number(row), _ops(row), _shape(row), _algorithm(row), _timing(profile, row))
        for row in sorted(profile.rows, key=lambda row: -row.share)[:_SLOWEST]
    )
    return tag("table", _header(">step", "slowest", "output", "algorithm", *_TIMING), lines)


def steps(profile: Profile) -> Markup:
    longest = max(row.share for row in profile.rows) or 1
    lines = []
    for row in profile.rows:
        name = tag("td", tag("div", tag("bdi", row.step.name), class_="name"), title=row.step.name)
        bar = tag("td", tag("div", class_="bar", style=f"width:{row.share / longest:.1%};background:{row.colour}"))
        cells = [_number(row), _ops(row), name, _shape(row), _algorithm(row, _why(row)), bar, *_timing(profile, row)]
        moved = _numbers(f"{row.step.bytes_moved / 1e6:.2f}" if row.step.bytes_moved else "")
        lines.append(tag("tr", cells, moved, id=row.link.removeprefix("#")))
    return tag("table", _header(">step", "fused ops", "name", "output", "algorithm", "", *_TIMING, ">MB"), lines)


_TIMING = (">ms", ">time", ">of peak", ">of memory")


def _timing(profile: Profile, row: Row) -> list[Markup]:
    shares = (row.flop_rate / profile.peak_flops, row.byte_rate / profile.bandwidth)
    return _numbers(f"{row.step.seconds * 1e3:.3f}", f"{row.share:.1%}", *(f"{x:.0%}" if x else "" for x in shares))


def _header(*titles: str) -> Markup:
    """A table's header row. A title that starts with ">" heads a column of numbers."""
    return tag("tr", (tag("th", x[1:], class_="number") if x.startswith(">") else tag("th", x) for x in titles))


def _numbers(*texts: str) -> list[Markup]:
    return [tag("td", text, class_="number") for text in texts]


def _number(row: Row) -> Markup:
    return tag("td", tag("a", str(row.number), href=row.link), class_="number")


def _ops(row: Row) -> Markup:
    names = op_names(row.step)
    return tag("td", tag("div", (tag("span", name) for name in names), class_="ops"), title=" + ".join(names))


def _shape(row: Row) -> Markup:
    return tag("td", "×".join(map(str, row.step.shape)))


def _algorithm(row: Row, note: str = "") -> Markup:
    return tag("td", tag("span", class_="key", style=f"background:{row.colour}"), row.algorithm, title=note)


def _why(row: Row) -> str:
    step = row.step
    lines = [reason_for(step)]
    if step.skipped:
        lines.append(f"{step.skipped:.0%} of its products were skipped: their inputs were zero")
    if step.zeros:
        lines.append(f"{step.zeros:.1%} of its weights are zero: {step.gain:.2f}x")
    return "\n".join(lines)
