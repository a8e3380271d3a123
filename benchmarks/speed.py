"""Time whole models against ONNX Runtime and OpenVINO."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from benchmarks.report import Report, run
from examples.timm_resnet import DownloadError
from tilewright.cli.measuring.comparison import Comparison, Timing, compare
from tilewright.cli.measuring.engines import FAITHFUL_PRECISIONS
from tilewright.cli.terminal import warn
from zoo import deployed, real_models
from zoo.detectors import in_order_of
from zoo.programs import page_pixels
from zoo.shipped import SHIPPED, MissingModelError, model_path
from zoo.suite import MODELS, build
from zoo.tables import Table

Comparisons = dict[tuple[str, int], Comparison]
"""By model name and thread count."""

# EDSR with channels that fill no whole register tile, each as a share of the suite's 64.
NARROW_EDSR = {"edsr_40": 40 / 64, "edsr_48": 48 / 64}
# Trained weights and a photo leave more zeros to skip than seeded weights and noise do.
TRAINED = {f"real_{name}": name for name in real_models.RESNETS}
TABLES = {
    "suite": (*MODELS, *SHIPPED),
    "deployed": tuple(deployed.SHAPES),
    "narrow": tuple(NARROW_EDSR),
    "trained": tuple(TRAINED),
}
NAMES = tuple(name for table in TABLES.values() for name in table)
_CHOICES = f"{', '.join(NAMES)}, or a whole table: {', '.join(TABLES)}"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {_CHOICES}.  [default: all]")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 2.0,
    sparsity: Annotated[float, typer.Option(min=0, max=0.999, help="The share of zero weights.")] = 0.0,
    width: Annotated[float, typer.Option(min=0.25, max=4, help="Multiplies the suite's channels.")] = 1.0,
    batch: Annotated[int, typer.Option(min=1, help="The suite's batch size.")] = 1,
    odd: Annotated[bool, typer.Option("--odd", help="Give the suite odd image sizes.")] = False,
) -> Report:
    """Print the tables. The exit status is 1 if the accuracy promise is broken, or a model named here cannot run."""
    names = [name for choice in names or [] for name in TABLES.get(choice, [choice])]
    if unknown := [name for name in names if name not in NAMES]:
        raise typer.BadParameter(f"there is no {', '.join(unknown)}. Choose from {_CHOICES}.")
    comparisons: Comparisons = {}
    unsupported = []
    is_varied = (sparsity, width, batch, odd) != (0, 1, 1, False)
    if is_varied and (fixed := [name for name in names if name not in MODELS]):
        raise typer.BadParameter(f"{', '.join(fixed)} cannot be varied. These can: {', '.join(MODELS)}.")
    for name in names or (MODELS if is_varied else NAMES):
        try:
            source, x = build(name, sparsity, width=width, batch=batch, odd=odd) if is_varied else case(name)
            for count in threads or [1, 2]:
                warn(f"Timing {name}, threads: {count}")
                model = tw.load(source, threads=count)
                feeds = {model.inputs[0].name: x}
                align = in_order_of if name == "rt_detr" else None
                comparisons[name, count] = compare(model, source, feeds, seconds, align=align)
        except (tw.UnsupportedError, MissingModelError, DownloadError) as error:
            unsupported.append(f"{name} does not run: {error}")
    yield from report(comparisons)
    yield from unsupported
    if not all(comparison.keeps_promise for comparison in comparisons.values()) or (names and unsupported):
        raise typer.Exit(1)


def case(name: str) -> tuple[bytes, np.ndarray]:
    """The bytes of any model in `NAMES`, and an input for it."""
    if name in SHIPPED:
        return model_path(name).read_bytes(), page_pixels(SHIPPED[name])
    if name in TRAINED:
        return real_models.resnet(TRAINED[name]), real_models.photos()[1][:1]
    if name in NARROW_EDSR:
        return build("edsr", width=NARROW_EDSR[name])
    return build(name) if name in MODELS else deployed.build(name)


def report(comparisons: Comparisons, table_names: Mapping[str, Sequence[str]] = TABLES) -> list[str | Table]:
    """The paragraphs of the report: a table for each group of names, and whatever went wrong."""
    table_of = {name: table for table, names in table_names.items() for name in names}
    tables: dict[str, Comparisons] = {}
    problems = []
    for (name, threads), comparison in comparisons.items():
        tables.setdefault(table_of[name], {})[name, threads] = comparison
        problems += [f"{peer} was left out: {reason}" for peer, reason in comparison.skipped.items()]
        for peer in comparison.disagreeing:
            judged = f" {peer.verdict.describe(peer.engine)}" if peer.verdict else ""
            problems.append(f"{name} differs from {peer.engine} by over {comparison.tolerance:.0e}.{judged}")
    return [*map(_table, tables, tables.values()), *dict.fromkeys(problems)]


def _table(table_name: str, comparisons: Comparisons) -> Table:
    """A row for each model and thread count, and then the mean ratio at each thread count."""
    columns = list(dict.fromkeys(map(_column, _results(comparisons))))
    rows = []
    ratios: dict[int, list[float]] = {}
    for (name, threads), comparison in comparisons.items():
        times = {_column(result): f"{result.seconds * 1e3:.2f}" for result in (comparison.ours, *comparison.peers)}
        verdict = ["", ""]
        if rival := comparison.fastest_rival:
            ratios.setdefault(threads, []).append(comparison.ratio(rival))
            difference = max(peer.difference.relative for peer in comparison.rivals)
            verdict = [f"{comparison.ratio(rival):.2f}", f"{difference:.1e}"]
        rows.append([name, str(threads), *(times.get(column, "") for column in columns), *verdict])
    for threads, values in ratios.items():
        if len(values) > 1:
            rows.append(
                ["geometric mean", str(threads), *[""] * len(columns), f"{statistics.geometric_mean(values):.2f}", ""]
            )
    return Table(["Model", "Threads", *columns, "Ratio", "Difference"], rows, table_name)


def _results(comparisons: Comparisons) -> list[Timing]:
    return [result for comparison in comparisons.values() for result in (comparison.ours, *comparison.peers)]


def _column(result: Timing) -> str:
    """The title of an engine's column. It names the precision only for a peer that lowers it by itself."""
    is_plain = result.precision in FAITHFUL_PRECISIONS or result.engine == "Tilewright"
    return f"{result.engine} (ms)" if is_plain else f"{result.engine} {result.precision} (ms)"


if __name__ == "__main__":
    run(main)
