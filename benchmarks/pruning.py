"""Time pruned networks against the peers and against their dense selves."""

from typing import Annotated, Any

import typer

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import time_in_turns
from tilewright.cli.measuring.engines import FULL_PRECISION, start_peers, tilewright_engine
from tilewright.cli.terminal import warn
from zoo.suite import MODELS, build
from zoo.tables import Table

Row = dict[str, Any]
OURS = "Tilewright"
DENSE = "Dense weights"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="[default: resnet50 and mobilenet_v1]")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    zeros: Annotated[list[float] | None, typer.Option(min=0, max=0.999, help="A share of zeros; repeat it.")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 1.0,
) -> Report:
    """Print the table. The exit status is 1 if outputs disagree with a peer's."""
    refuse_unknown(names, MODELS)
    rows = []
    for name in names or ["resnet50", "mobilenet_v1"]:
        for share in zeros or [0, 0.3, 0.5, 0.7, 0.8, 0.9]:
            rows += measure(name, share, threads or [1, 2], seconds)
    rows.sort(key=lambda row: (row["model"], row["threads"], row["zeros"]))
    yield table(rows)
    worst = max(row["difference"] for row in rows)
    yield f"The largest relative difference from a peer is {worst:.1e}."
    if worst > TOLERANCE:
        raise typer.Exit(1)


def measure(name: str, share: float, thread_counts: list[int], seconds: float) -> list[Row]:
    """The same architecture with dense weights takes its turn with the engines."""
    (source, x) = build(name, share)
    (dense_source, _) = build(name)
    rows = []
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
            }
        )
    return rows


def table(rows: list[Row]) -> Table:
    peers = [name for name in rows[0]["seconds"] if name not in (DENSE, OURS)]
    lines = []
    for row in rows:
        times = row["seconds"]
        ratio = f"{min(times[peer] for peer in peers) / times[OURS]:.2f}" if peers else ""
        milliseconds = [f"{times[engine] * 1e3:.2f}" for engine in (OURS, *peers)]
        gain = f"{times[DENSE] / times[OURS]:.2f}"
        lines.append([row["model"], str(row["threads"]), f"{row['zeros']:.0%}", *milliseconds, ratio, gain])
    header = ["Model", "Threads", "Zeros", *(f"{engine} (ms)" for engine in (OURS, *peers)), "Ratio", "Gain"]
    return Table(header, lines, "pruning")


if __name__ == "__main__":
    run(main)
