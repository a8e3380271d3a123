"""Convolution by overlap-save on planes: y = F⁻¹(F(x) * conj(F(w))) for each block x, less the part that wrapped.

The weights are real, so two blocks go through together, as the real and the imaginary part of one.
"""

import numpy as np

from tilewright.jit import Builder, Value, View
from tilewright.kernels.convolution.fft_butterflies import Complex, as_tiles
from tilewright.kernels.convolution.planes.blocks import BlockOptions, BlockOutput, Blocks, Terms
from tilewright.kernels.convolution.planes.copying import RANK
from tilewright.kernels.convolution.planes.fft_check import BlockCheck, Results
from tilewright.kernels.convolution.planes.spectra import BlockTransform
from tilewright.kernels.convolution.transform_check import least_square
from tilewright.kernels.loops import pieces, product, share


def spectra_on_planes(k: Builder, dtype: np.dtype) -> None:
    """Transform `each` filters: out[filter, plane, :] is conj(F(w)) / points, and then the sum of w², in a vector."""
    terms = k.record("terms", Terms, dtype)
    transform = k.record("transform", BlockTransform, dtype)
    out = k.tensor("out", dtype, 3)
    each = k.size("each")
    padded = k.scratch("padded", dtype, RANK + 2)

    lanes = k.target.lanes(dtype)
    scale = 1 / (transform.points * lanes).astype(dtype)
    elements = padded.as_line(dtype)
    # Every filter sets the same elements, and leaves the rest at 0.
    with k.loop(0, 2 * padded.strides[0], lanes) as place:
        elements.store(place, value=k.zeros(dtype))
    with k.loop(*share(k, k.task, each, out.shape[0])) as number:
        start = terms.filter(number // terms.filters, number % terms.filters)
        with k.loop(terms.count) as term:
            elements.store(terms.input_offset(term), value=terms.weight(start, term))
        spectra = as_tiles(out[number])
        with k.loop(out.shape[1]) as plane:
            squares = transform.forward(padded[0, plane], padded[1, plane], spectra[plane])
            spectra.store(plane, transform.points, 0, 0, value=squares.splat(lanes))
            with k.loop(transform.points) as point:
                real, imaginary = Complex.load(spectra[plane], point)
                Complex(real * scale, imaginary * -scale).store(spectra[plane], point)


def fft_on_planes(k: Builder, options: BlockOptions) -> None:
    """A task takes `each` pairs of blocks, and a pair lies within one image and one group.

    The scratch has a spectrum for each plane of the input. With several filters, it has one more for their results.
    """
    dtype = options.dtype
    blocks = k.record("blocks", Blocks, options)
    terms = k.record("terms", Terms, dtype)
    out = k.record("output", BlockOutput, options, blocks.window.out_size, terms)
    transform = k.record("transform", BlockTransform, dtype)
    filter_spectra = k.tensor("filter_spectra", dtype, 3)
    check = k.record("check", BlockCheck, dtype, terms, transform, blocks.halo)
    each = k.size("each")
    padded = k.scratch("padded", dtype, RANK + 2)
    spectra = as_tiles(k.scratch("spectra", dtype, 2))

    lanes = k.target.lanes(dtype)
    planes = k.index(padded.shape[1])
    pairs = pieces(product(blocks.grid), 2)
    results = spectra[k.select(terms.filters > 1, planes, 0)]
    with k.loop(*share(k, k.task, each, blocks.images * terms.groups * pairs)) as number:
        image, group, pair = k.unravel(number, (0, terms.groups, pairs))
        parts = k.minimum(product(blocks.grid) - 2 * pair, 2)
        with k.loop(parts) as part:
            block = blocks.at(image, group, k.unravel(2 * pair + part, blocks.grid))
            blocks.copy(block, (*transform.lengths[:-1], transform.lengths[-1] * lanes), padded[part])
        with k.loop(planes) as plane:
            # A block that has no partner goes through as both parts.
            squares = transform.forward(padded[0, plane], padded[parts - 1, plane], spectra[plane])
            spectra.store(plane, transform.points, 0, 0, value=squares)

        with k.loop(terms.filters) as filter_number:
            weights = as_tiles(filter_spectra[group * terms.filters + filter_number])
            transform.inverse_of_products(spectra, weights, results)
            least_terms = check.least_terms(_mean_square(k, transform, spectra, weights), planes, results)
            with k.loop(parts) as part:
                block = blocks.at(image, group, k.unravel(2 * pair + part, blocks.grid))
                own = Results(block, filter_number, padded[part], results.shifted(0, part))
                check.repair(own, least_terms)
                with own.vectors(transform) as (place, point):
                    out.write(block, filter_number, place, own.sums[point, 0])
    check.margin.finish()


def _mean_square(k: Builder, transform: BlockTransform, spectra: View, weights: View) -> Value:
    """The mean square that a filter's results would have on noise. Each spectrum is followed by its sum of squares."""
    dtype = spectra.dtype
    elements = (transform.points * k.target.lanes(dtype)).astype(dtype)
    total = k.variable(k.constant(0, dtype))
    with k.loop(weights.shape[0]) as plane:
        inputs, norm = (each.load(plane, transform.points, 0, 0) for each in (spectra, weights))
        total.value += (inputs / elements + least_square(dtype)) * (norm + least_square(dtype))
    return total.value
