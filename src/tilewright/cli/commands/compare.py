"""`tilewright compare`: how far are one model's outputs from another's, and how much faster is it?"""

from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.outputs import tensors_of
from tilewright.cli.files.samples import Samples, ports_of
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.measuring.agreement import Agreement, Outputs, Pair
from tilewright.cli.measuring.two_models import Candidate, show_json, show_report
from tilewright.cli.options import AsJson, SampleSet, Threads
from tilewright.cli.terminal import show
from tilewright.support import progress


@takes_images
def compare(
    reference_path: Annotated[Path, typer.Argument(metavar="REFERENCE", help="The model to trust: ONNX or .tw.")],
    candidate_path: Annotated[
        Path, typer.Argument(metavar="CANDIDATE", help="The model to judge. It may be the same.")
    ],
    paths: SampleSet,
    precision: Annotated[
        str | None, typer.Option(metavar="float32|fast", help="The candidate's precision.  [default: float32]")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Run the reference without Winograd and FFT.")] = False,
    images: ImageOptions = DEFAULT_IMAGES,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Compare the outputs and times of two models, or of one in two precisions."""
    reference = tw.load(reference_path, threads=threads, exact=exact)
    candidate = Candidate(tw.load(candidate_path, threads=threads, precision=precision), reference)
    samples = Samples(ports_of(reference), paths, images)
    timed: list[Feeds] = []

    def run_both(feeds: Feeds) -> tuple[Outputs, Outputs]:
        outputs = tensors_of(reference.run(feeds)), candidate.run(feeds)
        if not timed:
            timed.append(feeds)
        return outputs

    with progress.bar("Samples", len(samples)) as advance:
        agreement = Agreement(Pair(title, *outputs) for title, outputs in samples.map(run_both, advance))
    times = candidate.times_beside(reference, timed[0])
    if as_json:
        facts = {"reference": str(reference_path), "candidate": str(candidate_path), "threads": reference.threads}
        show_json(facts | {"failures": samples.failures}, agreement, times)
    else:
        judged = f"{candidate_path} ({precision})" if precision else candidate_path
        show(f"{judged} against {reference_path}, samples: {agreement.samples}, threads: {reference.threads}\n")
        show_report(agreement, times)
