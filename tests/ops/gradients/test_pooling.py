"""The pools' gradients, against a loop over the windows in float64."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.ops.gradients.running import channels_last, executable, op, run
from tests.reference import random


def geometry(kernel, strides, begin, end, **others):
    return {"kernel": kernel, "strides": strides, "pads_begin": begin, "pads_end": end, "data_format": "NCX", **others}


def reference(x, dy, kernel, strides, pads_begin, pads_end, dilations=None, exclude_pad=None, **_):
    """The gradient of a max pool, or with `exclude_pad` that of a mean."""
    dx = np.zeros(x.shape)
    size = np.array(x.shape[2:])
    taps = np.array(list(np.ndindex(*kernel))) * (dilations or 1)
    for out in np.ndindex(*dy.shape[2:]):
        places = np.multiply(out, strides) - pads_begin + taps
        inside = places[((places >= 0) & (places < size)).all(1)]
        count = len(inside) if exclude_pad else (places < size + pads_end).all(1).sum()
        for image, channel in itertools.product(*map(range, x.shape[:2])) if len(inside) else ():
            if exclude_pad is None:
                winner = inside[x[image, channel, *inside.T].argmax()]
                dx[image, channel, *winner] += dy[image, channel, *out]
            else:
                dx[image, channel, *inside.T] += dy[image, channel, *out] / count
    return dx


CASES = [
    ((2, 19, 9, 11), (5, 6), geometry((3, 3), (2, 2), (1, 1), (1, 1))),
    ((1, 19, 7, 10), (3, 2), geometry((2, 2), (2, 5), (0, 0), (0, 0))),
    ((1, 19, 6, 7), (7, 6), geometry((3, 2), (1, 1), (3, -1), (0, 1))),
    ((1, 19, 6, 8), (3, 4), geometry((3, 3), (2, 2), (0, 0), (0, 0), rounding_type="ceil")),
    ((1, 19, 5, 5), (4, 4), geometry((2, 2), (2, 2), (1, 1), (1, 1), rounding_type="ceil")),
]
OTHER_RANKS = [
    ((2, 64, 13), (7,), geometry((4,), (2,), (2,), (1,))),
    ((1, 3, 4, 5, 6), (2, 4, 3), geometry((2, 2, 3), (2, 1, 2), (0, 0, 1), (0, 0, 1))),
]


def check(shape, out_size, attributes, dtype=np.float32):
    # Rounding makes ties.
    x = channels_last(random(*shape).round().astype(dtype))
    dy = random(*shape[:2], *out_size).astype(dtype)
    (found,) = run("MaxPoolBackward", [x, dy], **attributes)
    assert_allclose(found, reference(x, dy, **attributes), atol=1e-6)
    for exclude_pad in (False, True):
        (found,) = run("AvgPoolBackward", [dy], src_shape=shape, exclude_pad=exclude_pad, **attributes)
        assert_allclose(found, reference(x, dy, exclude_pad=exclude_pad, **attributes), atol=1e-6)


def test_gradients_of_images(target):
    for case in CASES:
        check(*case)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradients_of_other_ranks(dtype):
    for case in OTHER_RANKS:
        check(*case, dtype)


def test_a_dilated_max_pool_with_nan_and_minus_infinity():
    x = random(1, 19, 9, 11)
    x[0, 0] = -np.inf
    x[0, 1, ::3, ::2] = np.nan
    dy = random(1, 19, 7, 5)
    attributes = geometry((3, 2), (1, 2), (1, 1), (1, 1), dilations=(2, 3))
    assert_allclose(run("MaxPoolBackward", [x, dy], **attributes)[0], reference(x, dy, **attributes), atol=1e-6)


def test_the_bits_do_not_depend_on_the_threads():
    inputs = [random(3, 19, 61, 67), random(3, 19, 31, 34)]
    one, three = (run("MaxPoolBackward", inputs, threads=threads, **CASES[0][2])[0] for threads in (1, 3))
    assert_array_equal(one, three)


def test_the_shape_may_be_an_input_and_an_activations_gradient_joins(plans):
    attributes = CASES[0][2] | {"exclude_pad": True}
    ops = [op("Shape", [0], [2]), op("AvgPoolBackward", [1, 2], [3], **attributes), op("ReLUBackward", [0, 3], [4])]
    compiled = executable(ops, 2, [4])
    for size in (9, 11, 13):
        x = channels_last(random(1, 19, size, 7))
        dy = channels_last(random(1, 19, size // 2 + 1, 4))
        assert_allclose(compiled.run([x, dy])[0], reference(x, dy, **attributes) * (x > 0), atol=1e-6)
    assert ("AvgPoolBackward", "ReLUBackward") in [step.ops for step in plans[-1].template.steps]


def test_wrong_shapes_are_refused():
    shape, _, attributes = CASES[0]
    dy = random(2, 19, 5, 5)
    with pytest.raises(tw.InvalidArgumentError, match=r"dy has shape \(2, 19, 5, 5\), but .* \(2, 19, 5, 6\)"):
        run("MaxPoolBackward", [random(*shape), dy], **attributes)
    with pytest.raises(tw.InvalidArgumentError, match="it needs src_shape"):
        run("AvgPoolBackward", [dy], exclude_pad=True, **attributes)
    with pytest.raises(tw.InvalidArgumentError, match=r"src_shape is \(9, 11\), but must be a shape of rank 4"):
        run("AvgPoolBackward", [dy], exclude_pad=True, src_shape=(9, 11), **attributes)
