"""Time the suite against ONNX Runtime and OpenVINO, and print the table for docs/performance.md."""

import statistics
from typing import Annotated

import typer

import tilewright as tw
from benchmarks.programs import page_pixels
from benchmarks.report import describe_machine, markdown_table
from benchmarks.shipped import MissingModelError, model_path
from benchmarks.suite import MODELS, build
from tilewright.cli.comparison import Comparison, Timing, compare
from tilewright.cli.engines import FAITHFUL_PRECISIONS
from tilewright.cli.terminal import report_errors, warn

Comparisons = dict[tuple[str, int], Comparison]
"""By model name and thread count."""

# The PP-OCRv6 models of rapidocr, on a page and on three lines of text.
SHIPPED = {"ocr_detector": (1, 3, 736, 1088), "ocr_recogniser": (3, 3, 48, 789)}
NAMES = (*MODELS, *SHIPPED)


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(NAMES)}.  [default: all]")] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 2.0,
    sparsity: Annotated[float, typer.Option(min=0, max=0.999, help="The share of zero weights.")] = 0.0,
    width: Annotated[float, typer.Option(min=0.25, max=4, help="Multiplies the suite's channels.")] = 1.0,
    batch: Annotated[int, typer.Option(min=1, help="The suite's batch size.")] = 1,
    odd: Annotated[bool, typer.Option("--odd", help="Give the suite odd image sizes.")] = False,
) -> None:
    """Print the table. The exit status is 1 if the accuracy promise is broken, or a model named here cannot run."""
    if unknown := [name for name in names or [] if name not in NAMES]:
        raise typer.BadParameter(f"the suite has no {', '.join(unknown)}. It has {', '.join(NAMES)}.")
    comparisons: Comparisons = {}
    unsupported, is_varied = [], (sparsity, width, batch, odd) != (0, 1, 1, False)
    if is_varied and (trained := SHIPPED.keys() & (names or [])):
        raise typer.BadParameter(f"{', '.join(trained)}: a trained model runs only as it is.")
    for name in names or (MODELS if is_varied else NAMES):
        try:
            if name in MODELS:
                source, x = build(name, sparsity, width=width, batch=batch, odd=odd)
            else:
                source, x = model_path(name).read_bytes(), page_pixels(SHIPPED[name])
            for count in threads or [1, 2]:
                warn(f"Timing {name}, threads: {count}")
                model = tw.load(source, threads=count)
                comparisons[name, count] = compare(model, source, {model.inputs[0].name: x}, seconds)
        except (tw.UnsupportedError, MissingModelError) as error:
            unsupported.append(f"{name} does not run: {error}")
    print("\n\n".join([describe_machine(), *report(comparisons), *unsupported]))
    if not all(comparison.keeps_promise for comparison in comparisons.values()) or (names and unsupported):
        raise typer.Exit(1)


def report(comparisons: Comparisons) -> list[str]:
    """The paragraphs of the report: versions, the table, the mean ratios, and whatever went wrong."""
    if not comparisons:
        return []
    results = [result for comparison in comparisons.values() for result in (comparison.ours, *comparison.peers)]
    columns = list(dict.fromkeys(map(_column, results)))
    rows, problems = [], []
    ratios: dict[int, list[float]] = {}
    for (name, threads), comparison in comparisons.items():
        times = {_column(result): f"{result.seconds * 1e3:.2f}" for result in (comparison.ours, *comparison.peers)}
        verdict = ["", ""]
        if rival := comparison.fastest_rival:
            ratios.setdefault(threads, []).append(comparison.ratio(rival))
            difference = max(peer.difference.relative for peer in comparison.rivals)
            verdict = [f"{comparison.ratio(rival):.2f}", f"{difference:.1e}"]
        rows.append([name, str(threads), *(times.get(column, "") for column in columns), *verdict])
        problems += [f"{peer} was left out: {reason}" for peer, reason in comparison.skipped.items()]
        for peer in comparison.disagreeing:
            judged = f" {peer.verdict.describe(peer.engine)}" if peer.verdict else ""
            problems.append(f"{name} differs from {peer.engine} by over {comparison.tolerance:.0e}.{judged}")
    for threads, values in ratios.items():
        if len(values) > 1:
            rows.append(
                ["geometric mean", str(threads), *[""] * len(columns), f"{statistics.geometric_mean(values):.2f}", ""]
            )
    return [
        ", ".join(dict.fromkeys(f"{result.engine} {result.version}" for result in results)),
        markdown_table(["Model", "Threads", *columns, "Ratio", "Difference"], rows),
        *dict.fromkeys(problems),
    ]


def _column(result: Timing) -> str:
    """Only a peer that lowers the precision by itself has it in its title."""
    is_plain = result.precision in FAITHFUL_PRECISIONS or result.engine == "Tilewright"
    return f"{result.engine} (ms)" if is_plain else f"{result.engine} {result.precision} (ms)"


if __name__ == "__main__":
    with report_errors():
        typer.run(main)
