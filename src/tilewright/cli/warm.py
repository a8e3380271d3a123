"""`tilewright warm`: compile a model's kernels into the cache, as when an image is built."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import tilewright as tw
from tilewright.cli.info import describe_cache
from tilewright.cli.inputs import Feeds, describe_inputs, sample_inputs
from tilewright.cli.options import Exact, ModelPath, SamplePaths, Shapes, Threads
from tilewright.cli.terminal import show
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.jit import cache

# Small, usual and large images take different algorithms. Networks that halve a size five times accept all of these.
_IMAGE_SIDES, _VOLUME_SIDES = (64, 224, 640), (32, 64)


def warm(
    model_path: ModelPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    threads: Threads = None,
    exact: Exact = False,
) -> None:
    """Compile a model's kernels into the cache, so that later processes start fast."""
    _check_cache()
    model = tw.load(model_path, threads=threads, exact=exact)
    trials = [model.inputs] if paths or shapes else _guesses(model.inputs)
    failures = []
    for ports in trials:
        try:
            feeds = sample_inputs(ports, paths or [], shapes or [])
            _run(model, feeds)
            show(f"{model_path}: ready for {describe_inputs(feeds)}")
        except tw.Error as error:
            failures.append(error)
    if len(failures) == len(trials):
        hint = " These sizes were guessed: give an input file or --shape." * (len(trials) > 1)
        raise type(failures[-1])(f"{failures[-1]}{hint}")
    # The disk may have filled meanwhile.
    _check_cache()
    show(f"Cache: {describe_cache()}")


def _check_cache() -> None:
    if fault := cache.write_fault():
        raise tw.Error(f"The kernel cache cannot be written: {fault}. Set TILEWRIGHT_CACHE to a folder that can.")


def _run(model: tw.Model, feeds: Feeds) -> None:
    model.run(feeds)
    # NaN sends a run to a second plan, without Winograd. A model that turns its data into indices may refuse it.
    with contextlib.suppress(tw.Error):
        model.run({name: np.full_like(x, np.nan) if x.dtype.kind in "fV" else x for name, x in feeds.items()})


def _guesses(ports: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
    """The inputs with their open sizes fixed, in a few ways."""
    most_open = max((sum(type(size) is not int for size in (port.shape or ())[1:]) for port in ports), default=0)
    if not most_open:
        return [list(ports)]
    has_volume = most_open > 2 and any(len(port.shape or ()) > 4 for port in ports)
    return [[_fixed(port, side) for port in ports] for side in (_VOLUME_SIDES if has_volume else _IMAGE_SIDES)]


def _fixed(port: TensorInfo, side: int) -> TensorInfo:
    if port.shape is None:
        return port
    guesses = (1, 3, side, side) if len(port.shape) == 4 else (1, *[side] * len(port.shape))
    return replace(port, shape=tuple(size if type(size) is int else guess for size, guess in zip(port.shape, guesses)))
