"""Follows the image's axes through a program, to find each tensor's scale and the halo that a tile needs."""

import math
from collections.abc import Iterator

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

Tracks = tuple[Track, ...]
"""A track for the batch, and one for each spatial axis."""

# A value that is computed from the image's size, and is larger than this, is taken to be a map.
_FEW_ELEMENTS = 1 << 14


class Tracking:
    """A program on the whole image. Lists have an entry for the batch, and one for each spatial axis.

    Making one refuses the first op that is not local.
    """

    def __init__(self, program: Program, given: Spec) -> None:
        (image,) = program.inputs
        self.program = program
        self.given = given
        self.specs = {tensor: Spec.of(value) for tensor, value in program.constants.items()} | {image: given}
        self.tracks: dict[int, Tracks] = {image: tuple(map(Track, cut_axes(given.rank)))}
        """The tracks of every tensor that depends on the pixels."""
        self.from_sizes: set[int] = set()
        """The tensors that are computed from the image's size, and not from its pixels."""
        self._effects: list[tuple[int, Effect]] = []
        """A tensor with tracks, and what an op does to it, for each such use."""
        shaping = shaping_tensors(program)
        for node in program.nodes:
            if isinstance(node.operator, If) or node.operator.is_dynamic or node.operator.is_random:
                raise UnsupportedError(f"{node}: it is not known to work on neighbourhoods alone.")
            most = _FEW_ELEMENTS if shaping.isdisjoint(node.outputs) else MOST_ELEMENTS
            self.specs.update(zip(node.outputs, infer_node(node, self.specs, most)))
            reads = element_reads(node)
            if isinstance(node.operator, ShapeOf | SizeOf):
                self.from_sizes.update(node.outputs)
            elif any(tensor in self.tracks for tensor in reads):
                with blame(node):
                    self._visit(node, reads)
            elif not self.from_sizes.isdisjoint(reads):
                self.from_sizes.update(node.outputs)

    @property
    def sizes(self) -> list[int]:
        return [self.given.shape[axis] for axis in cut_axes(self.given.rank)]

    def alignments(self) -> list[int]:
        """For each axis, the distance between the pixels at which every tensor has an element. Tiles start there."""
        return [math.lcm(*(track.step.numerator for track in tracks)) for tracks in zip(*self.tracks.values())]

    def shortest(self) -> list[int]:
        """The least size of a tile in which every tensor has an element clear of the halo and of what Pads copy."""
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
        for tensor, effect in self._effects:
            maps = [effect.maps.get(track.axis) for track in self.tracks[tensor]]
            yield tensor, [axis_map.mirrored if isinstance(axis_map, WindowMap) else 0 for axis_map in maps]

    def _visit(self, node: Node, reads: list[int]) -> None:
        """Find the tracks of the outputs of a node that reads pixels."""
        inputs = [None if x is None else self.specs[x] for x in node.inputs]
        out = self.specs[node.outputs[0]]
        if any(self.specs[tensor].rank != out.rank for tensor in node.outputs) or 0 in out.shape:
            raise UnsupportedError("its results are not all maps of the image.")
        arrivals = []
        for number, tensor in enumerate(node.inputs):
            if tensor in self.tracks and tensor in reads:
                tracks = self.tracks[tensor]
                effect = effect_of(node.operator, Use(inputs, number, tuple(track.axis for track in tracks), out))
                self._effects.append((tensor, effect))
                arrivals.append([_follow(track, effect, self.specs[tensor], out) for track in tracks])
            elif tensor in self.from_sizes and self.specs[tensor].value is None:
                raise UnsupportedError(f"its input {number} is made from the size of the whole image.")
        tracks = tuple(map(_joined, zip(*arrivals)))
        self._check_operands(node, tracks)
        self.tracks.update(dict.fromkeys(node.outputs, tracks))

    def _check_operands(self, node: Node, tracks: Tracks) -> None:
        """Along the tracked axes, pixels may not be broadcast, and every other operand has to be."""
        if isinstance(node.operator, Elementwise):
            out = self.specs[node.outputs[0]].shape
            for tensor, shape in zip(node.reads, node.operator.aligned(*(self.specs[x] for x in node.reads))):
                sizes = (1,) * (len(out) - len(shape)) + shape
                if any(sizes[track.axis] != (out[track.axis] if tensor in self.tracks else 1) for track in tracks):
                    raise UnsupportedError(f"its operand of shape {shape} does not follow the pixels of {out}.")


def cut_axes(rank: int) -> list[int]:
    """The axes of the input that tiles are cut along: all but the channels."""
    return [0, *range(2, rank)]


def element_reads(node: Node) -> list[int]:
    """The inputs whose elements the node reads. A CastLike reads only the type of its second."""
    return node.reads[:1] if isinstance(node.operator, CastLike) else node.reads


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
