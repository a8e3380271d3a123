"""The gradient of the padding that a `padding_mode` other than zeros adds."""

from collections.abc import Iterator

from tilewright.kernels.elementwise.formula import Formula
from tilewright.layers.padding import WindowPad
from tilewright.ops.checks import image_order, integers
from tilewright.ops.gradients.checks import check_upstream
from tilewright.ops.operator import Site, Spec
from tilewright.routines.elementwise import apply, copy
from tilewright.routines.reduce import reduce
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner

_ADD = Formula.of("add", 2)


class WindowPadBackward(WindowPad, kind="WindowPadBackward"):
    """Adds the gradient of each copy in the padding to that of its source. The second input is the unpadded shape."""

    value_inputs = (1,)
    size_inputs = (1,)

    def infer(self, dy: Spec, shape: Spec) -> Spec:  # type: ignore[override]
        x = Spec(dy.dtype, integers(shape, "the input's shape"))
        check_upstream(dy, super().infer(x))
        return x

    def lower(self, site: Site, dy: Array, shape: Array) -> Array:  # type: ignore[override]
        planner = site.planner
        sizes = site.specs[0].shape
        order = image_order(self.data_format, dy.shape)
        sums = planner.empty(dy.shape, dy.dtype, order)
        copy(planner, dy, sums)
        pads = self._pads(sizes)
        for axis in order[1:-1]:
            before = pads[axis]
            after = pads[dy.rank + axis]
            # The end is the beginning of the reversed axis.
            reversed_sums = sums.sliced(axis, sums.shape[axis] - 1, -1, -1)
            self._fold_beginning(planner, sums, axis, before, sizes[axis])
            self._fold_beginning(planner, reversed_sums, axis, after, sizes[axis])
            sums = sums.sliced(axis, before, before + sizes[axis])
        return sums

    def _fold_beginning(self, planner: Planner, sums: Array, axis: int, width: int, size: int) -> None:
        """Add the first `width` positions of an axis to those among the next `size` that they are copies of."""
        if width == 0:
            return
        if self.mode == "replicate" or size == 1:
            edge = sums.sliced(axis, width, width + 1)
            apply(planner, _ADD, [edge, reduce(planner, sums.sliced(axis, 0, width), [axis], "add")], edge)
            return
        for nearest, length, source, step in self._runs(width, size):
            copies = sums.sliced(axis, nearest, nearest - length, -1)
            sources = sums.sliced(axis, width + source, width + source + step * length, step)
            apply(planner, _ADD, [sources, copies], sources)

    def _runs(self, width: int, size: int) -> Iterator[tuple[int, int, int, int]]:
        """The runs of padding, from the input outward: the first position, the length, its source, and their step."""
        is_circular = self.mode == "circular"
        period = size if is_circular else size - 1
        goes_up = not is_circular
        while width > 0:
            length = min(width, period)
            yield (width - 1, length, 1, 1) if goes_up else (width - 1, length, period - 1, -1)
            width -= length
            goes_up = not is_circular and not goes_up
