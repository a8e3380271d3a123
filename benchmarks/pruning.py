"""Time pruned networks against the peers and against their dense selves, for the table and plot in docs/pruning.md."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from benchmarks.report import describe_machine, markdown_table, refuse_unknown
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from tilewright.cli.measuring.engines import FULL_PRECISION, start_peers, tilewright_engine
from tilewright.cli.terminal import report_errors, warn
from zoo.suite import MODELS, build

Row = dict[str, Any]
OURS, DENSE = "Tilewright", "Dense weights"
COLOURS = {OURS: "#0b62d6", "ONNX Runtime": "#d95f02", "OpenVINO": "#1b9e77"}
PANEL_WIDTH, PANEL_HEIGHT, LEFT, TOP = 290, 220, 50, 56


def main(
    names: Annotated[list[str] | None, typer.Argument(help="[default: resnet50 and mobilenet_v1]")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    zeros: Annotated[list[float] | None, typer.Option(min=0, max=0.999, help="A share of zeros; repeat it.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 1.0,
    results: Annotated[Path | None, typer.Option(help="A JSON file that collects the rows of several runs.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the rows of the fewest threads in this SVG file.")] = None,
) -> None:
    """Print the table. The exit status is 1 if outputs disagree with a peer's."""
    refuse_unknown(names, MODELS)
    rows = json.loads(results.read_text()) if results and results.exists() else []
    for name in names or ["resnet50", "mobilenet_v1"]:
        for share in zeros or [0, 0.3, 0.5, 0.7, 0.8, 0.9]:
            rows += measure(name, share, threads or [1, 2], seconds)
    latest = {(row["model"], row["threads"], row["zeros"]): row for row in rows}
    rows = [latest[key] for key in sorted(latest)]
    if results:
        results.write_text(json.dumps(rows, indent=1))
    if plot:
        plot.write_text(drawing(rows))
    print("\n\n".join([describe_machine(), rows[0]["versions"], table(rows)]))
    if any(row["difference"] > TOLERANCE for row in rows):
        raise typer.Exit(1)


def measure(name: str, share: float, thread_counts: list[int], seconds: float) -> list[Row]:
    """The same architecture with dense weights takes its turn with the engines."""
    (source, x), (dense_source, _), rows = build(name, share), build(name), []
    for threads in thread_counts:
        warn(f"Timing {name} with {share:.0%} zeros, threads: {threads}")
        ours, dense = (tilewright_engine(tw.load(each, threads=threads), {"x": x}) for each in (source, dense_source))
        peers = [peer for peer in start_peers(source, {"x": x}, threads)[0] if peer.precision == FULL_PRECISION]
        differences = [largest_difference(ours.run(), peer.run()).relative for peer in peers]
        times = time_in_turns([engine.run for engine in (dense, ours, *peers)], seconds)
        rows.append(
            {
                "model": name,
                "threads": threads,
                "zeros": share,
                "seconds": dict(zip([DENSE, OURS, *(peer.name for peer in peers)], times)),
                "difference": max(differences, default=0),
                "versions": ", ".join(f"{engine.name} {engine.version}" for engine in (ours, *peers)),
            }
        )
    return rows


def table(rows: list[Row]) -> str:
    peers, lines = [name for name in rows[0]["seconds"] if name not in (DENSE, OURS)], []
    for row in rows:
        times = row["seconds"]
        ratio = f"{min(times[peer] for peer in peers) / times[OURS]:.2f}" if peers else ""
        milliseconds = [f"{times[engine] * 1e3:.2f}" for engine in (OURS, *peers)]
        gain = f"{times[DENSE] / times[OURS]:.2f}"
        lines.append([row["model"], str(row["threads"]), f"{row['zeros']:.0%}", *milliseconds, ratio, gain])
    header = ["Model", "Threads", "Zeros", *(f"{engine} (ms)" for engine in (OURS, *peers)), "Ratio", "Gain"]
    worst = max(row["difference"] for row in rows)
    return f"{markdown_table(header, lines)}\n\nThe largest relative difference from a peer is {worst:.1e}."


def drawing(rows: list[Row]) -> str:
    """Images a second against the share of zeros, with a panel for each model."""
    threads = min(row["threads"] for row in rows)
    rows = [row for row in rows if row["threads"] == threads]
    models, engines = list(dict.fromkeys(row["model"] for row in rows)), [e for e in COLOURS if e in rows[0]["seconds"]]
    width, height = len(models) * (LEFT + PANEL_WIDTH) + 20, TOP + PANEL_HEIGHT + 44
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for number, engine in enumerate(engines):
        parts.append(f'<circle cx="{LEFT + 120 * number}" cy="14" r="4" fill="{COLOURS[engine]}"/>')
        parts.append(_text(LEFT + 120 * number + 9, 18, engine, "start"))
    for number, model in enumerate(models):
        left = LEFT + number * (LEFT + PANEL_WIDTH)
        parts.append(_text(left, TOP - 12, f"{model}: images a second, threads: {threads}", "start"))
        parts += _panel([row for row in rows if row["model"] == model], engines, left)
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"'
    return "\n".join([f'{head} font-size="12">', *parts, "</svg>\n"])


def _panel(rows: list[Row], engines: list[str], left: int) -> list[str]:
    fastest, bottom = max(1 / row["seconds"][engine] for row in rows for engine in engines), TOP + PANEL_HEIGHT
    step = next(size * 10**power for power in range(9) for size in (1, 2, 5) if 5 * size * 10**power >= fastest)
    parts = [_text(left + PANEL_WIDTH / 2, bottom + 36, "zero weights")]
    for tick in range(6):
        y = bottom - PANEL_HEIGHT * tick / 5
        parts.append(f'<path d="M{left} {y:g}h{PANEL_WIDTH}" stroke="#ddd"/>')
        parts.append(_text(left - 8, y + 4, str(tick * step), "end"))
        parts.append(_text(left + PANEL_WIDTH * tick / 5, bottom + 18, f"{tick / 5:.0%}"))
    for engine in engines:
        points = [
            (round(left + PANEL_WIDTH * row["zeros"]), round(bottom - PANEL_HEIGHT / row["seconds"][engine] / step / 5))
            for row in rows
        ]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{COLOURS[engine]}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{COLOURS[engine]}"/>' for x, y in points]
    return parts


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{words}</text>'


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
