"""Checks that a program treats a tile as it treats the whole image, by inferring its shapes once with open sizes.

Each size that the check relies on is compared with what it has to be. Where the algebra of sizes does not settle such
a comparison, it leaves a guard, which every tile and the whole image must then meet.
"""

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.compiler.inference import MOST_ELEMENTS, infer_node
from tilewright.compiler.program import Node
from tilewright.compiler.shape_arithmetic import pinned
from tilewright.dask.tracking import Tracking, cut_axes, element_reads
from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.ops.movement.arrangement import Pad
from tilewright.ops.movement.shapes import Squeeze
from tilewright.ops.movement.views import Slice
from tilewright.ops.operator import Operator, Spec
from tilewright.sizes.program import extract_program
from tilewright.sizes.rounding import round_up
from tilewright.sizes.size import Size, Trace, size_hint

# Shapes are inferred at no more than this beyond the shortest tile. A Resize pins a size that float32 could round.
_MOST_HINT = 1024


class _TileTrace(Trace):
    """Keeps the guards that decide whether a tile is treated alike, each with the node that it came from."""

    def __init__(self) -> None:
        super().__init__()
        self.node: Node | None = None
        self.keeps_only_equations = False
        self.guarded: list[Node | None] = []

    def guard(self, name: str, left: Size | int, right: Size | int) -> None:
        if name == "equal" or not self.keeps_only_equations:
            count = len(self.operations)
            super().guard(name, left, right)
            self.guarded += [self.node] * (len(self.operations) - count)


def check_tile_sizes(whole: Tracking, tile_sizes: Sequence[Collection[int]]) -> None:
    """Refuse an op that would treat a tile otherwise. There are sizes for the batch and for each spatial axis."""
    trace = _TileTrace()
    shape = list(whole.given.shape)
    samples: list[list[int]] = []
    for axis, tiles, alignment, shortest in zip(cut_axes(len(shape)), tile_sizes, whole.alignments(), whole.shortest()):
        sizes = {shape[axis], *tiles}
        hint = shape[axis]
        if axis > 0:
            # One size more than is needed, so that a small array shows what a large one would be refused for.
            sizes.add(shape[axis] + alignment)
            hint = max(tiles) + alignment
            hint -= round_up(max(hint - shortest - alignment - _MOST_HINT, 0), alignment)
        sizes.add(hint)
        if len(sizes) > 1:
            # The sizes differ by multiples of the alignment. Written so, their divisions by strides simplify.
            least = min(sizes)
            multiples = sorted((size - least) // alignment for size in sizes)
            multiple = (hint - least) // alignment
            shape[axis] = least + alignment * trace.variable(multiple, multiple, 0, multiples[-1])
            samples.append(multiples)

    _infer(whole, Spec(whole.given.dtype, tuple(shape)), trace)
    verdicts = extract_program(trace, [])[0].verdicts(np.meshgrid(*samples, sparse=True))
    for node, verdict in zip(trace.guarded, verdicts, strict=True):
        if not np.all(verdict):
            raise _refusal(node)


def _infer(whole: Tracking, tile: Spec, trace: _TileTrace) -> None:
    """Infer a tile's shapes, and compare them with what the tracks predict."""
    program = whole.program
    specs = {tensor: Spec.of(value) for tensor, value in program.constants.items()} | {program.inputs[0]: tile}
    growth = [tile.shape[axis] - size for axis, size in zip(cut_axes(tile.rank), whole.sizes)]
    for node in program.nodes:
        has_pixels = node.outputs[0] in whole.tracks
        trace.node = node
        # The inequalities of an op on pixels set apart cases that give the same result, such as a map of one pixel.
        # But a Squeeze may drop that axis, and arithmetic on sizes may branch on anything.
        trace.keeps_only_equations = has_pixels and not isinstance(node.operator, Squeeze)
        try:
            specs.update(zip(node.outputs, infer_node(node, specs, MOST_ELEMENTS, sets_shape=True)))
        except InvalidArgumentError as error:
            space = [size_hint(size) for size in tile.shape[2:]]
            raise UnsupportedError(f"{error} It holds a size, and so fails on an input of size {space}.") from None
        if has_pixels and not (_follows_tracks(node, specs, whole, growth) and _has_same_operands(node, specs, whole)):
            raise _refusal(node)


def _follows_tracks(node: Node, specs: dict[int, Spec], whole: Tracking, growth: Sequence[int]) -> bool:
    """Whether the node's outputs grow with the input along the tracked axes, by their steps, and along no other."""
    for tensor in node.outputs:
        expected = list(whole.specs[tensor].shape)
        for track, pixels in zip(whole.tracks[tensor], growth):
            expected[track.axis] += pixels * track.step.denominator // track.step.numerator
        if specs[tensor].shape != tuple(expected):
            return False
    return True


def _has_same_operands(node: Node, specs: dict[int, Spec], whole: Tracking) -> bool:
    """Whether the values that the node takes from the image's size are those of the whole image. This pins them."""
    reads = element_reads(node)
    for number, tensor in enumerate(node.inputs):
        if tensor in reads and tensor in whole.from_sizes and not _sets_only_shape(node.operator, number):
            value = pinned(specs[tensor]).value
            if value is None or not np.array_equal(value, np.asarray(whole.specs[tensor].value), equal_nan=True):
                return False
    return True


def _sets_only_shape(operator: Operator, number: int) -> bool:
    """Whether an input shows fully in the output's shape. A Pad's widths and a Slice's starts also move the pixels."""
    return number in operator.size_inputs and not (isinstance(operator, Pad | Slice) and number == 1)


def _refusal(node: Node | None) -> UnsupportedError:
    return UnsupportedError(f"{node}: what it does depends on the size of the whole image, so a tile would differ.")
