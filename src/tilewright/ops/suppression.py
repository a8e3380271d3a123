"""NonMaxSuppression, in two ops: one whose results have fixed shapes, and one that lists the boxes that it kept."""

import math

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.jit import INT64
from tilewright.kernels.reductions.heap import sift_cycles
from tilewright.kernels.reductions.suppression import count_kept, list_kept, suppress
from tilewright.ops.checks import FLOATS, INTEGERS, common_type, integers
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import with_rows
from tilewright.routines.long_rows import LongRows
from tilewright.routines.reduce import converted
from tilewright.runtime.array import Array
from tilewright.sizes.size import maximum, minimum, typical

# The time to test a box against one vector of kept ones, which takes a division.
_OVERLAP_CYCLES = 8


class NonMaxSuppression(Operator, kind="NonMaxSuppression"):
    """For each image and class, keeps boxes by falling score, except boxes that overlap a kept one.

    It gives selected[image, class, :] and counts[image, class], and then the total of the counts.
    What follows a row's count is not defined.
    """

    center_point_box: bool = False
    """Whether a box is its centre and size. Otherwise it is any two opposite corners."""

    def output_count(self) -> int:
        return 3

    def infer(
        self,
        boxes: Spec,
        scores: Spec,
        most: Spec | None = None,
        overlap: Spec | None = None,
        least: Spec | None = None,
    ) -> list[Spec]:
        common_type(FLOATS, boxes, scores)
        if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise InvalidArgumentError(
                f"boxes and scores have shapes {boxes.shape} and {scores.shape}, "
                "but need (batch, boxes, 4) and (batch, classes, boxes)."
            )
        for name, x in {"max_output_boxes_per_class": most, "iou_threshold": overlap, "score_threshold": least}.items():
            if x is not None and math.prod(x.shape) != 1:
                raise InvalidArgumentError(f"{name} has shape {x.shape}, but must be one number.")
        if overlap is not None and overlap.value is not None and not 0 <= overlap.value.item() <= 1:
            raise InvalidArgumentError(f"iou_threshold is {overlap.value.item()}, but must be from 0 to 1.")
        room = scores.shape[2] if most is not None else 0
        if most is not None:
            common_type(INTEGERS, most)
            room = room if most.value is None else minimum(room, maximum(most.value.item(), 0))
        return [Spec(INT64, (*scores.shape[:2], room)), Spec(INT64, scores.shape[:2]), Spec(INT64, (1,))]

    def largest_count(self, boxes: Spec, scores: Spec, *limits: Spec | None) -> int:
        selected, _, _ = self.infer(boxes, scores, *limits)
        return math.prod(selected.shape)

    def lower(
        self,
        site: Site,
        boxes: Array,
        scores: Array,
        most: Array | None = None,
        overlap: Array | None = None,
        least: Array | None = None,
    ) -> list[Array]:
        planner = site.planner
        dtype = boxes.dtype
        images, classes, length = scores.shape
        selected = site.output()
        counts = site.output(number=1)
        total = site.output(number=2)

        def number(x: Array | None, dtype: np.dtype) -> Array:
            return Array.of(np.zeros((), dtype)) if x is None else converted(planner, x.view(()), dtype)

        most_overlap = number(overlap, dtype)
        room = selected.shape[2]
        box_cycles = sift_cycles(typical(length)) + _OVERLAP_CYCLES * typical(room) / planner.target.lanes(dtype)
        work = LongRows(planner, images * classes, length, box_cycles)
        work.call(
            planner.kernel(suppress, dtype, self.center_point_box, least is not None, work.is_cut),
            # How many boxes pass is not known here, so there are many tasks for the threads to even out.
            each=planner.share(images * classes, 4 * typical(length), each_thread=16),
            boxes=boxes,
            scores=with_rows(planner, scores),
            selected=selected,
            counts=counts,
            most_boxes=number(most, INT64),
            most_overlap=most_overlap,
            **({} if least is None else {"least_score": number(least, dtype)}),
            heap=work.state((length, 2), INT64),
            kept=work.state((4, room), dtype),
            waiting=work.state((1,), INT64),
        )
        flat_counts = counts.view((images * classes,))
        planner.call(planner.kernel(count_kept, dtype), 1, counts=flat_counts, most_overlap=most_overlap, total=total)
        return [selected, counts, total]


class NonMaxSuppressionRows(Operator, kind="NonMaxSuppressionRows"):
    """What NonMaxSuppression kept, as rows of (image, class, box). A negative total reports a bad threshold."""

    value_inputs = size_inputs = (2,)

    def infer(self, selected: Spec, counts: Spec, total: Spec) -> Spec:
        (rows,) = integers(total, "the total")
        if rows < 0:
            raise InvalidArgumentError("iou_threshold must be from 0 to 1.")
        return Spec(INT64, (rows, 3))

    def lower(self, site: Site, selected: Array, counts: Array, total: Array) -> Array:
        out = site.output()
        site.planner.call(site.planner.kernel(list_kept), 1, selected=selected, counts=counts, out=out)
        return out
