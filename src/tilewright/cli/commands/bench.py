"""`tilewright bench`: is this model faster here than on the engines already installed?"""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import describe_inputs
from tilewright.cli.files.samples import first_sample, ports_of
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.measuring.comparison import Comparison, Timing, compare, time_alone
from tilewright.cli.measuring.engines import FAST_PRECISION, FULL_PRECISION, as_onnx, is_fast, quantises_activations
from tilewright.cli.measuring.graphs import GraphRun, is_graph_file
from tilewright.cli.measuring.pruning import CAVEAT, compare_pruned, parse_shares, show_pruned
from tilewright.cli.options import AsJson, Exact, ModelOrGraphPath, Precision, SamplePaths, Shapes, Threads
from tilewright.cli.terminal import describe_speed, finite, show, show_table, warn
from tilewright.errors import InvalidArgumentError
from tilewright.model import source_of


@takes_images
def bench(
    model_path: ModelOrGraphPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    images: ImageOptions = DEFAULT_IMAGES,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each engine.")] = 2.0,
    sparsity: Annotated[
        str | None, typer.Option(metavar="0.5,0.9", help="Also time copies with these shares of the weights zeroed.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time a model here and on ONNX Runtime and OpenVINO, and compare the outputs."""
    if not 0 <= seconds < math.inf:
        raise InvalidArgumentError(f"--seconds is {seconds}, but must be finite and not negative.")
    shares = [] if sparsity is None else parse_shares(sparsity)
    pruned: dict[float, Comparison] = {}
    if shares and (exact or is_graph_file(model_path)):
        raise InvalidArgumentError("--sparsity needs an ONNX model, and no --exact, which rules out skipping zeros.")
    if shares and precision == "fast":
        raise InvalidArgumentError("--sparsity times its copies in float32, so it takes no --precision fast.")
    if is_graph_file(model_path):
        graph = GraphRun(model_path, paths or [], shapes or [], images, threads, exact, precision)
        feeds = graph.feeds
        threads = graph.threads
        label = FAST_PRECISION if graph.precision == "fast" else FULL_PRECISION
        comparison = time_alone(graph.run, seconds, "it does not read oneDNN's graph format", label)
    else:
        model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
        feeds = first_sample(ports_of(model, shapes or []), paths or [], shapes or [], images)
        threads = model.threads
        onnx = as_onnx(model, model_path)
        pruned = compare_pruned(onnx, shares, feeds, threads, seconds)
        comparison = compare(model, onnx, feeds, seconds, _in_other_precision(model, model_path))
    if as_json:
        shapes_by_name = {name: array.shape for name, array in feeds.items()}
        record: dict[str, Any] = {"model": str(model_path), "inputs": shapes_by_name, "threads": threads}
        record |= _as_record(comparison)
        if pruned:
            record["pruned"] = [{"zeros": share, **_as_record(each)} for share, each in pruned.items()]
            record["note"] = CAVEAT
        print(json.dumps(record, indent=2))
    else:
        show(f"{model_path}: {describe_inputs(feeds)}, threads: {threads}\n")
        show_comparison(comparison)
        if pruned:
            show_pruned(comparison, pruned)
    disagreeing = {peer.engine: peer for each in (comparison, *pruned.values()) for peer in each.disagreeing}
    for peer in disagreeing.values():
        _report_gap(comparison, peer)


def _in_other_precision(model: tw.Model, path: Path) -> tw.Model | None:
    """The model as "fast" if it is in float32, and the reverse. An exact or a quantised model has no other."""
    if source_of(model).settings.exact or quantises_activations(model):
        return None
    return tw.load(path, threads=model.threads, precision="float32" if is_fast(model) else "fast")


def _report_gap(comparison: Comparison, peer: Timing) -> None:
    gap = f"the outputs differ from {peer.engine}'s by more than {comparison.tolerance:.0e} of their largest value."
    if comparison.is_quantised and peer.verdict and peer.verdict.ours <= comparison.tolerance:
        warn(f"Note: {gap} On a CPU without VNNI, a peer's 8-bit sums can saturate.")
    else:
        warn(f"Warning: {gap}")
    if peer.verdict:
        warn(peer.verdict.describe(peer.engine))


def show_comparison(comparison: Comparison) -> None:
    def timing(result: Timing) -> list[str]:
        return [f"{result.engine} {result.version}", result.precision, f"{result.seconds * 1e3:.3f}"]

    def beside_ours(result: Timing) -> list[str]:
        return [*timing(result), f"{comparison.ratio(result):.2f}", *(f"{gap:.1e}" for gap in result.difference)]

    rows = [timing(comparison.ours), *map(beside_ours, comparison.peers)]
    other = comparison.other_precision
    titles = ["Engine", "Precision", "Time (ms)", "Ratio", "Difference", "Relative"]
    if distances := comparison.distances_from_float64:
        rows[0] += [""] * (len(titles) - len(rows[0]))
        rows = [[*row, f"{distance:.1e}"] for row, distance in zip(rows, distances)]
        titles.append("From float64")
    if other:
        rows.append(beside_ours(other))
    show_table(titles, rows, text_columns=2)
    show()
    if rival := comparison.fastest_rival:
        show(f"Tilewright is {describe_speed(comparison.ratio(rival))} {rival.engine}.")
    if other:
        is_other_fast = other.precision == FAST_PRECISION
        gain = 1 / comparison.ratio(other) if is_other_fast else comparison.ratio(other)
        change = f"Its outputs differ by {other.difference.relative:.1e} of their largest value."
        show(f"--precision fast is {describe_speed(gain)} float32. {change}")
    for name, reason in comparison.skipped.items():
        show(f"{name} was left out: {reason}")


def _as_record(comparison: Comparison) -> dict[str, Any]:
    def record(result: Timing, distance: float = math.nan) -> dict[str, Any]:
        return {
            "name": result.engine,
            "version": result.version,
            "precision": result.precision,
            "seconds": result.seconds,
            "ratio": comparison.ratio(result),
            "difference": finite(result.difference.absolute),
            "relative_difference": finite(result.difference.relative),
            "distance_from_float64": finite(distance),
        }

    rival = comparison.fastest_rival
    results = (comparison.ours, *comparison.peers)
    distances = comparison.distances_from_float64 or [math.nan] * len(results)
    return {
        "ratio": comparison.ratio(rival) if rival else None,
        "engines": list(map(record, results, distances)),
        "other_precision": record(comparison.other_precision) if comparison.other_precision else None,
        "skipped": comparison.skipped,
    }
