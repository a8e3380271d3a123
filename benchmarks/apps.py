"""Time four unmodified programs on ONNX Runtime and on Tilewright, and the OCR recogniser on widths new to it."""

import math
import mmap
import random
import statistics
import time
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from tilewright.cli.measuring.accuracy import TOLERANCE, Verdict
from tilewright.cli.terminal import warn
from zoo.outcomes import difference, verdict_on
from zoo.programs import PROGRAMS, Outcome, page_pixels, run_program
from zoo.shipped import MissingModelError, model_path
from zoo.tables import Table

PARTS = (*PROGRAMS, "widths")
# rapidocr pads a shorter line to this width.
NARROWEST = 320
WARM_UP_WIDTHS = 10


def time_program(name: str, items: int, rounds: int) -> tuple[list[str], float, Verdict | None]:
    """A program's row of the table, how far its results differ, and float64's verdict if they are over the tolerance.

    Each round is a new process, to which every size is new.
    """
    warn(f"Filling the kernel cache for {name}")
    run_program(name, items, on_tilewright=True)
    ours = list[Outcome]()
    theirs = list[Outcome]()
    for _ in range(rounds):
        warn(f"Timing {name}")
        theirs.append(run_program(name, items, on_tilewright=False))
        ours.append(run_program(name, items, on_tilewright=True))
    if (ours[0].engines, theirs[0].engines) != ({"tilewright"}, {"onnxruntime"}):
        raise SystemExit(f"{name} ran on {ours[0].engines} and {theirs[0].engines}, not once on each engine.")
    work = [statistics.median(outcome.seconds for outcome in side) for side in (ours, theirs)]
    first = [statistics.median(outcome.first_seconds for outcome in side) for side in (ours, theirs)]
    gap = difference(ours[0].results, theirs[0].results)
    times = [*(f"{seconds / items * 1e3:.2f}" for seconds in work), f"{work[1] / work[0]:.2f}"]
    verdict = verdict_on(name, ours[0].results, theirs[0].results) if TOLERANCE < gap < math.inf else None
    return [name, str(items), *times, *(f"{seconds:.2f}" for seconds in first), f"{gap:.1e}"], gap, verdict


def time_widths(count: int, batch: int, threads: int | None) -> str:
    """Run the recogniser twice on each of `count` widths, in a shuffled order."""
    warn(f"Timing the recogniser on {count} widths")
    model = tw.load(model_path("ocr_recogniser"), threads=threads)
    widths = list(range(NARROWEST, NARROWEST + max(count, 1000) + WARM_UP_WIDTHS))
    # The widest comes first, because the arena must grow to fit it, and that is no leak.
    widest = widths.pop()
    random.Random(0).shuffle(widths)
    pixels = page_pixels((batch, 3, 48, widest))
    for width in (widest, *(widths.pop() for _ in range(WARM_UP_WIDTHS - 1))):
        model(pixels[..., :width].copy())
    rows = [["0", "", "", "", f"{_resident_megabytes():.0f}"]]
    unseen = list[float]()
    repeated = list[float]()
    for done, width in enumerate(widths[:count], 1):
        x = pixels[..., :width].copy()
        for times in (unseen, repeated):
            started = time.perf_counter()
            model(x)
            times.append(time.perf_counter() - started)
        if done == count or done % math.ceil(count / 5) == 0:
            means = [f"{statistics.fmean(times) * 1e3:.2f}" for times in (unseen, repeated)]
            rows.append([str(done), *means, f"{sum(unseen) / sum(repeated) - 1:.1%}", f"{_resident_megabytes():.0f}"])
    table = Table(["Widths so far", "Unseen (ms)", "Repeated (ms)", "Extra cost", "Resident (MB)"], rows)
    return f"The recogniser at batch {batch}, threads: {model.threads}\n\n{table}"


def _resident_megabytes() -> float:
    statm = Path("/proc/self/statm")
    return int(statm.read_text().split()[1]) * mmap.PAGESIZE / 1e6 if statm.exists() else math.nan


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(PARTS)}.  [default: all]")] = None,
    items: Annotated[int, typer.Option(min=1, help="Pages, files, recordings or sentences for each program.")] = 20,
    rounds: Annotated[int, typer.Option(min=1, help="Processes for each program and engine.")] = 3,
    widths: Annotated[int, typer.Option(min=1, help="How many widths the recogniser gets.")] = 1000,
    batch: Annotated[int, typer.Option(min=1, help="Lines in each of its calls.")] = 1,
    threads: Annotated[int | None, typer.Option(min=1, help="For the widths. The programs choose their own.")] = None,
) -> Report:
    """Print the tables. The exit status is 1 if results break the accuracy promise, or a part cannot run."""
    refuse_unknown(parts, PARTS)
    rows = []
    tables = []
    problems = []
    for part in parts or PARTS:
        try:
            if part == "widths":
                tables.append(time_widths(widths, batch, threads))
                continue
            row, gap, verdict = time_program(part, items, rounds)
            rows.append(row)
            if verdict:
                tables.append(f"{part}: {verdict.describe('ONNX Runtime')}")
            if gap > TOLERANCE and not (verdict and verdict.is_acceptable):
                problems.append(f"{part}'s results differ from those on ONNX Runtime by over {TOLERANCE:.0e}.")
        except MissingModelError as error:
            problems.append(f"{part} does not run: {error}")
    if rows:
        times = ["Tilewright (ms an item)", "ONNX Runtime (ms an item)", "Ratio"]
        firsts = ["Tilewright's first result (s)", "ONNX Runtime's (s)"]
        tables.insert(0, Table(["Program", "Items", *times, *firsts, "Difference"], rows, "apps"))
    yield from tables
    yield from problems
    if problems:
        raise typer.Exit(1)


if __name__ == "__main__":
    run(main)
