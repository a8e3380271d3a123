"""The sizes that `warm` and `compile` prepare a model for."""

import re
from collections.abc import Sequence
from pathlib import Path

import tilewright as tw
from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import read_inputs, sample_inputs
from tilewright.cli.terminal import show, warn
from tilewright.compiler.ranges import Range, RangedInput
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.loading.shapes import Coverage, Trial, checked_input, trials_of

# An input's name may look like a range too, but an equals sign follows it.
_RANGE = re.compile(r"(\d+):(\d+)(?![^=]*=)")


def trials_for(model: tw.Model, paths: Sequence[Path] | None, shapes: Sequence[str] | None) -> list[Trial]:
    if not paths and not shapes:
        return trials_of(model.inputs, None)
    return [
        list(map(checked_input, model.inputs, _ranged_inputs(model.inputs, own_paths, own_shapes)))
        for own_paths, given in _file_samples(model.inputs, paths or [])
        for own_shapes in _shape_samples(shapes or [], len(model.inputs) - given)
    ]


def _file_samples(ports: Sequence[TensorInfo], paths: Sequence[Path]) -> list[tuple[list[Path], int]]:
    """The files of each sample, and how many inputs they give. A file that no longer fits starts the next sample."""
    samples: list[tuple[list[Path], int]] = [([], 0)]
    named = set[str]()
    for path in paths:
        names = read_inputs(ports, [path], ImageOptions()).keys() if path.suffix.lower() == ".npz" else set[str]()
        count = len(names) or 1
        files, given = samples[-1]
        if files and (given + count > len(ports) or not named.isdisjoint(names)):
            samples.append(([path], count))
            named = set(names)
        else:
            samples[-1] = [*files, path], given + count
            named.update(names)
    return samples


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


def _ranged_inputs(ports: Sequence[TensorInfo], paths: Sequence[Path], shapes: Sequence[str]) -> list[RangedInput]:
    """The inputs as `sample_inputs` finds them, except that a size in `shapes` may be a range, such as 16:2000."""
    lowest, highest = ([_RANGE.sub(end, text) for text in shapes] for end in (r"\1", r"\2"))
    samples = sample_inputs(ports, paths, lowest)
    largest = sample_inputs(ports, paths, highest)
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
