"""`tilewright explain`: show how a model runs, step by step."""

import tilewright as tw
from tilewright.cli.inputs import describe_inputs, sample_inputs
from tilewright.cli.options import Exact, ModelPath, SamplePaths, Shapes, Threads
from tilewright.cli.terminal import show


def explain(
    model_path: ModelPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    threads: Threads = None,
    exact: Exact = False,
) -> None:
    """Show each step's fused ops, algorithm, time and share of the FMA peak."""
    model = tw.load(model_path, threads=threads, exact=exact)
    feeds = sample_inputs(model.inputs, paths or [], shapes or [])
    explanation = model.explain(*feeds.values())
    show(f"{model_path}: {describe_inputs(feeds)}, threads: {model.threads}\n")
    show(explanation)
