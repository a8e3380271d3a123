"""Time the layers of real networks against torch, and the selector's choice against each forced algorithm."""

import json
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import tilewright as tw
from benchmarks.report import Report, run
from tilewright.cli.terminal import warn
from tilewright.layers.candidates import Candidate
from zoo.conv_shapes import FOLDER, ConvShape, read_shapes
from zoo.tables import Table

LISTS = (
    "resnet_50",
    "vgg_19",
    "googlenet_v3",
    "mobilenet",
    "mobilenet_dw",
    "yolov2",
    "unet",
    "3d_unet",
    "deepbench_inference_server",
)
FAMILIES = ("3x3", "pointwise", "depthwise", "strided", "stem", "3d", "other")
TORCH = "torch"
AUTO = "auto"
ONE_SHOT = "one-shot"
# The promise for a forced winograd6 or fft. The tighter one for `auto` needs the float64 reference of the tests.
TOLERANCE = 1e-4
ROUNDS = 3
# After a pause, a two-thread call takes about four milliseconds to come back to its pace.
WARM_UP_SECONDS = 0.006
# torch's workers spin for some milliseconds after a call, on the cores that the next engine needs.
PAUSE_SECONDS = 0.015


@dataclass
class Timing:
    """One layer at one thread count. The dictionaries are by engine: torch, auto, one-shot, or a forced algorithm."""

    shape: ConvShape
    family: str
    threads: int
    chosen: str
    candidates: list[Candidate]
    """The algorithms that apply."""
    samples: dict[str, list[float]]
    differences: dict[str, float]
    """Each engine's gap from torch's output, relative to that output's largest value."""

    def seconds(self, engine: str) -> float:
        return statistics.median(self.samples[engine])

    def ratio(self, engine: str) -> float:
        return self.seconds(TORCH) / self.seconds(engine)

    @property
    def best(self) -> str:
        """The fastest forced algorithm of those that `auto` may take."""
        allowed = [each.name for each in self.candidates if not each.reason]
        return min((name for name in allowed if name in self.samples), key=self.seconds)

    @property
    def lag(self) -> float:
        """The chosen algorithm's time over the best one's. Both are forced, so that a right choice gives exactly 1."""
        return self.seconds(self.chosen) / self.seconds(self.best)


def main(
    lists: Annotated[list[str] | None, typer.Argument(help=f"Lists of shapes.  [default: {', '.join(LISTS)}]")] = None,
    family: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(FAMILIES)}; repeat it.")] = None,
    threads: Annotated[list[int] | None, typer.Option(min=1, help="Repeat it.  [default: 1 and 2]")] = None,
    max_gflop: Annotated[float, typer.Option(min=0, help="Leave out larger layers.")] = math.inf,
    sample: Annotated[int | None, typer.Option(min=1, help="Take only this many layers of each family.")] = None,
    seed: Annotated[int, typer.Option(help="Picks the sample.")] = 0,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine on a layer.")] = 0.06,
    forced: Annotated[bool, typer.Option(help="Time each algorithm that applies, too.")] = True,
    planes: Annotated[bool, typer.Option("--planes", help="Give both sides NCX arrays, not channels-last.")] = False,
    every_layer: Annotated[bool, typer.Option("--every-layer", help="List all layers, not only slow ones.")] = False,
    folder: Annotated[Path, typer.Option(help="oneDNN's tests/benchdnn/inputs/conv, or a copy.")] = FOLDER,
    json_path: Annotated[Path | None, typer.Option("--json", help="Write every time and estimate here.")] = None,
) -> Report:
    """Print the tables. A ratio is torch's median time over ours. The exit status is 1 if any outputs disagree."""
    if unknown := set(family or []) - set(FAMILIES):
        raise typer.BadParameter(f"there is no family {min(unknown)}. There are {', '.join(FAMILIES)}.")
    named = [replace(each, name=each.name or name) for name in lists or LISTS for each in read_shapes(name, folder)]
    unique = [each for each in dict.fromkeys(replace(each, batch=1) for each in named) if each.flops <= max_gflop * 1e9]
    shapes: list[ConvShape] = []
    for name in dict.fromkeys(family or FAMILIES):
        members = [shape for shape in unique if family_of(shape) == name]
        shapes += random.Random(seed).sample(members, sample) if sample and sample < len(members) else members
    if not shapes:
        raise typer.BadParameter("these options leave no layer.")
    timings = []
    for number, shape in enumerate(shapes, 1):
        warn(f"Timing {number}/{len(shapes)}: {shape}")
        timings += [time_layer(shape, count, seconds, forced, planes) for count in threads or [1, 2]]
        if json_path:  # After each layer, so that an interrupted run keeps what it has.
            json_path.write_text(json.dumps([asdict(timing) for timing in timings]))
    wrong = [
        f"{engine} differs from torch by {difference:.1e} on {timing.shape}."
        for timing in timings
        for engine, difference in timing.differences.items()
        if not difference <= TOLERANCE
    ]
    yield from report(timings, every_layer)
    yield from wrong
    if wrong:
        raise typer.Exit(1)


def family_of(shape: ConvShape) -> str:
    """The first family that fits. A stem reads an image's few channels, and `3x3` is 2-D with stride 1."""
    fits = {
        "depthwise": shape.groups == shape.channels > 1,
        "stem": shape.channels <= 4,
        "pointwise": max(shape.taps) == 1,
        "strided": max(shape.strides) > 1,
        "3d": shape.rank == 3,
        "3x3": shape.taps == (3, 3),
    }
    return next((name for name in fits if fits[name]), "other")


