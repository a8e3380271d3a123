"""`tilewright warm`: compile a model's kernels into the cache, as when an image is built."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.cli.info import describe_cache
from tilewright.cli.inputs import Feeds, describe_inputs, has_range, ranged_inputs, sample_inputs
from tilewright.cli.options import Exact, ModelPath, SamplePaths, Shapes, Threads
from tilewright.cli.terminal import format_shape, show, warn
from tilewright.compiler.ranges import RangedInput, cover
from tilewright.dtypes import computed_type, widened
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.jit import cache
from tilewright.model import runner_of

# Small, usual and large images take different algorithms. Networks that halve a size five times accept all of these.
_IMAGE_SIDES, _VOLUME_SIDES = (64, 224, 640), (32, 64)


def warm(
    model_path: ModelPath,
    paths: SamplePaths = None,
    shapes: Shapes = None,
    threads: Threads = None,
    exact: Exact = False,
) -> None:
    """Compile a model's kernels into the cache, so that later processes start fast.

    A size in --shape may be a range, as in 1,3,48,16:2000.
    """
    _check_cache()
    model = tw.load(model_path, threads=threads, exact=exact)
    if any(map(has_range, shapes or [])):
        _warm_ranges(model_path, model, ranged_inputs(model.inputs, paths or [], shapes or []))
    else:
        _warm_samples(model_path, model, paths or [], shapes or [])
    # The disk may have filled meanwhile.
    _check_cache()
    show(f"Cache: {describe_cache()}")


def _warm_ranges(model_path: Path, model: tw.Model, inputs: Sequence[RangedInput]) -> None:
    is_certain = cover(runner_of(model), [_as_computed(port, x) for port, x in zip(model.inputs, inputs)])
    described = (f"{port.name} {x.dtype}[{', '.join(map(str, x.shape))}]" for port, x in zip(model.inputs, inputs))
    show(f"{model_path}: ready for {', '.join(described)}")
    if not is_certain:
        warn("Some of this model's shapes depend on its data. They were only sampled, so a kernel may be missing.")


def _as_computed(port: TensorInfo, x: RangedInput) -> RangedInput:
    """The input, checked against what the file states, and in the type that the kernels take."""
    stated = x.shape if port.shape is None else port.shape
    if len(stated) != len(x.shape) or any(type(own) is int and own != size for own, size in zip(stated, x.shape)):
        raise tw.InvalidArgumentError(
            f"The input {port.name!r} is given the shape [{', '.join(map(str, x.shape))}], "
            f"but the model takes {format_shape(port.shape or ())}."
        )
    if port.is_sequence or port.dtype not in (None, x.dtype):
        wanted = "a sequence" if port.is_sequence else port.dtype
        raise tw.InvalidArgumentError(f"The input {port.name!r} is given as {x.dtype}, but the model takes {wanted}.")
    return RangedInput(computed_type(x.dtype), x.shape, None if x.sample is None else widened(x.sample))


def _warm_samples(model_path: Path, model: tw.Model, paths: Sequence[Path], shapes: Sequence[str]) -> None:
    trials = [model.inputs] if paths or shapes else _guesses(model.inputs)
    failures = []
    for ports in trials:
        try:
            feeds = sample_inputs(ports, paths, shapes)
            _run(model, feeds)
            show(f"{model_path}: ready for {describe_inputs(feeds)}")
        except tw.Error as error:
            failures.append(error)
    if len(failures) == len(trials):
        hint = " These sizes were guessed: give an input file or --shape." * (len(trials) > 1)
        raise type(failures[-1])(f"{failures[-1]}{hint}")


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
