"""How a window slides over an input. Every op and front end resolves its padding here."""

from dataclasses import dataclass, fields
from typing import Literal

from tilewright.errors import InvalidArgumentError
from tilewright.runtime.array import Shape
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import maximum, typical
from tilewright.support.forking import cached_property

# Keeps every product of a position and a stride far inside 64 bits.
_LARGEST = 1 << 31

Rounding = Literal["floor", "ceil", "ceil_past_input"]
"""How a pool treats a last step that is shorter than its stride. See `_pool_windows`."""


@dataclass(frozen=True)
class Window:
    """On each axis, output o reads the inputs o * stride - padding + tap * dilation, for each tap below `taps`."""

    size: Shape
    taps: Shape
    strides: Shape
    dilations: Shape
    padding: Shape
    end_padding: Shape
    out_size: Shape

    @property
    def rank(self) -> int:
        return len(self.size)

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether each output reads the input at its own position, and no other."""
        # The test ignores the sizes, so that its answer is the same for all the sizes of a class.
        return {*self.taps, *self.strides} == {1} and not any(self.padding + self.end_padding)

    def typical(self) -> "Window":
        """The window at the representative of its class of sizes."""
        return Window(*[typical(getattr(self, field.name)) for field in fields(self)])

    def arguments(self) -> dict[str, Shape]:
        """The fields of a kernel's `Sliding`."""
        return {
            "taps": self.taps,
            "strides": self.strides,
            "dilations": self.dilations,
            "padding": self.padding,
            "out_size": self.out_size,
        }


def per_axis(name: str, values: Shape | None, rank: int, default: int, least: int = -_LARGEST) -> Shape:
    """An attribute with one number for each spatial axis, checked."""
    if values is None:
        return (default,) * rank
    if len(values) != rank:
        raise InvalidArgumentError(f"{name} is {values}, but the input has {rank} spatial axes.")
    if any(not least <= value <= _LARGEST for value in values):
        raise InvalidArgumentError(f"{name} is {values}, but each must be from {least} to {_LARGEST}.")
    return values


def slide(
    size: Shape,
    taps: Shape,
    strides: Shape | None = None,
    dilations: Shape | None = None,
    pads_begin: Shape | None = None,
    pads_end: Shape | None = None,
    auto_pad: str = "none",
    rounding: Rounding | None = None,
) -> Window:
    """Resolve the padding, and find the output's size. `auto_pad` is none, valid, same_upper or same_lower.

    Only a pool has a `rounding`. Without one, every window lies inside the padded input, and there is at least one.
    """
    rank = len(size)
    taps = per_axis("the kernel's size", taps, rank, 1, 1)
    strides = per_axis("strides", strides, rank, 1, 1)
    dilations = per_axis("dilations", dilations, rank, 1, 1)
    spans = tuple((count - 1) * dilation + 1 for count, dilation in zip(taps, dilations))
    if auto_pad in ("same_upper", "same_lower"):
        totals = [_same_padding(*axis) for axis in zip(size, strides, spans)]
        begin = tuple((total + (auto_pad == "same_lower")) // 2 for total in totals)
        end = tuple(total - before for total, before in zip(totals, begin))
    elif auto_pad == "valid":
        begin = end = (0,) * rank
    else:
        begin = per_axis("pads_begin", pads_begin, rank, 0)
        end = per_axis("pads_end", pads_end, rank, 0)

    out_size = []
    for n, span, stride, before, after in zip(size, spans, strides, begin, end):
        slack = n + before + after - span
        if rounding is None:
            count = slack // stride + 1
            fewest = 1
        else:
            count = _pool_windows(slack, stride, n + before, rounding)
            fewest = 0
        if count < fewest and n != 0:
            padded = tuple(n + before + after for n, before, after in zip(size, begin, end))
            raise InvalidArgumentError(
                f"the kernel spans {spans}, which does not fit the padded input of size {padded}."
            )
        out_size.append(max(count, 0))
    return Window(size, taps, strides, dilations, begin, end, tuple(out_size))


def _same_padding(size: int, stride: int, span: int) -> int:
    """The padding at both ends together that gives ceil(size / stride) windows."""
    if stride == 1:
        return span - 1
    return maximum(0, (ceil_div(size, stride) - 1) * stride + span - size)


def _pool_windows(slack: int, stride: int, input_end: int, rounding: Rounding) -> int:
    """The number of a pool's windows, where the padded input is `slack` longer than one window.

    `floor` rounds toward zero, as ONNX Runtime and oneDNN do, so an input that is short by less than a stride still has
    one window. `ceil` adds a window for a partial step, unless it would start at `input_end` or later, in the padding.
    `ceil_past_input` adds that one too.
    """
    if rounding == "floor":
        return 1 + slack // stride if slack >= 0 or input_end == 0 else 1 - (-slack) // stride
    count = 1 + (slack + stride - 1) // stride
    if rounding == "ceil" and (count - 1) * stride >= input_end:
        return count - 1
    return count


def spread(
    size: Shape,
    taps: Shape,
    strides: Shape | None = None,
    dilations: Shape | None = None,
    pads_begin: Shape | None = None,
    pads_end: Shape | None = None,
    auto_pad: str = "none",
    output_padding: Shape | None = None,
    out_size: Shape | None = None,
) -> Window:
    """`slide` for a transposed convolution, whose padding crops the output. A stated `out_size` sets the padding."""
    rank = len(size)
    taps = per_axis("the kernel's size", taps, rank, 1, 1)
    strides = per_axis("strides", strides, rank, 1, 1)
    dilations = per_axis("dilations", dilations, rank, 1, 1)
    axes = zip(size, taps, strides, dilations, per_axis("output_padding", output_padding, rank, 0, 0))
    whole = tuple((n - 1) * stride + (count - 1) * dilation + 1 + extra for n, count, stride, dilation, extra in axes)
    if out_size is not None or auto_pad in ("same_upper", "same_lower"):
        wanted = per_axis("output_shape", out_size or tuple(n * stride for n, stride in zip(size, strides)), rank, 0, 0)
        begin = tuple(max(0, full - n + (auto_pad != "same_upper")) // 2 for full, n in zip(whole, wanted))
        end = tuple(full - n - before for full, n, before in zip(whole, wanted, begin))
    elif auto_pad == "valid":
        begin = end = (0,) * rank
    else:
        begin = per_axis("pads_begin", pads_begin, rank, 0)
        end = per_axis("pads_end", pads_end, rank, 0)
    cropped = tuple(full - before - after for full, before, after in zip(whole, begin, end))
    if any(length < 1 and n != 0 for length, n in zip(cropped, size)):
        raise InvalidArgumentError(f"the padding {begin} and {end} leaves nothing of an output of size {whole}.")
    return Window(size, taps, strides, dilations, begin, end, tuple(max(length, 0) for length in cropped))
