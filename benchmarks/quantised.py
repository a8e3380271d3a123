"""Time quantised models against ONNX Runtime and OpenVINO."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from benchmarks import speed
from benchmarks.report import Report, refuse_unknown, run
from examples.timm_resnet import DownloadError
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.measuring.comparison import compare
from tilewright.cli.terminal import warn
from zoo import quantising
from zoo.real_models import RESNETS, mean_error, minilm, photos, resnet, run_as_written
from zoo.suite import MODELS, build
from zoo.tables import Table

TABLES = {form: [f"{model}.{form}" for model in MODELS] for form in quantising.STATIC_FORMS}
TABLES["dynamic"] = ["minilm.dynamic"]
NAMES = [name for table in TABLES.values() for name in table]
_HELP = "Such as resnet18.qdq, or a model such as unet, or a form: qdq, qoperator or dynamic.  [default: all]"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=_HELP)] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 2.0,
    folder: Annotated[Path | None, typer.Option(help="Keep the quantised files here, and use them again.")] = None,
    accuracy: Annotated[bool, typer.Option("--accuracy", help="Print the real ResNets' errors instead.")] = False,
) -> Report:
    """Print the table. The exit status is 1 if a model's outputs are beyond a quantised file's bound."""
    if accuracy:
        yield accuracy_table()
        return
    refuse_unknown(names, [*NAMES, *MODELS, "minilm", *TABLES])
    chosen = [name for name in NAMES if not names or {name, *name.split(".")}.intersection(names)]
    comparisons: speed.Comparisons = {}
    with tempfile.TemporaryDirectory() as temporary:
        for name in chosen:
            path = (folder or Path(temporary)) / f"{name}.onnx"
            try:
                feeds = prepare(name, path)
            except DownloadError as error:
                warn(f"{name} was left out: {error}")
                continue
            for count in threads or [1, 2]:
                warn(f"Timing {name}, threads: {count}")
                comparisons[name, count] = compare(tw.load(path, threads=count), path, feeds, seconds)
    yield from speed.report(comparisons, TABLES)
    if not all(comparison.keeps_promise for comparison in comparisons.values()):
        raise typer.Exit(1)


def prepare(name: str, path: Path) -> Feeds:
    """Write the quantised model to `path`, unless it is there, and give its input. That input also calibrates it."""
    model, _, form = name.partition(".")
    if form == "dynamic":
        source, feeds = minilm()
    else:
        source, x = build(model)
        feeds = {"x": x}
    if not path.exists():
        options = quantising.STATIC_FORMS.get(form)
        quantised = quantising.dynamic(source) if options is None else quantising.static(source, [feeds], **options)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(quantised)
    return feeds


def accuracy_table() -> Table:
    rows = []
    for name in RESNETS:
        source = resnet(name)
        (calibration, unseen) = photos()
        (wanted,) = run_as_written(source, {"image": unseen})
        for form, options in quantising.STATIC_FORMS.items():
            quantised = quantising.static(source, [{"image": x[None]} for x in calibration], **options)
            ours = [tw.load(quantised, exact=exact)(unseen) for exact in (False, True)]
            found = [*ours, *run_as_written(quantised, {"image": unseen})]
            rows.append([f"{name}.{form}", *(f"{mean_error(logits, wanted):.4f}" for logits in found)])
    return Table(["Model", "Tilewright", "Tilewright, exact", "ONNX Runtime, unoptimised"], rows, "quantised_error")


if __name__ == "__main__":
    run(main)
