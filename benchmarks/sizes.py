"""Time models on input sizes that they have not seen, and against their own plans for one fixed size."""

import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import onnx
import typer

import tilewright as tw
from benchmarks.report import Report, refuse_unknown, run
from examples.timm_resnet import DownloadError, download
from tilewright.cli.measuring.accuracy import TOLERANCE, largest_difference
from tilewright.cli.measuring.comparison import PAUSE_SECONDS
from tilewright.cli.terminal import warn
from zoo import suite
from zoo.shipped import MissingModelError, model_path
from zoo.tables import Table

SIZES = 30
"""How many sizes count as the first. As many again follow, and each of those is set against its repetition."""
# A size is repeated after this many others, so that the repetition does not find its data in the CPU's cache.
_LAG = 3
_FIXED_SIZES = 8
_FIXED_RUNS = 7

Shape = tuple[int, ...]
Feeds = dict[str, np.ndarray]


class Workload(NamedTuple):
    source: Callable[[], bytes]
    shapes: Sequence[Shape]
    """The shapes to draw from. In one call, all inputs have the same shape."""


def _with_shape(source: bytes, shape: Sequence[int | str]) -> bytes:
    """The model with this shape stated for every input. A name leaves a size open."""
    model = onnx.load_from_string(source)
    for value in model.graph.input:
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    return model.SerializeToString()


WORKLOADS = {
    "ocr_recogniser": Workload(
        lambda: model_path("ocr_recogniser").read_bytes(), [(1, 3, 48, width) for width in range(64, 1025)]
    ),
    "minilm": Workload(
        lambda: download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx").read_bytes(),
        [(1, tokens) for tokens in range(8, 129)],
    ),
    "csp": Workload(
        lambda: _with_shape(suite.build("csp", width=0.5)[0], (1, 3, "height", "width")),
        [(1, 3, *size) for size in itertools.product(range(160, 641, 32), repeat=2)],
    ),
}


class Round(NamedTuple):
    """Seconds, each pair with ours first and then ONNX Runtime's."""

    loading: tuple[float, float]
    first: tuple[float, float]
    later: tuple[float, float]
    repeated: float
    difference: float


def _feeds(model: tw.Model, shape: Shape) -> Feeds:
    generator = np.random.default_rng(shape)
    feeds = {}
    for port in model.inputs:
        if port.dtype == np.float32:
            feeds[port.name] = generator.random(shape, np.float32)
        else:
            feeds[port.name] = generator.integers(0, 1000, shape) if port is model.inputs[0] else np.ones(shape, int)
    return feeds


def _timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - started


def time_new_sizes(name: str, path: Path, seed: int, threads: int) -> Round:
    """One round, for a process that has run nothing yet. The engines take turns on each size."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    model, our_loading = _timed(tw.load, path, threads=threads)
    session, their_loading = _timed(onnxruntime.InferenceSession, path, options, ["CPUExecutionProvider"])
    calls = [_feeds(model, shape) for shape in random.Random(seed).sample(WORKLOADS[name].shapes, 2 * SIZES)]
    ours = list[float]()
    theirs = list[float]()
    repeated = 0.0
    difference = 0.0
    for number, feeds in enumerate(calls):
        # What follows ONNX Runtime finds the caches cold, so the new size and the repeated one take turns in that.
        repeats_first = number % 2 == 0
        if number >= SIZES + _LAG and repeats_first:
            repeated += _timed(model.run, calls[number - _LAG])[1]
        results, seconds = _timed(model.run, feeds)
        ours.append(seconds)
        if number >= SIZES + _LAG and not repeats_first:
            repeated += _timed(model.run, calls[number - _LAG])[1]
        expected, seconds = _timed(session.run, None, feeds)
        theirs.append(seconds)
        difference = max(difference, largest_difference(list(results.values()), expected).relative)
        time.sleep(PAUSE_SECONDS if threads > 1 else 0)
    repeated += sum(_timed(model.run, feeds)[1] for feeds in calls[-_LAG:])
    first, later = ((sum(ours[part]), sum(theirs[part])) for part in (slice(SIZES), slice(SIZES, None)))
    return Round((our_loading, their_loading), first, later, repeated, difference)


def time_open_against_fixed(name: str, threads: int, runs: int = _FIXED_RUNS) -> list[float]:
    """For some sizes, the time of the open model over that of one whose file fixes the size."""
    source = WORKLOADS[name].source()
    ratios = []
    model = tw.load(source, threads=threads)
    for shape in random.Random(0).sample(WORKLOADS[name].shapes, _FIXED_SIZES):
        fixed = tw.load(_with_shape(source, shape), threads=threads)
        feeds = _feeds(model, shape)
        times = [[_timed(each.run, feeds)[1] for each in (model, fixed)] for _ in range(1 + runs)]
        ratios.append(statistics.median(open_time / fixed_time for open_time, fixed_time in times[1:]))
    return ratios


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _second_processes(name: str, rounds: int, threads: int) -> list[Round]:
    """Rounds that find the cache as earlier processes have left it. Those met other sizes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(WORKLOADS[name].source())
        warn(f"Filling the cache for {name}")
        for seed in range(rounds, 2 * rounds):
            _in_new_process(time_new_sizes, name, path, seed, threads)
        warn(f"Timing {name}")
        return [_in_new_process(time_new_sizes, name, path, seed, threads) for seed in range(rounds)]


def _row(name: str, rounds: Sequence[Round]) -> list[str]:
    def median_of(figure: Callable[[Round], float]) -> str:
        return f"{statistics.median(map(figure, rounds)):.2f}"

    return [
        name,
        median_of(lambda each: each.later[0] / each.repeated),
        median_of(lambda each: each.later[1] / each.later[0]),
        median_of(lambda each: each.first[1] / each.first[0]),
        median_of(lambda each: (each.loading[1] + each.first[1]) / (each.loading[0] + each.first[0])),
        f"{max(each.difference for each in rounds):.1e}",
    ]


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(WORKLOADS)}.  [default: all]")] = None,
    threads: Annotated[int, typer.Option(min=1)] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Processes for each model, each with other sizes.")] = 3,
    fixed: Annotated[bool, typer.Option(help="Also time each model against files that fix its size.")] = True,
) -> Report:
    """Print the tables. The exit status is 1 if a result is off, or a model is missing."""
    refuse_unknown(names, WORKLOADS)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    rows = []
    shared = []
    problems = []
    for name in names or WORKLOADS:
        try:
            WORKLOADS[name].source()
        except (MissingModelError, DownloadError) as error:
            problems.append(f"{name}: {error}")
            continue
        timed = _second_processes(name, rounds, threads)
        rows.append(_row(name, timed))
        if max(each.difference for each in timed) > TOLERANCE:
            problems.append(f"{name}'s results differ from ONNX Runtime's by over {TOLERANCE:.0e}.")
        if fixed:
            ratios = time_open_against_fixed(name, threads)
            shared.append([name, f"{statistics.fmean(ratios):.2f}", f"{max(ratios):.2f}"])
    header = ["Model", "New over repeated", f"Later {SIZES}", f"First {SIZES}", "First, with loading", "Difference"]
    yield f"Threads: {threads}. The three middle columns are ONNX Runtime's time over ours."
    yield Table(header, rows, "new_sizes")
    if shared:
        yield Table(["Model", "Open over fixed, mean", "Worst"], shared, "open_sizes")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    run(main)
