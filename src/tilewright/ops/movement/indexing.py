"""Ops that pick or join parts of tensors."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.sampling.gather import gather, gather_elements, reverse_sequences
from tilewright.ops.checks import ANY, INTEGERS, axis_of, common_rank, common_type
from tilewright.ops.movement.views import Span, Split
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import as_rows, copy, order_like, reshaped
from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical


class Concat(Operator, kind="Concat", public=True):
    """Joins tensors along an axis. Where it can, the plan writes each input straight into its part of the result."""

    axis: int

    def infer(self, first: Spec, *others: Spec) -> Spec:
        axis = axis_of(self.axis, first.rank)
        inputs = (first, *others)
        # An input that adds nothing may have any other sizes, as in ONNX Runtime. An empty key-value cache is one.
        model = next((x for x in inputs if x.rank == first.rank and x.shape[axis] != 0), first)
        before = model.shape[:axis]
        after = model.shape[axis + 1 :]
        for x in inputs:
            if x.rank != first.rank or (x.shape[axis] != 0 and x.shape != (*before, x.shape[axis], *after)):
                raise InvalidArgumentError(
                    f"the shapes {model.shape} and {x.shape} differ on an axis other than {axis}."
                )
        return Spec(common_type(ANY, *inputs), (*before, sum(x.shape[axis] for x in inputs), *after))

    def implied_ranks(self, ranks: Sequence[int | None]) -> Sequence[int | None]:
        return [common_rank(ranks)] * len(ranks)

    def lower(self, site: Site, *inputs: Array) -> Array:
        largest = max(inputs, key=lambda x: (not x.is_constant, typical(x.size)))
        out = site.joined(order_like(largest, site.specs[0].shape))
        axis = axis_of(self.axis, out.rank)
        start = 0
        for x in inputs:
            copy(site.planner, x, out.sliced(axis, start, start + x.shape[axis]))
            start += x.shape[axis]
        return out

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([x for x in inputs if x.shape[self.axis] != 0] or inputs[:1], self.axis)


class Rejoin(Concat):
    """A Concat whose input at `position` stands for all the parts of a Split. It checks what that Split would have."""

    position: int
    parts: int
    uneven: bool
    sizes: Shape

    def infer(self, first: Spec, *others: Spec) -> Spec:
        split = Split(axis=self.axis, parts=self.parts, uneven=self.uneven)
        split.infer((first, *others)[self.position], Spec.of(np.array(self.sizes, np.int64)))
        return super().infer(first, *others)


class Gather(Operator, kind="Gather"):
    axis: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        axis = axis_of(self.axis, x.rank)
        common_type(INTEGERS, indices)
        if indices.value is not None:
            check_indices(indices.value, x.shape, axis)
        return Spec(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def lower(self, site: Site, x: Array, indices: Array) -> Array:
        planner = site.planner
        axis = axis_of(self.axis, x.rank)
        shape = site.specs[0].shape
        span = _as_span(indices.numpy(), x.shape[axis]) if indices.is_constant else None
        if span is not None:
            return x.sliced(axis, span.start, span.stop, span.step).view(shape)

        # The indices' axes take the place in memory of the axis that they index.
        order = x.order
        added = indices.rank - 1
        place = order.index(axis)
        moved = [other + added * (other > axis) for other in order]
        out_order = [*moved[:place], *range(axis, axis + indices.rank), *moved[place + 1 :]]
        out = site.output(out_order)
        x = x.transposed(order)
        outer = math.prod(x.shape[:place])
        inner = math.prod(x.shape[place + 1 :])
        rows = reshaped(planner, indices, (1, indices.size, 1)).broadcast((outer, indices.size, 1))
        _gather_rows(planner, as_rows(planner, x, (outer, x.shape[place], inner)), rows, out.transposed(out_order))
        return out

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.take(x, indices.astype(np.int64), self.axis)


class GatherElements(Operator, kind="GatherElements"):
    axis: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        axis = element_axis(self.axis, x, indices)
        if indices.value is not None:
            check_indices(indices.value, x.shape, axis)
        return Spec(x.dtype, indices.shape)

    def lower(self, site: Site, x: Array, indices: Array) -> Array:
        planner = site.planner
        out = site.output()
        kernel = planner.kernel(gather_elements, x.dtype, indices.dtype, x.rank, axis_of(self.axis, x.rank))
        each = planner.share(out.size, 4)
        planner.call(kernel, ceil_div(out.size, each), x=x, out=out, indices=indices, each=each)
        return out

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return x[element_index(indices, self.axis)]


class GatherND(Operator, kind="GatherND"):
    """Gathers slices. The indices' last axis holds a position on the input's axes after its `batch_dims`."""

    batch_dims: int = 0

    def infer(self, x: Spec, indices: Spec) -> Spec:
        common_type(INTEGERS, indices)
        first = self.batch_dims
        if not 0 <= first < indices.rank or not 1 <= indices.shape[-1] <= x.rank - first:
            raise InvalidArgumentError(
                f"indices of shape {indices.shape} do not fit the shape {x.shape} with batch_dims={first}."
            )
        if x.shape[:first] != indices.shape[:first]:
            raise InvalidArgumentError(f"the shapes {x.shape} and {indices.shape} differ in their {first} batch axes.")
        if indices.value is not None:
            for number in range(indices.shape[-1]):
                check_indices(indices.value[..., number], x.shape, first + number)
        return Spec(x.dtype, (*indices.shape[:-1], *x.shape[first + indices.shape[-1] :]))

    def lower(self, site: Site, x: Array, indices: Array) -> Array:
        planner = site.planner
        out = site.output()
        source, rows = self._flat_shapes(x.shape, indices.shape)
        _gather_rows(planner, as_rows(planner, x, source), reshaped(planner, indices, rows), out)
        return out

    def evaluate(self, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
        source, rows = self._flat_shapes(x.shape, indices.shape)
        picked = x.reshape(source)[np.arange(rows[0])[:, None], *np.moveaxis(indices.reshape(rows), -1, 0)]
        return picked.reshape((*indices.shape[:-1], *x.shape[self.batch_dims + rows[-1] :]))

    def _flat_shapes(self, x: Shape, indices: Shape) -> tuple[Shape, Shape]:
        """The input as [batch, indexed axes..., row], and the indices as [batch, row, position]."""
        first = self.batch_dims
        depth = indices[-1]
        batch = math.prod(x[:first])
        row = math.prod(x[first + depth :])
        return (batch, *x[first : first + depth], row), (batch, math.prod(indices[first:-1]), depth)


class ReverseSequence(Operator, kind="ReverseSequence"):
    """Reverses the first `lengths[item]` steps of each item of a batch."""

    batch_axis: int = 1
    time_axis: int = 0

    def infer(self, x: Spec, lengths: Spec) -> Spec:
        common_type(INTEGERS, lengths)
        if {self.batch_axis, self.time_axis} != {0, 1} or x.rank < 2:
            raise InvalidArgumentError(
                f"batch_axis and time_axis are {self.batch_axis} and {self.time_axis}, "
                f"but must be the first two axes of shape {x.shape}."
            )
        if lengths.shape != (x.shape[self.batch_axis],):
            raise InvalidArgumentError(
                f"sequence_lens has shape {lengths.shape}, but the batch is {x.shape[self.batch_axis]}."
            )
        return Spec(x.dtype, x.shape)

    def lower(self, site: Site, x: Array, lengths: Array) -> Array:
        planner = site.planner
        out = site.output()
        order = (self.batch_axis, self.time_axis, 2)
        shape = (*x.shape[:2], math.prod(x.shape[2:]))
        rows = math.prod(x.shape[:2])
        each = planner.share(rows, 4 + 2 * typical(shape[2]) / planner.target.lanes(x.dtype))
        planner.call(
            planner.kernel(reverse_sequences, x.dtype, lengths.dtype),
            ceil_div(rows, each),
            x=as_rows(planner, x, shape).transposed(order),
            out=out.view(shape).transposed(order),
            lengths=lengths,
            each=each,
        )
        return out

    def evaluate(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        longest = x.shape[self.time_axis]
        if ((lengths < 0) | (lengths > longest)).any():
            raise InvalidArgumentError(f"sequence_lens is {lengths}, but each must be from 0 to {longest}.")
        times = np.arange(longest)[:, None]
        ends = lengths.astype(np.int64)
        sources = np.where(times < ends, ends - 1 - times, times)
        return x.swapaxes(0, self.time_axis)[sources, np.arange(len(ends))].swapaxes(0, self.time_axis)


def check_indices(indices: np.ndarray, shape: Shape, axis: int) -> None:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -shape[axis] <= index < shape[axis]:
            raise InvalidArgumentError(f"the index {index} is out of range for axis {axis} of shape {shape}.")


def element_axis(axis: int, x: Spec, indices: Spec) -> int:
    """Check indices that each stand for one element, and count their axis from the front."""
    axis = axis_of(axis, x.rank)
    common_type(INTEGERS, indices)
    if indices.rank != x.rank or any(n > x.shape[other] for other, n in enumerate(indices.shape) if other != axis):
        raise InvalidArgumentError(
            f"indices of shape {indices.shape} must lie within the shape {x.shape} on every axis but {axis}."
        )
    return axis


def element_index(indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """NumPy's index for the elements that `indices` name along `axis`."""
    index: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


def _as_span(indices: np.ndarray, size: int) -> Span | None:
    """The indices as a span, if they are evenly spaced."""
    positions = indices.reshape(-1).astype(np.int64)
    if positions.min() < 0 <= positions.max():
        positions %= int(size)
    first = int(positions[0])
    last = int(positions[-1])
    step = int(positions[1]) - first if positions.size > 1 else 1
    if not step or (np.diff(positions) != step).any():
        return None
    origin = size if first < 0 else 0
    return Span(origin + first, origin + last + step, step)


def _gather_rows(planner: Planner, x: Array, indices: Array, out: Array) -> None:
    batch, rows, depth = indices.shape
    length = x.shape[-1]
    each = planner.share(batch * rows, 4 + 2 * typical(length) / planner.target.lanes(x.dtype))
    kernel = planner.kernel(gather, x.dtype, indices.dtype, depth, length == 1)
    out = out.view((batch, rows, length))
    planner.call(kernel, ceil_div(batch * rows, each), x=x, out=out, indices=indices, each=each)
