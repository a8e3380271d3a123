"""`tilewright explain`: show how a model runs, step by step."""

from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import describe_inputs
from tilewright.cli.files.samples import first_sample, ports_of
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.measuring.graphs import GraphRun, is_graph_file
from tilewright.cli.options import Exact, ModelOrGraphPath, Precision, SamplePaths, Shapes, Threads
from tilewright.cli.report import write_report
from tilewright.cli.terminal import show, show_paragraph


@takes_images
def explain(
    model_path: ModelOrGraphPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    images: ImageOptions = DEFAULT_IMAGES,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page: time by step, roofline and graph.")
    ] = None,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Show where a model's time goes: by algorithm, and by step."""
    if is_graph_file(model_path):
        graph = GraphRun(model_path, paths or [], shapes or [], images, threads, exact, precision)
        feeds = graph.feeds
        explanation = graph.explain()
    else:
        model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
        feeds = first_sample(ports_of(model, shapes or []), paths or [], shapes or [], images)
        explanation = model.explain(*feeds.values())
    show_paragraph(f"{model_path}: {describe_inputs(feeds)}, threads: {explanation.threads}")
    show(f"\n{explanation}")
    if html is not None:
        write_report(html, explanation, str(model_path), describe_inputs(feeds))
