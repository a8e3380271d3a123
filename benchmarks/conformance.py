"""Check tw.conv against torch's float64 on oneDNN's lists of problems, and print the worst errors.

Every problem under 1 GFLOP runs with `auto`. A seeded sample of each list also runs with every algorithm that applies,
both unchecked and checked; its larger problems get a smaller image, unless `--whole` is given. It can be split:

    python -m benchmarks.conformance --part 1 --parts 40 --log runs.jsonl    # and so on, up to --part 40
    python -m benchmarks.conformance --parts 0 --log runs.jsonl              # only prints what the log holds
"""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.report import Report, run
from zoo.conformance import Outcome, list_jobs, run_job
from zoo.conv_shapes import FOLDER
from zoo.tables import Table


def report(outcomes: Sequence[Outcome]) -> Iterator[str | Table]:
    """The table of algorithms, and then a line for each failure."""
    rows = []
    for algorithm in dict.fromkeys(outcome.algorithm for outcome in outcomes):
        tried = [outcome for outcome in outcomes if outcome.algorithm == algorithm]
        ran = [outcome for outcome in tried if outcome.error is not None]
        checked = sum(outcome.checked for outcome in ran)
        counts = (len(ran) - checked, checked, len(tried) - len(ran), sum(outcome.failed for outcome in ran))
        worst = max(ran, key=lambda outcome: (outcome.failed, outcome.error), default=None)
        rows.append([algorithm, *map(str, counts), *([f"{worst.error:.1e}", worst.problem] if worst else ["", ""])])
    yield Table(["Algorithm", "Runs", "Checked runs", "Refused", "Failed", "Worst error", "Where"], rows)
    for each in outcomes:
        if each.failed:
            mode = " (checked)" if each.checked else ""
            yield f"{each.source}: {each.problem}: {each.algorithm}{mode}: {each.message or f'{each.error:.1e}'}"


def main(
    part: Annotated[int, typer.Option(min=1, help="Which of the parts to run.")] = 1,
    parts: Annotated[int, typer.Option(min=0, help="How many parts there are. With 0, nothing runs.")] = 1,
    sample: Annotated[int, typer.Option(min=0, help="The problems of each list that get every algorithm.")] = 20,
    whole: Annotated[bool, typer.Option(help="Keep the sample's images whole: 4 TFLOP for each algorithm.")] = False,
    gigabytes: Annotated[float, typer.Option(min=0, help="Leave out, and list, problems with a larger input.")] = 1,
    threads: Annotated[int, typer.Option(min=1, help="For Tilewright and for torch.")] = 1,
    gradients: Annotated[bool, typer.Option("--gradients", help="Check tw.conv_grad, and not tw.conv.")] = False,
    log: Annotated[Path | None, typer.Option(help="A file that collects the outcomes of the parts.")] = None,
    folder: Annotated[Path, typer.Option(exists=True, file_okay=False, help="Where the lists are.")] = FOLDER,
) -> Report:
    """Print the table, for all that the log holds. The exit status is 1 if any error is above its tolerance."""
    if 0 < parts < part:
        raise typer.BadParameter(f"--part is {part}, but there are only {parts} parts.")
    torch.set_num_threads(threads)
    jobs = list_jobs(folder, sample, whole)
    too_large = {job: None for job in jobs if 4 * math.prod(job.shape.input_shape) > gigabytes * 1e9}
    jobs = [job for job in jobs if job not in too_large][part - 1 :: parts] if parts else []
    outcomes = [outcome for job in jobs for outcome in run_job(job, threads, gradients)]
    if log:
        with log.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(outcome) + "\n" for outcome in outcomes)
        outcomes = [Outcome(*json.loads(line)) for line in log.read_text(encoding="utf-8").splitlines()]
    left_out = (f"{job.source}: {job.shape}: left out, for its size" for job in too_large)
    yield from report(outcomes)
    yield from left_out
    if any(outcome.failed for outcome in outcomes):
        raise typer.Exit(1)


if __name__ == "__main__":
    run(main)
