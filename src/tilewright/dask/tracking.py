"""Follows the image's axes through a program at one size, and proves that a tile of another size behaves alike."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.compiler.control_flow import If
from tilewright.compiler.inference import MOST_ELEMENTS, infer_node, shaping_tensors
from tilewright.compiler.program import Node, Program
from tilewright.dask.reach import Track, WindowMap
from tilewright.dask.rules import Effect, Use, effect_of
from tilewright.errors import UnsupportedError, blame
from tilewright.ops.casts import CastLike
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.movement.shapes import ShapeOf, SizeOf
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Shape

Tracks = tuple[Track, ...]
"""One for the batch, and one for each spatial axis."""

# A value that is computed from the image's size, and is larger than this, is taken to be a map.
_FEW_ELEMENTS = 1 << 14


class NodeTrace(NamedTuple):
    """All that a node's work depends on, apart from the image and the constants."""

    node: Node
    effects: list[Effect]
    tracks: Tracks
    shapes: list[Shape]
    operands: list[bytes]
    """The values that it takes from the image's size."""


@dataclass(frozen=True)
class ShapeTrace:
    """A program at one size of input. Lists have an entry for the batch, and one for each spatial axis."""

    program: Program
    given: Spec
    visits: list[NodeTrace]
    specs: dict[int, Spec]
    tracks: dict[int, Tracks]
    """Those of every tensor that depends on the pixels."""

    @classmethod
    def of(cls, program: Program, given: Spec, whole: "ShapeTrace | None" = None) -> "ShapeTrace":
        """Refuses the first op that is not local, or that treats this input otherwise than it does `whole`."""
        specs = {tensor: Spec.of(value) for tensor, value in program.constants.items()} | {program.inputs[0]: given}
        trace = cls(program, given, [], specs, {program.inputs[0]: tuple(map(Track, cut_axes(given.rank)))})
        shaping = shaping_tensors(program)
        # The tensors that are computed from the image's size, and not from its pixels.
        sized: set[int] = set()
        for node in program.nodes:
            if isinstance(node.operator, If) or node.operator.is_dynamic or node.operator.is_random:
                raise UnsupportedError(f"{node}: it is not known to work on neighbourhoods alone.")
            most = _FEW_ELEMENTS if shaping.isdisjoint(node.outputs) else MOST_ELEMENTS
            specs.update(zip(node.outputs, infer_node(node, specs, most)))
            reads = node.reads[:1] if isinstance(node.operator, CastLike) else node.reads
            if isinstance(node.operator, ShapeOf | SizeOf):
                sized.update(node.outputs)
            elif any(tensor in trace.tracks for tensor in reads):
                with blame(node):
                    trace._visit(node, reads, sized)
                    if whole is not None:
                        cuts = [size - part for size, part in zip(whole.sizes, trace.sizes)]
                        _check_alike(whole.visits[len(trace.visits) - 1], trace.visits[-1], cuts)
            elif not sized.isdisjoint(reads):
                sized.update(node.outputs)
        return trace

    @property
    def sizes(self) -> list[int]:
        return [self.given.shape[axis] for axis in cut_axes(self.given.rank)]

    def alignments(self) -> list[int]:
        """A tile starts on a multiple of these, where every tensor has an element."""
        return [math.lcm(*(track.step.numerator for track in tracks)) for tracks in zip(*self.tracks.values())]

    def shortest(self) -> list[int]:
        """The least size of a tile in which every tensor has an element clear of the halo, and what Pads copy."""
        least = [1] * len(self.sizes)
        for tensor, mirrored in self._mirrored():
            for number, (axis, step, before, after) in enumerate(self.tracks[tensor]):
                spare = self.specs[tensor].shape[axis] - before - after - mirrored[number] - 1
                least[number] = max(least[number], math.ceil(self.sizes[number] - spare * step))
        return least

    def bytes_per_pixel(self) -> float:
        """The size of the largest tensor, for each pixel of the input."""
        largest = max(math.prod(self.specs[x].shape) * self.specs[x].dtype.itemsize for x in self.tracks)
        return largest / math.prod(self.sizes)

    def _mirrored(self) -> Iterator[tuple[int, list[int]]]:
        """Each tensor that depends on the pixels, with how many of its elements a Pad copies on each axis."""
        yield from ((tensor, [0] * len(self.sizes)) for tensor in self.tracks)
        for visit in self.visits:
            if (tensor := visit.node.reads[0]) in self.tracks:
                maps = [visit.effects[0].maps.get(track.axis) for track in self.tracks[tensor]]
                yield tensor, [axis_map.mirrored if isinstance(axis_map, WindowMap) else 0 for axis_map in maps]

    def _visit(self, node: Node, reads: list[int], sized: set[int]) -> None:
        inputs = [None if x is None else self.specs[x] for x in node.inputs]
        out = self.specs[node.outputs[0]]
        if any(self.specs[tensor].rank != out.rank for tensor in node.outputs) or 0 in out.shape:
            raise UnsupportedError("its results are not all maps of the image.")
        effects = []
        arrivals = []
        operands = []
        for number, tensor in enumerate(node.inputs):
            if tensor in self.tracks and tensor in reads:
                tracks = self.tracks[tensor]
                effects.append(effect_of(node.operator, Use(inputs, number, tuple(t.axis for t in tracks), out)))
                arrivals.append([_follow(track, effects[-1], self.specs[tensor], out) for track in tracks])
            # An input that sets a shape is not an operand: the op's rule has read it, so it shows in the effects.
            elif tensor in sized and number not in node.operator.value_inputs:
                if (value := self.specs[tensor].value) is None:
                    raise UnsupportedError(f"its input {number} is made from the size of the whole image.")
                operands.append(value.tobytes())
        tracks = tuple(map(_joined, zip(*arrivals)))
        self._check_operands(node, tracks)
        self.tracks.update(dict.fromkeys(node.outputs, tracks))
        self.visits.append(NodeTrace(node, effects, tracks, [self.specs[x].shape for x in node.outputs], operands))

    def _check_operands(self, node: Node, tracks: Tracks) -> None:
        """The image may not be broadcast along its own axes, and all else has to be."""
        if isinstance(node.operator, Elementwise):
            out = self.specs[node.outputs[0]].shape
            for tensor, shape in zip(node.reads, node.operator.aligned(*(self.specs[x] for x in node.reads))):
                sizes = (1,) * (len(out) - len(shape)) + shape
                if any(sizes[track.axis] != (out[track.axis] if tensor in self.tracks else 1) for track in tracks):
                    raise UnsupportedError(f"its operand of shape {shape} does not follow the pixels of {out}.")


def cut_axes(rank: int) -> list[int]:
    """All but the channels."""
    return [0, *range(2, rank)]


def _follow(track: Track, effect: Effect, x: Spec, out: Spec) -> Track:
    place = effect.places.get(track.axis, track.axis)
    if axis_map := effect.maps.get(track.axis):
        track = axis_map.follow(track, x.shape[track.axis], out.shape[place])
    return track._replace(axis=place)


def _joined(tracks: Tracks) -> Track:
    axes, steps, befores, afters = zip(*tracks)
    if len({*axes}) > 1 or len({*steps}) > 1:
        raise UnsupportedError("it is global: it joins pixels from different places in the image.")
    return Track(axes[0], steps[0], max(befores), max(afters))


def _check_alike(visit: NodeTrace, other: NodeTrace, cuts: list[int]) -> None:
    """`other` is the same node on an input that is shorter by `cuts`."""
    shapes = [list(shape) for shape in visit.shapes]
    for shape in shapes:
        for track, cut in zip(visit.tracks, cuts):
            shape[track.axis] -= int(cut / track.step)
    if visit._replace(shapes=list(map(tuple, shapes))) != other:
        raise UnsupportedError("what it does depends on the size of the whole image, so a tile would differ.")
