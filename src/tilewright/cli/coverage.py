"""The sizes that `warm` and `compile` prepare a model for."""

import re
from collections.abc import Sequence
from pathlib import Path

import tilewright as tw
from tilewright.cli.files.inputs import sample_inputs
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
    return [list(map(checked_input, model.inputs, _ranged_inputs(model.inputs, paths or [], shapes or [])))]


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
    if not coverage.is_certain:
        warn("Some of this model's shapes depend on its data. They were only sampled, so a kernel may be missing.")
