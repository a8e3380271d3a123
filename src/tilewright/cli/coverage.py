"""The sizes that `warm` and `compile` prepare a model for."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import Feeds, completed_inputs
from tilewright.cli.files.samples import Samples, ports_of
from tilewright.cli.terminal import show, warn
from tilewright.compiler.ranges import Range, RangedInput
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.loading.shapes import Coverage, Trial, checked_input, trials_of

# An input's name may look like a range too, but an equals sign follows it.
_RANGE = re.compile(r"(\d+):(\d+)(?![^=]*=)")
# An input whose values set a shape or choose a branch has no more elements.
_MOST_SIZES = 8


def trials_for(model: tw.Model, paths: Sequence[Path], shapes: Sequence[str], images: ImageOptions) -> list[Trial]:
    ports = ports_of(model, shapes)
    if not paths and not shapes:
        return trials_of(ports, None)
    return [
        list(map(checked_input, model.inputs, _ranged_inputs(ports, given, own_shapes)))
        for given in (_distinct_samples(ports, paths, images) if paths else [{}])
        for own_shapes in _shape_samples(shapes, len(ports) - len(given))
    ]


def _distinct_samples(ports: Sequence[TensorInfo], paths: Sequence[Path], images: ImageOptions) -> list[Feeds]:
    """The samples. A folder may hold thousands, so of those that would be planned alike only the first is kept."""
    samples = Samples(ports, paths, images)
    if not any(path.is_dir() for path in paths):
        return [feeds for _, feeds in samples]
    distinct: dict[Hashable, Feeds] = {}
    for _, feeds in samples:
        key = tuple((name, x.shape, x.tobytes() if x.size <= _MOST_SIZES else b"") for name, x in feeds.items())
        distinct.setdefault(key, feeds)
    return list(distinct.values())


def _shape_samples(shapes: Sequence[str], free_inputs: int) -> list[list[str]]:
    """The shapes of each sample. A shape for an input that has one already starts the next sample."""
    samples: list[list[str]] = [[]]
    for text in shapes:
        name = text.rpartition("=")[0]
        names = [each.rpartition("=")[0] for each in samples[-1]]
        if names and (len(names) >= free_inputs or name and name in names):
            samples.append([])
        samples[-1].append(text)
    return samples


def _ranged_inputs(ports: Sequence[TensorInfo], given: Feeds, shapes: Sequence[str]) -> list[RangedInput]:
    """The inputs as `completed_inputs` gives them, except that a size in `shapes` may be a range, such as 16:2000."""
    lowest, highest = ([_RANGE.sub(end, text) for text in shapes] for end in (r"\1", r"\2"))
    samples = completed_inputs(ports, given, lowest)
    largest = completed_inputs(ports, given, highest)
    inputs = []
    for port in ports:
        sample = samples[port.name]
        shape = list[int | Range]()
        names = port.shape if port.shape is not None and len(port.shape) == sample.ndim else [None] * sample.ndim
        for low, high, name in zip(sample.shape, largest[port.name].shape, names):
            if low > high:
                raise InvalidArgumentError(f"--shape has the range {low}:{high}, but its lower end must come first.")
            shape.append(low if low == high else Range(low, high, name if isinstance(name, str) else None))
        inputs.append(RangedInput(sample.dtype, tuple(shape), sample))
    return inputs


def _described(port: TensorInfo, x: RangedInput) -> str:
    return f"{port.name} {x.dtype if port.dtype is None else port.dtype}[{', '.join(map(str, x.shape))}]"


def show_coverage(path: Path, model: tw.Model, coverage: Coverage) -> None:
    for trial in coverage.accepted:
        show(f"{path}: ready for {', '.join(map(_described, model.inputs, trial))}")
    for caveat in coverage.caveats:
        warn(caveat)
