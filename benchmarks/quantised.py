"""Time quantised models against ONNX Runtime and OpenVINO."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from benchmarks import speed
from benchmarks.report import Report, refuse_unknown, run
from examples.timm_resnet import DownloadError
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.measuring.comparison import compare, time_in_turns
from tilewright.cli.terminal import warn
from zoo import quantising
from zoo.real_models import RESNETS, mean_error, minilm, ocr, photos, resnet, run_as_written
from zoo.shipped import SHIPPED, MissingModelError
from zoo.suite import MODELS, build
from zoo.tables import Table

TABLES = {form: [f"{model}.{form}" for model in MODELS] for form in quantising.STATIC_FORMS}
TABLES["ocr"] = [f"{model}.qdq" for model in SHIPPED]
TABLES["transformers"] = ["minilm.qdq"]
TABLES["dynamic"] = ["minilm.dynamic"]
NAMES = [name for table in TABLES.values() for name in table]
_HELP = f"Such as resnet18.qdq, a model such as unet, or a table: {', '.join(TABLES)}.  [default: all]"


def main(
    names: Annotated[list[str] | None, typer.Argument(help=_HELP)] = None,
    threads: Annotated[list[int] | None, typer.Option(help="A thread count; repeat it.  [default: 1 and 2]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each engine for each row.")] = 2.0,
    folder: Annotated[Path | None, typer.Option(help="Keep the quantised files here, and use them again.")] = None,
    originals: Annotated[bool, typer.Option("--originals", help="Time each against its float32 original.")] = False,
    accuracy: Annotated[bool, typer.Option("--accuracy", help="Print the real ResNets' errors instead.")] = False,
) -> Report:
    """Print the table. The exit status is 1 if a model's outputs are beyond a quantised file's bound."""
    if accuracy:
        yield accuracy_table()
        return
    refuse_unknown(names, [*NAMES, *MODELS, *SHIPPED, "minilm", *TABLES])
    chosen = [
        name
        for table, members in TABLES.items()
        for name in members
        if not names or {name, name.partition(".")[0], table}.intersection(names)
    ]
    comparisons: speed.Comparisons = {}
    gains = []
    with tempfile.TemporaryDirectory() as temporary:
        for name in chosen:
            path = (folder or Path(temporary)) / f"{name}.onnx"
            try:
                source, feeds = prepare(name, path)
            except (DownloadError, MissingModelError) as error:
                warn(f"{name} was left out: {error}")
                continue
            for count in threads or [1, 2]:
                warn(f"Timing {name}, threads: {count}")
                model = tw.load(path, threads=count)
                if originals:
                    gains.append([name, str(count), *gain(model, tw.load(source, threads=count), feeds, seconds)])
                else:
                    comparisons[name, count] = compare(model, path, feeds, seconds)
    if originals:
        yield Table(["Model", "Threads", "int8 (ms)", "float32 (ms)", "Ratio"], gains, "quantised_gain")
    yield from speed.report(comparisons, TABLES)
    if not all(comparison.keeps_promise for comparison in comparisons.values()):
        raise typer.Exit(1)


def prepare(name: str, path: Path) -> tuple[bytes, Feeds]:
    """Write the quantised model to `path`, unless it is there. Give its original, and the input that calibrates it."""
    model, _, form = name.partition(".")
    if model in MODELS:
        source, x = build(model)
        feeds = {"x": x}
    else:
        source, feeds = minilm() if model == "minilm" else ocr(model)
    if not path.exists():
        if form == "dynamic":
            quantised = quantising.dynamic(source)
        else:
            ready = source if model in MODELS else quantising.prepared(source)
            quantised = quantising.static(ready, [feeds], **quantising.STATIC_FORMS[form])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(quantised)
    return source, feeds


def gain(quantised: tw.Model, original: tw.Model, feeds: Feeds, seconds: float) -> list[str]:
    """The cells for both times, and for how many times as fast the quantised model is."""
    calls = [partial(model.run, feeds) for model in (quantised, original)]
    for call in calls:
        call()
    ours, floats = time_in_turns(calls, seconds, pauses=False)
    return [f"{ours * 1e3:.2f}", f"{floats * 1e3:.2f}", f"{floats / ours:.2f}"]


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
