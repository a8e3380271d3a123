"""The op that pads a convolution's input with its own elements, for a `padding_mode` other than zeros."""

from typing import Literal

from tilewright.convolution.geometry import Window, slide
from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import AutoPad, DataFormat
from tilewright.ops.movement.arrangement import Pad
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.runtime.array import Array, Shape

PaddingMode = Literal["zeros", "reflect", "replicate", "circular"]
_PADS = {"reflect": Pad(mode="reflect"), "replicate": Pad(mode="edge"), "circular": Pad(mode="wrap")}


class OverWindows(Operator):
    """An op on the windows of a kernel of the size `taps`. Its other fields are those of `window_attributes`."""

    taps: Ints
    strides: Ints | None = None
    dilations: Ints | None = None
    pads_begin: Ints | None = None
    pads_end: Ints | None = None
    auto_pad: AutoPad = "none"

    def window(self, size: Shape) -> Window:
        return slide(size, self.taps, self.strides, self.dilations, self.pads_begin, self.pads_end, self.auto_pad)


class WindowPad(OverWindows, kind="WindowPad"):
    """A `Pad` whose widths are those of a sliding window. Under "same" with a stride, they follow the input's size."""

    mode: PaddingMode
    data_format: DataFormat

    def infer(self, x: Spec) -> Spec:
        pads = self._pads(x.shape)
        return _PADS[self.mode].infer(x, Spec.of_sizes(pads, (len(pads),), INT64))

    def lower(self, site: Site, x: Array) -> Array:
        pads = self._pads(x.shape)
        return _PADS[self.mode].lower(site, x, site.planner.numbers(pads, (len(pads),)))

    def _pads(self, shape: Shape) -> Shape:
        """What is added at the beginning of each axis, and then at the end of each."""
        if len(shape) != len(self.taps) + 2:
            raise InvalidArgumentError(
                f"the input has shape {shape}, but a kernel of {self.taps} needs {len(self.taps) + 2} axes."
            )
        is_ncx = self.data_format == "NCX"
        size = shape[2:] if is_ncx else shape[1:-1]
        window = self.window(size)
        if any(n == 0 and before + after > 0 for n, before, after in zip(size, window.padding, window.end_padding)):
            raise InvalidArgumentError(
                f"the input has shape {shape}, so padding_mode={self.mode!r} has nothing to copy."
            )
        if is_ncx:
            return (0, 0, *window.padding, 0, 0, *window.end_padding)
        return (0, *window.padding, 0, 0, *window.end_padding, 0)
