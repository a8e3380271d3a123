"""Ops on the sliding blocks of an image, other than plain convolutions and pools: DeformConv and Col2Im."""

import math
from typing import NamedTuple

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.sampling.point_sampling import deformed_patches
from tilewright.ops.attributes import Ints
from tilewright.ops.checks import FLOATS, NUMBERS, common_type, integers
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.ops.sampling.warping import check_image
from tilewright.routines.elementwise import apply, copy, reshaped, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.folding import fold
from tilewright.routines.matmul import multiply
from tilewright.runtime.array import Array, Shape, channels_last
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import typical

_LARGEST_STEP = 1 << 31
# Each band of a DeformConv is two calls in the plan.
_MOST_BANDS = 64


class BlockGeometry(NamedTuple):
    """How blocks of `taps` slide over an image."""

    taps: Shape
    strides: Shape
    dilations: Shape
    pads: Shape
    """The padding at the start of each axis."""
    padded: Shape
    grid: Shape
    """The number of blocks along each axis."""


class OverBlocks(Operator):
    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()

    def blocks(self, image: Shape, taps: Shape) -> BlockGeometry:
        rank = len(image)
        strides = self.strides or (1,) * rank
        dilations = self.dilations or (1,) * rank
        pads = self.pads or (0,) * 2 * rank
        has_rank = rank > 0 and len(taps) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
        steps = (*strides, *dilations)
        if not has_rank or min(*taps, *steps) < 1 or min(pads) < 0 or max(*steps, *pads) > _LARGEST_STEP:
            raise InvalidArgumentError(
                f"blocks of {taps} with strides {strides}, dilations {dilations} and pads {pads} "
                f"are not valid for an image of {image}."
            )
        padded = tuple(size + before + after for size, before, after in zip(image, pads, pads[rank:]))
        room = [size - (count - 1) * dilation - 1 for size, count, dilation in zip(padded, taps, dilations)]
        if any(size < 0 for size in (*image, *room)):
            raise InvalidArgumentError(
                f"a block of {taps} with dilations {dilations} does not fit an image of {image} with pads {pads}."
            )
        grid = tuple(left // stride + 1 for left, stride in zip(room, strides))
        return BlockGeometry(taps, strides, dilations, pads[:rank], padded, grid)


class DeformConv(OverBlocks, kind="DeformConv"):
    """A deformable convolution. It samples the patches of a band of pixels, and multiplies them while in the cache."""

    group: int = 1
    offset_group: int = 1
    kernel_shape: Ints = ()

    takes_epilogue = True

    def infer(self, x: Spec, weights: Spec, offsets: Spec, bias: Spec | None = None, mask: Spec | None = None) -> Spec:
        dtype = common_type(FLOATS, x, weights, offsets, bias, mask)
        check_image(x, "linear")
        batch, channels, *image = x.shape
        fits = min(self.group, self.offset_group, channels) > 0 and channels % self.offset_group == 0
        fits = fits and weights.rank == x.rank and self.kernel_shape in ((), weights.shape[2:])
        if not fits or weights.shape[1] * self.group != channels or weights.shape[0] % self.group:
            raise InvalidArgumentError(
                f"weights of shape {weights.shape} do not fit an input of shape {x.shape} with group={self.group}, "
                f"offset_group={self.offset_group} and kernel_shape={self.kernel_shape}."
            )
        blocks = self.blocks(tuple(image), weights.shape[2:])
        points = self.offset_group * math.prod(blocks.taps)
        for name, given, shape in (
            ("offset", offsets, (batch, points * len(image), *blocks.grid)),
            ("mask", mask, (batch, points, *blocks.grid)),
            ("bias", bias, weights.shape[:1]),
        ):
            if given is not None and given.shape != shape:
                raise InvalidArgumentError(f"the {name} has shape {given.shape}, but needs {shape}.")
        return Spec(dtype, (batch, weights.shape[0], *blocks.grid))

    def lower(
        self, site: Site, x: Array, weights: Array, offsets: Array, bias: Array | None = None, mask: Array | None = None
    ) -> Array:
        planner = site.planner
        order = channels_last(x.rank)
        shape = site.specs[0].shape
        blocks = self.blocks(x.shape[2:], weights.shape[2:])
        matrices = self._matrices(planner, weights)
        pixels = shape[0] * math.prod(blocks.grid)
        groups, depth, _ = matrices.shape
        planner.step.algorithm = "im2col"
        planner.step.flops = 2 * pixels * depth * shape[1]

        result = site.output(order)
        matrix = (pixels, shape[1])
        out = result.transposed(order).view(matrix)
        epilogue = site.epilogue.transposed(shape, order).after_adding(bias)
        whole = (shape[0], *blocks.grid, shape[1])
        operands = [reshaped(planner, operand.broadcast(whole), matrix) for operand in epilogue.operands]
        image = with_rows(planner, x.transposed(order))

        # The bands ignore the thread count, so the bits of the result do too.
        patch_bytes = typical(pixels * groups * depth) * x.dtype.itemsize
        bands = min(ceil_div(patch_bytes, planner.target.l2_bytes), _MOST_BANDS)
        for band in range(bands):
            start, stop = pixels * band // bands, pixels * (band + 1) // bands
            if stop > start:
                patches = self._patches(planner, image, offsets, mask, blocks, start, stop)
                band_epilogue = Epilogue(
                    epilogue.formula, tuple(operand.sliced(0, start, stop) for operand in operands)
                )
                _multiply_groups(planner, patches, matrices, out.sliced(0, start, stop), band_epilogue)
        return result

    def _matrices(self, planner: Planner, weights: Array) -> Array:
        """The weights as [group, tap and channel, output channel]."""
        out_channels, channels, *taps = weights.shape
        grouped = weights.view((self.group, out_channels // self.group, channels, *taps))
        source = grouped.transposed((0, *range(3, grouped.rank), 2, 1))
        dense = planner.prepare(source, "dense", source.shape, lambda planner, out: copy(planner, source, out))
        return dense.view((self.group, math.prod(taps) * channels, out_channels // self.group))

    def _patches(
        self,
        planner: Planner,
        image: Array,
        offsets: Array,
        mask: Array | None,
        blocks: BlockGeometry,
        start: int,
        stop: int,
    ) -> Array:
        """The patches of the output pixels from `start` to `stop`, as [group, pixel, tap and channel]."""
        rank = len(blocks.taps)
        taps = math.prod(blocks.taps)
        channels = image.shape[-1]
        pixels = stop - start
        patches = planner.empty((pixels, self.group, taps, channels // self.group), image.dtype)
        cycles = taps * (20 * self.offset_group + 2**rank * typical(channels) / planner.target.lanes(image.dtype))
        each = planner.share(pixels, cycles)
        planner.call(
            planner.kernel(deformed_patches, image.dtype, rank, mask is not None),
            ceil_div(pixels, each),
            x=image,
            patches=patches,
            offsets=_split_channels(offsets, self.offset_group, taps, rank),
            **({} if mask is None else {"mask": _split_channels(mask, self.offset_group, taps)}),
            taps=blocks.taps,
            strides=blocks.strides,
            dilations=blocks.dilations,
            pads=blocks.pads,
            first=start,
            piece=math.gcd(channels // self.group, channels // self.offset_group),
            each=each,
        )
        return patches.view((pixels, self.group, taps * channels // self.group)).transposed((1, 0, 2))


def _split_channels(x: Array, *sizes: int) -> Array:
    return x.view((x.shape[0], *sizes, *x.shape[2:]))


def _multiply_groups(planner: Planner, patches: Array, matrices: Array, out: Array, epilogue: Epilogue) -> None:
    """out[pixel, (group, channel)] = epilogue(patches[group, pixel, :] @ matrices[group, :, channel])."""
    groups, pixels, _ = patches.shape
    channels = matrices.shape[2]
    if groups == 1:
        return multiply(planner, patches, matrices, out, epilogue)
    sums = planner.empty((groups, pixels, channels), patches.dtype)
    shape = (pixels, groups, channels)
    multiply(planner, patches, matrices, sums, Epilogue())
    apply(
        planner,
        epilogue.formula,
        [sums.transposed((1, 0, 2)), *(x.view(shape) for x in epilogue.operands)],
        out.view(shape),
    )


class Col2Im(OverBlocks, kind="Col2Im"):
    """Adds x[batch, (channel, *tap), (*block)] into an image."""

    value_inputs = (1, 2)
    size_inputs = (1,)

    def infer(self, x: Spec, image_shape: Spec, block_shape: Spec) -> Spec:
        image = integers(image_shape, "image_shape")
        blocks = self.blocks(image, integers(block_shape, "block_shape"))
        taps = math.prod(blocks.taps)
        count = math.prod(blocks.grid)
        if x.rank != 3 or x.shape[1] % taps or x.shape[2] != count:
            raise InvalidArgumentError(f"the input has shape {x.shape}, but needs (batch, channels * {taps}, {count}).")
        return Spec(common_type(NUMBERS, x), (x.shape[0], x.shape[1] // taps, *image))

    def lower(self, site: Site, x: Array, image_shape: Array, block_shape: Array) -> Array:
        image = site.specs[0].shape[2:]
        blocks = self.blocks(image, integers(Spec.of(block_shape.numpy()), "block_shape"))
        out = fold(site.planner, x, blocks.grid, blocks.taps, blocks.strides, blocks.dilations, blocks.padded)
        for axis, (before, size) in enumerate(zip(blocks.pads, image), 2):
            out = out.sliced(axis, before, before + size)
        return out
