"""Puts the charts and tables together as one page, which needs no network and no scripts."""

from collections.abc import Iterator
from importlib.resources import files

from tilewright.cli.report import charts, flow, tables
from tilewright.cli.report.markup import Markup, tag
from tilewright.cli.report.profile import Profile

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_TIMES = "Medians of several runs. Point at a bar or a dot for its step, and click to find that in the graph."
_ROOFLINE = (
    "Each dot is a step that multiplies, sized by its time. Both limits were measured on this machine. Operations are "
    "counted by the op's definition, so Winograd and skipped zeros can pass the peak. Bytes are those of the step's "
    "inputs, outputs and packed weights, so data that stays in the cache can pass the memory's limit."
)
_GRAPH = (
    "One row for each step, in running order. The ops in a row are fused, and a line leads down to each step that "
    "reads its result. Views, such as Reshape and most Concats, take no step. A hollow dot changes the layout for the "
    "step below it. Point at an algorithm for the reason behind it."
)


def render(profile: Profile, title: str, subtitle: str) -> str:
    style = f":root {{ --row: {flow.ROW_HEIGHT}px; }}\n" + files(__package__).joinpath("page.css").read_text("utf-8")
    head = tag("head", _HEAD, tag("title", f"{title} on Tilewright"), tag("style", Markup(style)))
    sections = _sections(profile) if profile.rows else [tag("p", "This run has no steps.")]
    body = tag("body", tag("h1", title), tag("p", subtitle), _totals(profile), sections)
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _totals(profile: Profile) -> Markup:
    steps = [row.step for row in profile.rows]
    figures = {
        "Time": f"{profile.seconds * 1e3:.3f} ms",
        "Steps": str(len(steps)),
        "Ops in them": str(sum(len(step.onnx_types or step.ops) for step in steps)),
        "Arithmetic": f"{sum(step.flops for step in steps) / 1e9:.2f} GFLOP",
        "Moved": f"{sum(step.bytes_moved for step in steps) / 1e6:.1f} MB",
        "FMA peak": f"{profile.peak_flops / 1e9:.0f} GFLOP/s",
        "Memory bandwidth": f"{profile.bandwidth / 1e9:.1f} GB/s",
    }
    return tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def _sections(profile: Profile) -> Iterator[Markup]:
    summaries = tag("div", tables.algorithms(profile), tables.slowest(profile), class_="tables")
    yield _section("Time by step", _TIMES, charts.times(profile), summaries)
    yield _section("Roofline", _ROOFLINE, charts.roofline(profile))
    yield _section("Graph", _GRAPH, tag("div", flow.drawing(profile.rows), tables.steps(profile), class_="graph"))


def _section(title: str, note: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), tag("p", note), content)
