"""Finding an array for each of a model's inputs: from files, or made up for a timing."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from tilewright.cli.files.images import ImageOptions, Shape, load_image
from tilewright.cli.options import parse_sizes
from tilewright.cli.terminal import format_shape
from tilewright.errors import InvalidArgumentError, blame
from tilewright.frontends.onnx.tensors import TensorInfo

Feeds = dict[str, np.ndarray]


def read_inputs(ports: Sequence[TensorInfo], paths: Sequence[Path], options: ImageOptions) -> Feeds:
    """Arrays in .npz files go to the inputs of their names. Other files fill the remaining inputs in order."""
    feeds: Feeds = {}
    for path in sorted(paths, key=lambda path: path.suffix.lower() != ".npz"):
        with blame(path):
            free = [port for port in ports if port.name not in feeds]
            if not free:
                raise InvalidArgumentError(f"no input is left for this file. The model's inputs are {_names(ports)}.")
            if path.suffix.lower() not in (".npy", ".npz"):
                content: np.ndarray | Feeds = load_image(path, free[0].shape, _dtype(free[0]), options)
            else:
                content = _read_arrays(path)
            for name, array in (content if isinstance(content, dict) else {free[0].name: content}).items():
                _check_is_free(name, ports, feeds.keys())
                feeds[name] = array
    return feeds


def completed_inputs(ports: Sequence[TensorInfo], given: Feeds, shapes: Sequence[str]) -> Feeds:
    """Every input, in the model's order: as `given`, and otherwise seeded random data."""
    feeds = dict(given)
    chosen = {name: array.shape for name, array in feeds.items()}
    for text in shapes:
        with blame(f"--shape {text}"):
            name, _, sizes = text.rpartition("=")
            name = name or _next_to_shape([port for port in ports if port.name not in chosen])
            _check_is_free(name, ports, chosen.keys())
        chosen[name] = parse_sizes("--shape", sizes)
    symbols = {
        declared: size
        for port in ports
        for declared, size in zip(port.shape or (), chosen.get(port.name, ()))
        if isinstance(declared, str)
    }
    random = np.random.default_rng(0)
    for port in ports:
        if port.name not in feeds:
            shape = chosen[port.name] if port.name in chosen else _default_shape(port, symbols)
            feeds[port.name] = _make_up(random, port, shape)
    return {port.name: feeds[port.name] for port in ports}


def describe_inputs(feeds: Feeds) -> str:
    return ", ".join(f"{name} {array.dtype}{format_shape(array.shape)}" for name, array in feeds.items())


def _read_arrays(path: Path) -> np.ndarray | Feeds:
    import zipfile

    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                return np.lib.format.read_array(file, allow_pickle=False)
            with zipfile.ZipFile(file) as archive:
                return {
                    member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member), allow_pickle=False)
                    for member in archive.namelist()
                }
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the file: {error.strerror or error}") from None
    # A damaged file raises whatever the header's tokenizer or the archive's decompressor happens to.
    except Exception as error:
        raise InvalidArgumentError(f"it is not a readable {path.suffix} file: {error}") from None


def _check_is_free(name: str, ports: Sequence[TensorInfo], taken: Collection[str]) -> None:
    if all(port.name != name for port in ports):
        raise InvalidArgumentError(f"the model has no input {name!r}. Its inputs are {_names(ports)}.")
    if name in taken:
        raise InvalidArgumentError(f"the input {name!r} is given twice.")


def _next_to_shape(free: Sequence[TensorInfo]) -> str:
    """The input that a `--shape` with no name is for: the first whose shape is open, or else the first."""
    if not free:
        raise InvalidArgumentError("every input of the model has a shape already.")
    return next((port for port in free if not _is_fixed(port.shape)), free[0]).name


def _is_fixed(shape: Shape | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _default_shape(port: TensorInfo, symbols: dict[str, int]) -> tuple[int, ...]:
    """The declared shape, with an open batch size taken as 1. Other sizes decide the time, so none is guessed."""
    sizes = [symbols.get(size) if isinstance(size, str) else size for size in port.shape or ()]
    if port.shape is None or None in sizes[1:]:
        declared = "no declared shape" if port.shape is None else f"the shape {format_shape(port.shape)}"
        example = ",".join(str(size or (224 if axis else 1)) for axis, size in enumerate(sizes or (1, 3, None, None)))
        raise InvalidArgumentError(
            f"The input {port.name!r} has {declared}. Give an input file, or its sizes: --shape {port.name}={example}"
        )
    return tuple(1 if size is None else size for size in sizes)


def _make_up(random: np.random.Generator, port: TensorInfo, shape: tuple[int, ...]) -> np.ndarray:
    dtype = _dtype(port)
    try:
        if dtype == np.uint8:
            return random.integers(0, 256, shape, np.uint8)
        # Other integers are indices or counts, where a random value would be out of range.
        if dtype.kind in "iub":
            return np.ones(shape, dtype)
        return random.standard_normal(shape, np.float32).astype(dtype, copy=False)
    except (ValueError, MemoryError) as error:
        raise InvalidArgumentError(f"Cannot make the input {port.name!r}, {format_shape(shape)}: {error}") from None


def _dtype(port: TensorInfo) -> np.dtype:
    return np.dtype(np.float32) if port.dtype is None else port.dtype


def _names(ports: Sequence[TensorInfo]) -> str:
    return ", ".join(repr(port.name) for port in ports) or "none"