def time_layer(shape: ConvShape, threads: int, seconds: float, forced: bool, planes: bool = False) -> Timing:
    generator = np.random.default_rng(0)
    x = generator.standard_normal((shape.batch, *shape.size, shape.channels), np.float32)
    weight = generator.standard_normal(shape.weight_shape, np.float32)
    options = {**shape.keywords(), "data_format": "NCX" if planes else "NXC", "threads": threads}
    reference = torch_call(shape, x, weight, planes)
    if planes:
        x = np.ascontiguousarray(np.moveaxis(x, -1, 1))
    layer = tw.Conv(weight, **options)
    explanation = layer.explain(x)
    candidates = [each for each in explanation.candidates if each.applies]
    torch.set_num_threads(threads)
    engines: dict[str, Callable[[], Any]] = {
        TORCH: reference,
        AUTO: partial(layer, x),
        ONE_SHOT: partial(tw.conv, x, weight, **options),
    }
    if forced:
        engines |= {each.name: partial(tw.Conv(weight, algorithm=each.name, **options), x) for each in candidates}
    expected = np.moveaxis(reference().numpy(), 1, 1 if planes else -1)
    scale = float(np.abs(expected).max())
    differences = {name: float(np.abs(engines[name]() - expected).max()) / scale for name in engines if name != TORCH}
    samples: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, call in engines.items():
            samples[name] += time_calls(call, seconds / ROUNDS)
            if name == TORCH and threads > 1:
                time.sleep(PAUSE_SECONDS)
    return Timing(shape, family_of(shape), threads, explanation.algorithm, candidates, samples, differences)


def torch_call(shape: ConvShape, x: np.ndarray, weight: np.ndarray, planes: bool) -> Callable[[], Any]:
    """torch pads both ends alike. Where that cannot give this output, it gets a padded input, outside its time."""
    padding = shape.pads_begin
    if not pads_evenly(shape):
        x = np.pad(x, [(0, 0), *zip(shape.pads_begin, shape.pads_end), (0, 0)])
        padding = (0,) * shape.rank
    kernel = np.ascontiguousarray(np.moveaxis(weight, 1, -1))
    tensors = [torch.from_numpy(array).movedim(-1, 1) for array in (x, kernel)]
    if planes:
        tensors = [tensor.contiguous() for tensor in tensors]
    function = getattr(torch.nn.functional, f"conv{shape.rank}d")
    return partial(function, *tensors, None, shape.strides, padding, shape.dilations, shape.groups)


def time_calls(call: Callable[[], Any], seconds: float) -> list[float]:
    """The times of repeated calls. Warm-up calls, which wake threads and fill caches, count only if none follows."""
    times: list[float] = []
    warm = time.perf_counter() + WARM_UP_SECONDS
    deadline = warm + seconds
    cold = 0
    while (started := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - started)
        cold += started < warm
    return times[cold:] or times[-1:]


def report(timings: Sequence[Timing], every_layer: bool) -> list[str | Table]:
    """The tables: geometric means by family, the slow layers, and the selector's worst choices."""
    means = []
    for threads in sorted({timing.threads for timing in timings}):
        for family in (*FAMILIES, "all"):
            if group := [each for each in timings if each.threads == threads and family in (each.family, "all")]:
                means.append([family, str(threads), str(len(group)), *_means(group)])
    header = ["Family", "Threads", "Layers", "tw.Conv", "tw.conv", "direct", "im2col", "auto / best", "worst"]
    paragraphs = ["Geometric means of torch's time over ours. The forced algorithms count ungrouped layers only."]
    paragraphs.append(Table(header, means, "layers"))
    listed = [each for each in timings if every_layer or each.ratio(AUTO) < 0.9]
    paragraphs += _layers("Layers" if every_layer else "Layers under 0.9x", listed)
    if judged := [each for each in timings if each.chosen in each.samples]:
        paragraphs += _layers("Layers where auto is over 15% behind", [each for each in judged if each.lag > 1.15])
    return paragraphs


def _means(group: Sequence[Timing]) -> list[str]:
    ungrouped = [each for each in group if each.shape.groups == 1]
    lags = [each.lag for each in group if each.chosen in each.samples]
    columns = [[each.ratio(engine) for each in group] for engine in (AUTO, ONE_SHOT)]
    columns += [[each.ratio(name) for each in ungrouped if name in each.samples] for name in ("direct", "im2col")]
    columns += [lags, sorted(lags)[-1:]]
    return [f"{statistics.geometric_mean(values):.2f}" if values else "" for values in columns]


def _layers(title: str, timings: Sequence[Timing]) -> list[str | Table]:
    rows = [
        [
            f"{each.shape.name} ({each.shape})",
            str(each.threads),
            *(f"{each.seconds(engine) * 1e3:.3f}" for engine in (TORCH, AUTO)),
            f"{each.ratio(AUTO):.2f}",
            each.chosen,
            *([each.best, f"{each.lag:.2f}"] if each.chosen in each.samples else ["", ""]),
        ]
        for each in timings
    ]
    header = ["Layer", "Threads", "torch (ms)", "tw.Conv (ms)", "Ratio", "Chosen", "Best", "auto / best"]
    return [f"{title}:", Table(header, rows)] if rows else [f"{title}: none."]


def pads_evenly(shape: ConvShape) -> bool:
    """Whether the begin padding at both ends gives the same windows."""
    axes = zip(shape.pads_begin, shape.pads_end, shape.strides)
    return all(0 <= begin - end < stride for begin, end, stride in axes)


if __name__ == "__main__":
    run(main)
