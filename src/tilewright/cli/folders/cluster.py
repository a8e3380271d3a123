"""Distributes a folder's files among the workers of a Dask cluster."""

import itertools
import logging
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError

import dask
from distributed import Client, Future, KilledWorker, as_completed
from distributed.utils import silence_logging_cmgr

from tilewright.cli.folders.job import Job
from tilewright.cli.terminal import warn
from tilewright.dask.parcel import Parcel
from tilewright.errors import Error, InvalidArgumentError
from tilewright.model import Model

# A folder may have more files than the scheduler could hold tasks. This many keep a thousand cores fed.
_MOST_IN_FLIGHT = 4096


def process_on_cluster(job: Job, model: Model, names: Sequence[str], address: str) -> Generator[str | None, None, None]:
    """Process the files on a cluster, and yield what `Job.process` returns for each, as they finish."""
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"Cannot reach the Dask scheduler at {address!r}: {error}") from None
    # Dask logs pages of tracebacks when the scheduler goes away, which is reported below in one line.
    with silence_logging_cmgr(logging.CRITICAL), client:
        if names and not client.nthreads():
            warn("Waiting for the cluster's first worker.")
        # The model is put in the graph, not scattered, so that the scheduler can send it again if its worker dies.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            parcel = client.compute(dask.delayed(Parcel.of(model), traverse=False))
        waiting = iter(names)
        running = dict[Future, str]()
        finished = as_completed(loop=client.loop, with_results=True, raise_errors=False)

        def submit(count: int) -> None:
            for name in itertools.islice(waiting, count):
                # Dask would take a bare text for the key of another task, if there is one of that name.
                future = client.submit(_process, parcel, job, name.encode(errors="surrogateescape"), pure=False)
                running[future] = name
                finished.add(future)

        submit(_MOST_IN_FLIGHT)
        for future, outcome in finished:
            path = job.folder / running.pop(future)
            if isinstance(outcome, CancelledError):
                raise Error(f"The cluster at {address!r} dropped the job. The same command resumes it.")
            if future.status == "error":
                _, cause, _ = outcome
                if isinstance(cause, Error):
                    raise cause
                reason = "its workers died again and again." if isinstance(cause, KilledWorker) else repr(cause)
                outcome = f"{path}: {reason}"
            submit(1)
            yield outcome


def _process(parcel: Parcel, job: Job, name: bytes) -> str | None:
    return job.process(parcel.opened(_unchanged), name.decode(errors="surrogateescape"))


def _unchanged(model: Model) -> Model:
    """A parcel keeps what a function makes of its model. A folder job needs the model itself."""
    return model
