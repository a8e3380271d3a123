"""`tilewright bench`: is this model faster here than on the engines already installed?"""

import json
import math
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.cli.comparison import Comparison, Timing, compare, time_alone
from tilewright.cli.engines import as_onnx
from tilewright.cli.graphs import GraphRun, is_graph_file
from tilewright.cli.inputs import describe_inputs, sample_inputs
from tilewright.cli.options import Exact, ModelOrGraphPath, SamplePaths, Shapes, Threads
from tilewright.cli.pruning import CAVEAT, compare_pruned, parse_shares, show_pruned
from tilewright.cli.terminal import show, show_table, warn
from tilewright.errors import InvalidArgumentError


def bench(
    model_path: ModelOrGraphPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    threads: Threads = None,
    exact: Exact = False,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each engine.")] = 2.0,
    sparsity: Annotated[
        str | None, typer.Option(metavar="0.5,0.9", help="Also time copies with these shares of the weights zeroed.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time a model here and on ONNX Runtime and OpenVINO, and compare the outputs."""
    if not 0 <= seconds < math.inf:
        raise InvalidArgumentError(f"--seconds is {seconds}, but must be finite and not negative.")
    shares, pruned = [] if sparsity is None else parse_shares(sparsity), {}
    if shares and (exact or is_graph_file(model_path)):
        raise InvalidArgumentError("--sparsity needs an ONNX model, and no --exact, which rules out skipping zeros.")
    if is_graph_file(model_path):
        graph = GraphRun(model_path, paths or [], shapes or [], threads, exact)
        feeds, threads = graph.feeds, graph.threads
        comparison = time_alone(graph.run, seconds, "it does not read oneDNN's graph format")
    else:
        model = tw.load(model_path, threads=threads, exact=exact)
        feeds, threads = sample_inputs(model.inputs, paths or [], shapes or []), model.threads
        onnx = as_onnx(model, model_path)
        pruned = compare_pruned(onnx, shares, feeds, threads, seconds)
        comparison = compare(model, onnx, feeds, seconds)
    if as_json:
        shapes_by_name = {name: array.shape for name, array in feeds.items()}
        setting = {"model": str(model_path), "inputs": shapes_by_name, "threads": threads}
        copies = [{"zeros": share, **_as_record(each)} for share, each in pruned.items()]
        print(
            json.dumps(
                setting | _as_record(comparison) | ({"pruned": copies, "note": CAVEAT} if pruned else {}), indent=2
            )
        )
    else:
        show(f"{model_path}: {describe_inputs(feeds)}, threads: {threads}\n")
        show_comparison(comparison)
        if pruned:
            show_pruned(comparison, pruned)
    for peer in {peer.engine: peer for each in (comparison, *pruned.values()) for peer in each.disagreeing}.values():
        _report_gap(comparison, peer)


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

    rows = [timing(comparison.ours)]
    for peer in comparison.peers:
        rows.append([*timing(peer), f"{comparison.ratio(peer):.2f}", *(f"{gap:.1e}" for gap in peer.difference)])
    titles = ["Engine", "Precision", "Time (ms)", "Ratio", "Difference", "Relative"]
    if distances := comparison.distances_from_float64:
        rows[0] += [""] * (len(titles) - len(rows[0]))
        rows = [[*row, f"{distance:.1e}"] for row, distance in zip(rows, distances)]
        titles.append("From float64")
    show_table(titles, rows, text_columns=2)
    show()
    if rival := comparison.fastest_rival:
        ratio = comparison.ratio(rival)
        verdict = (
            f"{ratio:.2f} times as fast as" if ratio >= 1 else f"slower: it takes {1 / ratio:.2f} times as long as"
        )
        show(f"Tilewright is {verdict} {rival.engine}.")
    for name, reason in comparison.skipped.items():
        show(f"{name} was left out: {reason}")


def _as_record(comparison: Comparison) -> dict[str, Any]:
    def finite(number: float) -> float | None:
        """JSON has no infinity or NaN."""
        return number if math.isfinite(number) else None

    rival, results = comparison.fastest_rival, (comparison.ours, *comparison.peers)
    distances = comparison.distances_from_float64 or [math.nan] * len(results)
    return {
        "ratio": comparison.ratio(rival) if rival else None,
        "engines": [
            {
                "name": result.engine,
                "version": result.version,
                "precision": result.precision,
                "seconds": result.seconds,
                "ratio": comparison.ratio(result),
                "difference": finite(result.difference.absolute),
                "relative_difference": finite(result.difference.relative),
                "distance_from_float64": finite(distance),
            }
            for result, distance in zip(results, distances)
        ],
        "skipped": comparison.skipped,
    }
