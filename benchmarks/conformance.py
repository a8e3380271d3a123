"""Check tw.conv against torch's float64 on oneDNN's lists of problems, and print the worst errors.

Every problem under 1 GFLOP runs with `auto`. A seeded sample of each list also runs with every algorithm that applies,
both unchecked and checked; its larger problems get a smaller image, unless `--whole` is given. It can be split:

    python -m benchmarks.conformance --part 1 --parts 40 --log runs.jsonl    # and so on, up to --part 40
    python -m benchmarks.conformance --parts 0 --log runs.jsonl              # only prints what the log holds
"""

import json
import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import typer

import tilewright as tw
from benchmarks.report import describe_machine, markdown_table
from tilewright.cli.terminal import report_errors
from tilewright.convolution.selector import ALGORITHMS
from zoo.conv_shapes import FOLDER, ConvShape, read_shapes

MOST_BATCH = 2
MOST_FLOPS = 10**9
# torch's float64 makes the whole patch matrix, so it gets the output in slabs whose matrices are about this large.
_SLAB_BYTES = 64 << 20


class Job(NamedTuple):
    source: str
    shape: ConvShape
    is_sampled: bool


class Outcome(NamedTuple):
    source: str
    problem: str
    algorithm: str
    checked: bool
    error: float | None
    """As a share of the largest expected value. None if the algorithm does not apply, and infinite if it fails."""
    message: str = ""

    @property
    def failed(self) -> bool:
        return self.error is not None and not self.error <= tolerance(self.algorithm)


def tolerance(algorithm: str) -> float:
    return 1e-4 if algorithm in ("winograd6", "fft") else 2e-5


def list_jobs(folder: Path, sample: int, whole: bool = False) -> list[Job]:
    """The distinct problems of each list that are small, or that are among its `sample`."""
    jobs = []
    for path in sorted(folder.glob("shapes_*")):
        capped = (replace(shape, batch=min(shape.batch, MOST_BATCH)) for shape in read_shapes(path.name, folder))
        shapes = list(dict.fromkeys(capped))
        chosen = set(random.Random(path.name).sample(shapes, min(sample, len(shapes))))
        jobs += [Job(path.name, each, each in chosen) for each in shapes if each in chosen or each.flops < MOST_FLOPS]
    return jobs if whole else [job._replace(shape=shrunk(job.shape, MOST_FLOPS)) for job in jobs]


def shrunk(shape: ConvShape, most_flops: int) -> ConvShape:
    """The same layer on a smaller image. The sums keep their length, which is what the rounding error depends on."""
    while shape.flops >= most_flops:
        spare = [
            min(outputs // 2, (n - 1) // step) for outputs, n, step in zip(shape.out_size, shape.size, shape.strides)
        ]
        if not any(spare):
            break
        cut = [count * (axis == spare.index(max(spare))) for axis, count in enumerate(spare)]
        size = tuple(n - count * step for n, count, step in zip(shape.size, cut, shape.strides))
        shape = replace(shape, size=size, out_size=tuple(n - count for n, count in zip(shape.out_size, cut)))
    return shape


def run_job(job: Job, threads: int = 1) -> Iterator[Outcome]:
    shape, generator = job.shape, np.random.default_rng(0)
    sizes = (shape.input_shape, shape.weight_shape, (shape.out_channels,))
    x, weight, bias = (generator.standard_normal(size, np.float32) for size in sizes)
    expected = oracle(shape, x, weight, bias)
    scale, problem = np.abs(expected).max(), f"{shape} padding {shape.pads_begin} {shape.pads_end}"
    for algorithm in ("auto", *ALGORITHMS) if job.is_sampled else ("auto",):
        for checked in (False, True) if job.is_sampled else (False,):
            error, message = None, ""
            try:
                with patch.dict(os.environ, TILEWRIGHT_CHECK=str(int(checked))):
                    actual = tw.conv(x, weight, bias, algorithm=algorithm, threads=threads, **shape.keywords())
                error = float(np.abs(actual - expected).max() / scale) if actual.shape == expected.shape else math.inf
            except tw.Error as failure:
                may_refuse = isinstance(failure, tw.UnsupportedError) and algorithm not in ("auto", "direct", "im2col")
                error, message = (None, "") if may_refuse else (math.inf, str(failure))
            yield Outcome(job.source, problem, algorithm, checked, error, message)


def oracle(shape: ConvShape, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[shape.rank - 1]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(shape.pads_begin, shape.pads_end)])
    parameters = [torch.from_numpy(array).double() for array in (weight, bias)]
    row_bytes = 8 * shape.batch * shape.channels * math.prod(shape.taps) * math.prod(shape.out_size[1:])
    rows, span = max(1, _SLAB_BYTES // row_bytes), (shape.taps[0] - 1) * shape.dilations[0] + 1
    slabs = []
    for first in range(0, shape.out_size[0], rows):
        slab = padded[:, :, first * shape.strides[0] : (first + rows - 1) * shape.strides[0] + span]
        result = convolve(torch.from_numpy(slab).double(), *parameters, shape.strides, 0, shape.dilations, shape.groups)
        slabs.append(result.numpy())
    return np.concatenate(slabs, axis=2)


def report(outcomes: Sequence[Outcome]) -> Iterable[str]:
    """The table of algorithms, and then a line for each failure."""
    rows = []
    for algorithm in dict.fromkeys(outcome.algorithm for outcome in outcomes):
        tried = [outcome for outcome in outcomes if outcome.algorithm == algorithm]
        ran = [outcome for outcome in tried if outcome.error is not None]
        checked = sum(outcome.checked for outcome in ran)
        counts = (len(ran) - checked, checked, len(tried) - len(ran), sum(outcome.failed for outcome in ran))
        worst = max(ran, key=lambda outcome: (outcome.failed, outcome.error), default=None)
        rows.append([algorithm, *map(str, counts), *([f"{worst.error:.1e}", worst.problem] if worst else ["", ""])])
    yield markdown_table(["Algorithm", "Runs", "Checked runs", "Refused", "Failed", "Worst error", "Where"], rows)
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
    log: Annotated[Path | None, typer.Option(help="A file that collects the outcomes of the parts.")] = None,
    folder: Annotated[Path, typer.Option(exists=True, file_okay=False, help="Where the lists are.")] = FOLDER,
) -> None:
    """Print the table, for all that the log holds. The exit status is 1 if any error is above its tolerance."""
    if 0 < parts < part:
        raise typer.BadParameter(f"--part is {part}, but there are only {parts} parts.")
    torch.set_num_threads(threads)
    jobs = list_jobs(folder, sample, whole)
    too_large = {job: None for job in jobs if 4 * math.prod(job.shape.input_shape) > gigabytes * 1e9}
    jobs = [job for job in jobs if job not in too_large][part - 1 :: parts] if parts else []
    outcomes = [outcome for job in jobs for outcome in run_job(job, threads)]
    if log:
        with log.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(outcome) + "\n" for outcome in outcomes)
        outcomes = [Outcome(*json.loads(line)) for line in log.read_text(encoding="utf-8").splitlines()]
    left_out = (f"{job.source}: {job.shape}: left out, for its size" for job in too_large)
    print(describe_machine(), "", *report(outcomes), *left_out, sep="\n")
    if any(outcome.failed for outcome in outcomes):
        raise typer.Exit(1)


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
