"""`tilewright quantize`: from a float model to an int8 one whose error is within a bound."""

import math
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.outputs import tensors_of
from tilewright.cli.files.samples import Sample, Samples, ports_of
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.measuring.agreement import Outputs
from tilewright.cli.measuring.engines import as_onnx, is_fast, quantises_activations
from tilewright.cli.measuring.two_models import Candidate, show_report
from tilewright.cli.options import ModelPath, SampleSet, Threads
from tilewright.cli.terminal import show, show_paragraph, warn
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.support import progress
from tilewright.support.atomic import open_atomically

# The samples stay in memory, and every trial runs them all. More would hardly change the ranges or the verdict.
_MOST_SAMPLES = 200
_ADVISED_SAMPLES = 20
# Timings differ by about this factor by chance.
_LEAST_GAIN = 1.05


@takes_images
def quantize(
    model_path: ModelPath,
    paths: SampleSet,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="OUT", help="The file to write.  [default: MODEL, ending in .int8.onnx]"
        ),
    ] = None,
    max_error: Annotated[
        float, typer.Option(metavar="E", help="The largest RMS error of any output, as a share of that output's RMS.")
    ] = 0.02,
    images: ImageOptions = DEFAULT_IMAGES,
    threads: Threads = None,
) -> None:
    """Write an int8 copy of a float model, with its error on your samples within a bound.

    Half of the samples calibrate it, and the others judge it. The layers that hurt most stay in float32.
    """
    if not 0 < max_error < math.inf:
        raise InvalidArgumentError(f"--max-error is {max_error}, but must be a positive number, such as 0.02.")
    if find_spec("onnxruntime") is None:
        raise UnsupportedError("quantize needs ONNX Runtime to write the file: pip install onnxruntime")
    from tilewright.cli.quantising.search import Reference, Search, count_layers
    from tilewright.cli.quantising.sites import find_sites
    from tilewright.cli.quantising.writing import prepared

    model = tw.load(model_path, threads=threads)
    output = output or model_path.with_suffix(".int8.onnx")
    _check_output(output, [model_path, *paths])
    if quantises_activations(model):
        raise InvalidArgumentError(f"{model_path} is quantised already. Give the float model that it came from.")
    ports = ports_of(model)
    with progress.activity("preparing the model"):
        source = as_onnx(model, model_path)
        graph = prepared(source)
    if is_fast(model):
        # A .tw file runs as it was compiled, but the bound is on the distance from float32.
        model = tw.load(source, threads=threads)
    if not (sites := find_sites(graph)):
        raise UnsupportedError(
            f"Nothing is gained: {model_path} has no Conv, Gemm or MatMul with constant float32 weights and "
            "at most one bias for each filter, outside of branches and loops."
        )

    samples = Samples(ports, paths, images)
    samples.thin_out(_MOST_SAMPLES)
    with progress.bar("Reading samples", len(samples)) as advance:
        runs = samples.map(partial(_with_outputs, model), advance)
        references = [Reference(Sample(title, feeds), outputs) for title, (feeds, outputs) in runs]
    _check_count(len(references))
    # Neighbours in a folder are often nearly the same picture, so alternating would judge by what was calibrated on.
    half = len(references) // 2
    calibrating = references[:half]
    judging = references[half:]

    best = Search(model, calibrating, judging).best_within(graph, sites, max_error)
    if best.error > max_error:
        raise UnsupportedError(
            f"--max-error {max_error:g} cannot be met, so nothing was written. With as little in int8 as can be, the "
            f"error is still up to {best.error:.3g}. Allow more, or try --precision fast with `tilewright compare`."
        )
    with open_atomically(output) as file:
        file.write(best.file)

    kept = [layer.name for site in best.kept for layer in site.layers]
    show(f"{output}: {len(best.file) / 1e6:.1f} MB, with {best.int8_layers} of {count_layers(sites)} layers in int8.")
    if kept:
        show_paragraph(f"Kept in float32, the most harmful first: {', '.join(kept)}")
    show(f"\nCalibrated on {len(calibrating)} samples. On the other {len(judging)}, against {model_path}:\n")
    times = Candidate(tw.load(best.file, threads=threads), model).times_beside(model, judging[0].sample.feeds)
    show_report(best.agreement, times)
    if times.gain < _LEAST_GAIN:
        remedy = ", or allow a larger --max-error" if kept else ""
        show(f"Nothing is gained in speed on this CPU. Keep the float model{remedy}.")


def _with_outputs(model: tw.Model, feeds: Feeds) -> tuple[Feeds, Outputs]:
    """A sample and its outputs. One damaged sample is refused, since it would spoil every range and every error."""

    def is_finite(arrays: Outputs) -> bool:
        return all(np.isfinite(x).all() for x in arrays.values())

    outputs = tensors_of(model.run(feeds))
    # A mask of infinities is a fair input, and leaves the outputs finite.
    if not is_finite(feeds) and not is_finite(outputs):
        raise InvalidArgumentError("it holds NaN or infinity, and so do the float model's outputs.")
    return feeds, outputs


def _check_output(output: Path, inputs: Sequence[Path]) -> None:
    """Refuse now what would otherwise fail after minutes of work, or destroy an input."""
    if output.is_dir() or not output.parent.is_dir():
        raise InvalidArgumentError(f"--output is {output}, but must name a file in a folder that exists.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InvalidArgumentError(f"--output is {output}, which is also an input. Name another file.")


def _check_count(samples: int) -> None:
    if samples < 2:
        raise InvalidArgumentError("quantize needs at least 2 samples: some to calibrate on, and others to judge by.")
    if samples < _ADVISED_SAMPLES:
        warn(f"With only {samples} samples, the bound may not hold on other inputs. Give {_ADVISED_SAMPLES} or more.")
