"""Non-maximum suppression. A heap gives the boxes by falling score, to be tested against the kept boxes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.jit import BOOL, INT64, Builder, Value, View
from tilewright.kernels.loops import nest, product, share, walk
from tilewright.kernels.reductions.heap import Heap, HeapEntry, sort_key
from tilewright.kernels.reductions.long_rows import Piece
from tilewright.kernels.reductions.nonzero import sum_of_first


class Box(NamedTuple):
    top: Value
    left: Value
    bottom: Value
    right: Value

    @classmethod
    def load(cls, k: Builder, numbers: View, is_centred: bool) -> Box:
        """Load a box from its centre and size, or else from any two opposite corners."""
        a, b, c, d = (numbers.load(number) for number in range(4))
        if is_centred:
            return cls(a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5)
        return cls(k.minimum(a, c), k.minimum(b, d), k.maximum(a, c), k.maximum(b, d))

    @property
    def area(self) -> Value:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, k: Builder, other: Box) -> Value:
        """The intersection over the union."""
        height = k.minimum(self.bottom, other.bottom) - k.maximum(self.top, other.top)
        width = k.minimum(self.right, other.right) - k.maximum(self.left, other.left)
        shared = k.maximum(height, 0) * k.maximum(width, 0)
        return shared / (self.area + other.area - shared)


def suppress(k: Builder, dtype: np.dtype, is_centred: bool, has_least_score: bool, is_cut: bool) -> None:
    """selected[image, label, :counts[image, label]] are the boxes that are kept. A task takes `each` (image, label)s.

    `kept[4, :]` holds their sides, and `waiting[0]` is the size of the heap. A step tests one box from the heap.
    Scores that are NaN come last.
    """
    boxes = k.tensor("boxes", dtype, 3, contiguous=False)
    scores = k.tensor("scores", dtype, 3)
    selected = k.tensor("selected", INT64, 3)
    counts = k.tensor("counts", INT64, 2)
    most_boxes = k.tensor("most_boxes", INT64, 0).load()
    most_overlap = k.tensor("most_overlap", dtype, 0).load()
    least_score = k.tensor("least_score", dtype, 0).load() if has_least_score else None
    piece = k.record("piece", Piece, is_cut)
    heap_of = piece.state("heap", INT64, 2)
    kept_of = piece.state("kept", dtype, 2)
    waiting_of = piece.state("waiting", INT64, 1)
    each = k.size("each")
    length = k.index(scores.shape[2])
    lanes = k.target.lanes(dtype)

    def passes(score: Value) -> Value:
        return k.constant(1, BOOL, score.lanes) if least_score is None else score > least_score

    def collect_candidates(line: View, heap: Heap) -> Value:
        """Fill the heap with the boxes whose scores pass, and give their number."""
        size = k.variable(0)
        with k.loop(0, length, lanes) as start:
            has_candidate = ~k.all(~passes(line.vector(start, count=length - start)))
            with k.when(has_candidate), k.loop(start, k.minimum(start + lanes, length)) as box:
                score = line.load(box)
                key = k.select(score.equals(score), sort_key(k, score).astype(INT64), int(np.iinfo(INT64).min))
                heap.store(size.value, HeapEntry(key, box))
                size.value += passes(score).astype(INT64)
        heap.build(size.value)
        return size.value

    def is_suppressed(box: Box, kept: View, count: Value) -> Value:
        found = k.variable(k.constant(0, BOOL))
        start = k.variable(0)
        with k.repeat() as leave_if:
            leave_if(found.value | (start.value >= count))
            # Lanes past the last box load as boxes of no size, which overlap nothing.
            others = Box(*(kept.vector(side, start.value, count=count - start.value) for side in range(4)))
            found.value = ~k.all(~(others.overlap(k, box) > most_overlap))
            start.value += lanes
        return found.value

    with walk(k, *share(k, k.task, each, product(counts.shape)), counts.shape) as ((image, label), row):
        heap = Heap(k, heap_of(row), best_at_root=True)
        kept = kept_of(row)
        with k.when(piece.is_first):
            waiting_of(row).store(0, value=collect_candidates(scores[image, label], heap))
            counts.store(image, label, value=0)
        waiting = k.variable(waiting_of(row).load(0))
        count = k.variable(counts.load(image, label))
        left_for_later = k.maximum(waiting.value - piece.steps, 0)
        with k.repeat() as leave_if:
            leave_if(waiting.value.equals(left_for_later) | (count.value >= k.minimum(most_boxes, selected.shape[2])))
            candidate = heap.pop(waiting.value).position
            waiting.value -= 1
            box = Box.load(k, boxes[image, candidate], is_centred)
            with k.when(~is_suppressed(box, kept, count.value)):
                for side, value in enumerate(box):
                    kept.store(side, count.value, value=value)
                selected.store(image, label, count.value, value=candidate)
                count.value += 1
        waiting_of(row).store(0, value=waiting.value)
        counts.store(image, label, value=count.value)


def count_kept(k: Builder, dtype: np.dtype) -> None:
    """total[0] = the sum of the `counts`, or -1 if `most_overlap` is not from 0 to 1."""
    counts = k.tensor("counts", INT64, 1)
    most_overlap = k.tensor("most_overlap", dtype, 0).load()
    total = k.tensor("total", INT64, 1)
    is_valid = (most_overlap >= 0) & (most_overlap <= 1)
    total.store(0, value=k.select(is_valid, sum_of_first(k, counts, counts.shape[0]), -1))


def list_kept(k: Builder) -> None:
    """Write a row (image, label, box) for each box that `suppress` kept."""
    selected = k.tensor("selected", INT64, 3, contiguous=False)
    counts = k.tensor("counts", INT64, 2, contiguous=False)
    out = k.tensor("out", INT64, 2)
    row = k.variable(0)
    with nest(k, counts.shape) as (image, label), k.loop(counts.load(image, label)) as number:
        for column, value in enumerate((image, label, selected.load(image, label, number))):
            out.store(row.value, column, value=value)
        row.value += 1
