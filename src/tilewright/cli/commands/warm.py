"""`tilewright warm`: compile a model's kernels into the cache, as when an image is built."""

import tilewright as tw
from tilewright.cli.commands.info import describe_cache
from tilewright.cli.coverage import show_coverage, trials_for
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.image_options import DEFAULT_IMAGES, takes_images
from tilewright.cli.options import Exact, ModelPath, Precision, SamplePaths, Shapes, Threads
from tilewright.cli.terminal import show
from tilewright.jit import cache
from tilewright.loading.shapes import cover_trials
from tilewright.model import runner_of
from tilewright.runtime.pool import thread_pool


@takes_images
def warm(
    model_path: ModelPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    images: ImageOptions = DEFAULT_IMAGES,
    threads: Threads = None,
    exact: Exact = False,
    precision: Precision = None,
) -> None:
    """Compile a model's kernels into the cache, so that later processes start fast.

    A size in --shape may be a range, as in 1,3,48,16:2000. An input that is given again starts another sample.
    """
    _check_cache()
    model = tw.load(model_path, threads=threads, exact=exact, precision=precision)
    coverage = cover_trials(runner_of(model), trials_for(model, paths or [], shapes or [], images))
    # A model with no weights to pack has not needed the pool's kernels yet.
    thread_pool(1)
    show_coverage(model_path, model, coverage)
    # The disk may have filled meanwhile.
    _check_cache()
    show(f"Cache: {describe_cache()}")


def _check_cache() -> None:
    if fault := cache.write_fault():
        raise tw.Error(f"The kernel cache cannot be written: {fault}. Set TILEWRIGHT_CACHE to a folder that can.")
