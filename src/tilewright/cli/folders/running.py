"""`tilewright run` on a folder: goes through the files, here or on a cluster, and reports as it goes."""

from contextlib import closing
from pathlib import Path

import typer

from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.samples import ports_of
from tilewright.cli.folders.job import Job
from tilewright.cli.terminal import show, warn
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.model import Model
from tilewright.support import progress


def run_folder(model: Model, folder: Path, out: Path, options: ImageOptions, scheduler: str | None) -> None:
    job = Job(folder.resolve(), out.resolve(), ports_of(model), options)
    job.begin(model)
    names, done, failures = job.listing()
    if not (names or done or failures):
        raise InvalidArgumentError(f"The folder {folder} holds no files.")
    for failure in failures:
        warn(f"Failed: {failure}")
    written = 0
    failed = len(failures)
    if scheduler is None:
        outcomes = (job.process(model, name) for name in names)
    else:
        try:
            from tilewright.cli.folders.cluster import process_on_cluster
        except ModuleNotFoundError as error:
            raise UnsupportedError(f"--scheduler needs Dask, of the extra 'dask': {error}.") from None
        outcomes = process_on_cluster(job, model, names, scheduler)
    try:
        with closing(outcomes), progress.bar("Files", done + len(names), done) as advance:
            for problem in outcomes:
                advance()
                if problem is None:
                    written += 1
                else:
                    failed += 1
                    warn(f"Failed: {problem}")
    except KeyboardInterrupt:
        warn(f"Interrupted with {done + written} of {done + len(names)} done. The same command resumes.")
        raise typer.Exit(130) from None
    job.remove_partial_results()
    show(f"{out}: {written} written, {done} already done, {failed} failed.")
    if failed:
        raise typer.Exit(1)
