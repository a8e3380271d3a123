"""Ops on sequences of tensors, and on optionals."""

from itertools import accumulate, islice, pairwise

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.jit import BOOL, INT64
from tilewright.ops.checks import ANY, INTEGERS, axis_of, common_type, integers, scalar
from tilewright.ops.containers import BOX, Interpreted
from tilewright.ops.movement.indexing import Concat
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.runtime.array import Array
from tilewright.support.boxes import as_sequence, empty_optional, has_element, items_of

# Each piece is a Python object, and an empty tensor can have a huge axis.
_MOST_PIECES = 1 << 20


class SequenceConstruct(Interpreted, kind="SequenceConstruct"):
    def infer(self, *items: Spec) -> Spec:
        if items:
            common_type(ANY, *items)
        return BOX

    def execute(self, *items: np.ndarray) -> np.ndarray:
        return as_sequence(items)


class SequenceLength(Interpreted, kind="SequenceLength"):
    def infer(self, sequence: Spec) -> Spec:
        return Spec(INT64, ())

    def execute(self, sequence: np.ndarray) -> np.ndarray:
        return np.array(len(items_of(sequence)), INT64)


class SequenceAt(Interpreted, kind="SequenceAt"):
    def infer(self, sequence: Spec, position: Spec) -> Spec:
        return BOX

    def execute(self, sequence: np.ndarray, position: np.ndarray) -> np.ndarray:
        items = items_of(sequence)
        return items[position_in(len(items), position)]


class SequenceInsert(Interpreted, kind="SequenceInsert"):
    def infer(self, sequence: Spec, item: Spec, position: Spec | None = None) -> Spec:
        return BOX

    def execute(self, sequence: np.ndarray, item: np.ndarray, position: np.ndarray | None = None) -> np.ndarray:
        items = items_of(sequence)
        common_type(ANY, *map(Spec.of, (*islice(items, 1), item)))
        place = len(items) if position is None else position_in(len(items), position, may_be_end=True)
        return as_sequence(items.inserted(place, item))


class SequenceErase(Interpreted, kind="SequenceErase"):
    def infer(self, sequence: Spec, position: Spec | None = None) -> Spec:
        return BOX

    def execute(self, sequence: np.ndarray, position: np.ndarray | None = None) -> np.ndarray:
        items = list(items_of(sequence))
        del items[position_in(len(items), np.array(-1) if position is None else position)]
        return as_sequence(items)


class ConcatFromSequence(Interpreted, kind="ConcatFromSequence"):
    axis: int
    new_axis: bool = False

    def infer(self, sequence: Spec) -> Spec:
        return BOX

    def execute(self, sequence: np.ndarray) -> np.ndarray:
        items = tuple(items_of(sequence))
        if not items:
            raise InvalidArgumentError("the sequence is empty, so there is nothing to join.")
        if self.new_axis:
            items = tuple(np.expand_dims(item, axis_of(self.axis, item.ndim + 1)) for item in items)
        Concat(axis=self.axis).infer(*map(Spec.of, items))
        return np.concatenate(items, self.axis)


class SplitToSequence(Interpreted, kind="SplitToSequence"):
    """Cuts an axis into pieces. `split` lists their lengths, or is the length of all but the last. It defaults to 1."""

    axis: int = 0
    keepdims: bool = True

    def infer(self, x: Spec, split: Spec | None = None) -> Spec:
        return BOX

    def execute(self, x: np.ndarray, split: np.ndarray | None = None) -> np.ndarray:
        axis = axis_of(self.axis, x.ndim)
        lengths = None if split is None else Spec.of(split)
        edges = self.edges(Spec.of(x), lengths)
        pieces = [x.swapaxes(0, axis)[start:stop].swapaxes(0, axis) for start, stop in pairwise(edges)]
        return as_sequence([piece.squeeze(axis) for piece in pieces] if self.drops_axis(lengths) else pieces)

    def drops_axis(self, split: Spec | None) -> bool:
        """Whether the pieces lose the split axis.

        The standard ignores `keepdims` beside any `split`. ONNX Runtime obeys it if `split` is the number 1, which
        is how torch exports `unbind`.
        """
        return not self.keepdims and (split is None or (split.rank == 0 and integers(split, "split") == (1,)))

    def edges(self, x: Spec, split: Spec | None) -> list[int]:
        """Where each piece starts, and where the last one stops."""
        total = x.shape[axis_of(self.axis, x.rank)]
        lengths = (1,) if split is None else integers(split, "split")
        if split is not None and split.rank == 1:
            if min(lengths, default=0) >= 0 and sum(lengths) == total:
                return list(accumulate(lengths, initial=0))
        elif lengths[0] > 0:
            if total > _MOST_PIECES * lengths[0]:
                raise UnsupportedError(f"it would split shape {x.shape} into more than {_MOST_PIECES:,} pieces.")
            return [*range(0, total, lengths[0]), total]
        raise InvalidArgumentError(f"axis {self.axis} of shape {x.shape} cannot be split into lengths {lengths}.")


class SplitPiece(Operator, kind="SplitPiece"):
    """One item of a SplitToSequence, as a view. It needs no sequence, so it runs inside a plan."""

    axis: int
    keepdims: bool

    value_inputs = (1, 2)

    @property
    def _whole(self) -> SplitToSequence:
        return SplitToSequence(axis=self.axis, keepdims=self.keepdims)

    def infer(self, x: Spec, position: Spec, split: Spec | None = None) -> Spec:
        axis = axis_of(self.axis, x.rank)
        start, stop = self._span(x, position, split)
        length = () if self._whole.drops_axis(split) else (stop - start,)
        return Spec(x.dtype, (*x.shape[:axis], *length, *x.shape[axis + 1 :]))

    def lower(self, site: Site, x: Array, *indices: Array) -> Array:
        span = self._span(Spec(x.dtype, x.shape), *(Spec.of(each.numpy()) for each in indices))
        return x.sliced(axis_of(self.axis, x.rank), *span).view(site.specs[0].shape)

    def evaluate(self, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        specs = [Spec.of(each) for each in (x, *indices)]
        return x.take(range(*self._span(*specs)), self.axis).reshape(self.infer(*specs).shape)

    def _span(self, x: Spec, position: Spec, split: Spec | None = None) -> tuple[int, int]:
        assert position.value is not None
        edges = self._whole.edges(x, split)
        number = position_in(len(edges) - 1, position.value)
        return edges[number], edges[number + 1]


class EmptyOptional(Interpreted, kind="EmptyOptional"):
    def infer(self) -> Spec:
        return BOX

    def execute(self) -> np.ndarray:
        return empty_optional()


class OptionalHasElement(Interpreted, kind="OptionalHasElement"):
    def infer(self, optional: Spec) -> Spec:
        return Spec(BOOL, ())

    def execute(self, optional: np.ndarray) -> np.ndarray:
        return np.array(has_element(optional))


class OptionalGetElement(Interpreted, kind="OptionalGetElement"):
    def infer(self, optional: Spec) -> Spec:
        return BOX

    def execute(self, optional: np.ndarray) -> np.ndarray:
        if not has_element(optional):
            raise InvalidArgumentError("the optional is empty.")
        return optional


def position_in(length: int, position: np.ndarray, *, may_be_end: bool = False) -> int:
    """A position in a sequence, counted from the front."""
    common_type(INTEGERS, Spec.of(position))
    place = int(scalar(Spec.of(position), "the position"))
    last = length if may_be_end else length - 1
    if not -length <= place <= last:
        raise InvalidArgumentError(f"the position {place} is out of range for a sequence of {length} tensors.")
    return place + length if place < 0 else place
