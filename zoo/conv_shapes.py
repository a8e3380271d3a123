"""Reads lists of convolution problems in the notation of oneDNN's benchdnn, such as `mb1_ic3oc64_ih224kh7sh2ph3`."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Sizes = tuple[int, ...]

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "onednn" / "conv_shapes"
_KEY = r"g|mb|ic|oc|[ioksdp][dhw]"
_LINE = re.compile(rf"((?:_|(?:{_KEY})-?\d+)+)(?:n(.*))?")


@dataclass(frozen=True)
class ConvShape:
    """One problem, in the usual conventions: channels are summed over the groups, and dilation 1 is dense."""

    batch: int
    groups: int
    channels: int
    out_channels: int
    size: Sizes
    """The input's size, less whatever a negative padding crops."""
    taps: Sizes
    strides: Sizes
    dilations: Sizes
    pads_begin: Sizes
    pads_end: Sizes
    out_size: Sizes
    name: str = field(default="", compare=False)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.out_size) * math.prod(self.weight_shape)

    @property
    def input_shape(self) -> Sizes:
        """The input's shape, in the format NCX."""
        return (self.batch, self.channels, *self.size)

    @property
    def weight_shape(self) -> Sizes:
        """The weights' shape, in the format OIX."""
        return (self.out_channels, self.channels // self.groups, *self.taps)

    def keywords(self) -> dict[str, Any]:
        """What `tw.conv` needs besides the arrays."""
        padding = tuple(zip(self.pads_begin, self.pads_end))
        return {"stride": self.strides, "padding": padding, "dilation": self.dilations, "groups": self.groups}

    def __str__(self) -> str:
        words = [f"{self.channels}->{self.out_channels}", f"on {_joined(self.size)}", f"kernel {_joined(self.taps)}"]
        for label, values in (("stride", self.strides), ("dilation", self.dilations), ("groups", (self.groups,))):
            if max(values) > 1:
                words.append(f"{label} {_joined(values)}")
        return " ".join(words)


def read_shapes(name: str, folder: Path = FOLDER) -> list[ConvShape]:
    """The problems of the list `resnet_50`, or `shapes_resnet_50`, in the file's order."""
    text = (folder / f"shapes_{name.removeprefix('shapes_')}").read_text(encoding="utf-8")
    lines = (line.partition("#")[0].strip() for line in text.splitlines())
    return [parse_shape(line) for line in lines if line]


def parse_shape(line: str) -> ConvShape:
    if not (match := _LINE.fullmatch(line)):
        raise ValueError(f"{line!r} is not a convolution in benchdnn's notation.")
    values = {key: int(number) for key, number in re.findall(rf"({_KEY})(-?\d+)", match[1])}
    named = "".join(axis for axis in "dhw" if any(kind + axis in values for kind in "ioksdp"))
    # A lone height stands for a square, and a lone depth for a cube.
    axes = {"h": "hh", "d": "ddd"}.get(named, named)
    if missing := [key for key in ("ic", "oc", *(k + axis for axis in axes or "w" for k in "ik")) if key not in values]:
        raise ValueError(f"{line!r} gives no {missing[0]}.")
    size, taps, strides, dilations, begin, end, out_size = zip(*(_axis(values, axis) for axis in axes))
    counts = (values.get("mb", 2), values.get("g", 1), values["ic"], values["oc"])
    return ConvShape(*counts, size, taps, strides, dilations, begin, end, out_size, (match[2] or "").strip('"'))


def _axis(values: dict[str, int], axis: str) -> Sizes:
    """The size, taps, stride, dilation, begin and end padding, and output size. Divisions truncate, as in C."""
    size = values["i" + axis]
    taps = values["k" + axis]
    stride = values.get("s" + axis, 1)
    dilation = values.get("d" + axis, 0) + 1
    span = (taps - 1) * dilation + 1
    if "o" + axis in values:
        out_size = values["o" + axis]
        begin = values.get("p" + axis, int(((out_size - 1) * stride - size + span) / 2))
    else:
        begin = values.get("p" + axis, 0)
        out_size = int((size - span + 2 * begin) / stride) + 1
    end = (out_size - 1) * stride - size + span - begin
    size = size + min(begin, 0) + min(end, 0)
    begin = max(begin, 0)
    end = max(end, 0)
    if size < 1:
        # Every window lies in the padding. One element that none reaches keeps the input from being empty.
        size = 1
        begin = (out_size - 1) * stride + span
    return size, taps, stride, dilation, begin, end, out_size


def _joined(values: Sizes) -> str:
    return "x".join(map(str, values))
