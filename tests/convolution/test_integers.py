"""The integer kernels, each forced in each of its types, against exact sums."""

from dataclasses import replace

import numpy as np
import pytest

from tests import reference
from tests.models import load, node
from tilewright.convolution.algorithm import Operands
from tilewright.convolution.describing import IntegerParameters, described
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.selector import ALGORITHMS, select
from tilewright.jit import FLOAT32, INT32, UINT8, current_target
from tilewright.jit.products import BYTE_PRODUCTS, SIGNED_BYTE_PRODUCTS
from tilewright.jit.target import AVX2, AVX512, AVX512_VNNI
from tilewright.kernels.elementwise.formula import Formula
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.formats.bytes import Bytes, Guard
from tilewright.routines.formats.widened_bytes import WidenedBytes
from tilewright.runtime.array import Array, dense_strides
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


def levels(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def problem_of(x, weights, zero_point, target, groups=1, stride=1, padding=0, sums=INT32):
    """`x` is channels-last, and `weights` are [group, *taps, channel, out channel]."""
    pads = (padding,) * 2
    window = slide(x.shape[1:-1], weights.shape[1:-2], (stride,) * 2, None, pads, pads)
    problem = Problem(UINT8, len(x), groups, *weights.shape[-2:], window)
    integers = IntegerParameters(Array.of(np.array(zero_point, np.uint8)), sums, needs_exact_sums=sums == INT32)
    return described(problem, Array.of(weights), Settings(2, target=target), "auto", integers)


def offered(problem, kind):
    return next(each for each in problem.offered_formats if isinstance(each, kind))


def format_named(problem, name):
    if name == "floats":
        return None
    if name == "int16":
        return offered(problem, WidenedBytes)
    return replace(offered(problem, Bytes), types=SIGNED_BYTE_PRODUCTS if name == "signed bytes" else BYTE_PRODUCTS)


def convolve(name, types, x, weights, zero_point, target, sums=INT32, **window):
    problem = problem_of(x, weights, zero_point, target, len(weights), sums=sums, **window)
    problem = replace(problem, chosen_format=format_named(problem, types))
    out = np.full((len(x), *problem.window.out_size, len(weights) * weights.shape[-1]), -1, sums)
    planner = Planner(Settings(2, target=target))
    source, result = planner.port(x.shape, x.dtype), planner.port(out.shape, out.dtype)
    epilogue, zero = Epilogue(Formula.of("cast", 1, sums)), Array.of(np.array(zero_point, np.uint8))
    operands = Operands(source, Array.of(weights), result, epilogue, 0, dense_strides(out.shape[:-1]), zero)
    ALGORITHMS[name](problem, target).lower(planner, operands)
    planner.finish().run([x, out], Workspace())
    return out


def exact_sums(x, weights, zero_point, **window):
    """float64 holds them all. The padding is zero once the zero point is subtracted."""
    groups, *taps, channels, _ = weights.shape
    filters = np.moveaxis(weights, (-1, -2), (1, 2)).reshape(-1, channels, *taps)
    sums = reference.conv(np.moveaxis(x, -1, 1) - float(zero_point), filters, None, groups=groups, **window)
    return np.moveaxis(sums, 1, -1)


def check(name, types, x, weights, zero_point, target, **window):
    result = convolve(name, types, x, weights, zero_point, target, **window)
    np.testing.assert_array_equal(result, exact_sums(x, weights, zero_point, **window))


FORMS = [("pointwise", "bytes"), ("pointwise", "int16"), ("direct", "bytes"), ("im2col", "bytes"), ("im2col", "int16")]


@pytest.mark.parametrize(("name", "types"), FORMS)
def test_sums_are_exact_with_extreme_levels_ragged_channels_and_padding(target, name, types):
    taps, padding = ((1, 1), 0) if name == "pointwise" else ((3, 3), 2)
    in_place = types == "bytes" and name != "im2col"
    for channels, zero_point in zip((4, 20, 132) if in_place else (1, 19, 131), (0, 255, 97)):
        x, weights = levels(2, 5, 7, channels), levels(1, *taps, channels, 29, dtype=np.int8)
        check(name, types, x, weights, zero_point, target, padding=padding)
        # Every product is 255 x 127 or 255 x -128, and any pair of them overflows 16 bits.
        weights[...] = np.where(np.arange(29) % 2, 127, -128)
        check(name, types, np.full_like(x, 255), weights, zero_point, target, padding=padding)


@pytest.mark.parametrize(
    ("batch", "size", "taps", "window"),
    [
        (1, (7, 7), 3, {"padding": 1}),
        (9, (6, 11), 3, {"padding": 1}),
        (2, (9, 17), 5, {"padding": 2, "stride": 2}),
        (2, (3, 9), 1, {"padding": 2}),
    ],
)
def test_tiles_leave_out_padding_only_where_it_adds_nothing(target, batch, size, taps, window):
    x, weights = levels(batch, *size, 40), levels(2, taps, taps, 20, 29, dtype=np.int8)
    for zero_point in (0, 3):
        problem = problem_of(x, weights, zero_point, target, len(weights), **window)
        algorithm = ALGORITHMS["direct"](replace(problem, chosen_format=format_named(problem, "bytes")), target)
        assert (algorithm._needed_share() < 1) == (zero_point == 0)
        check("direct", "bytes", x, weights, zero_point, target, **window)
    check("direct", "signed bytes", x, weights, 0, current_target(), **window)


def test_one_large_pair_among_small_pixels_is_found_wherever_it_lies(target):
    depth, weights = 300, np.full((1, 1, 1, 300, 29), -128, np.int8)
    # Each image has it in another place, and each is several tiles long.
    x = np.full((depth // 2, 4, 5, depth), 128, np.uint8)
    x[np.arange(depth // 2), np.arange(depth // 2) % 4, 2, np.arange(1, depth, 2)] = 129
    check("pointwise", "bytes", x, weights, 3, target)


@pytest.mark.parametrize("types", ["bytes", "int16"])
def test_a_deep_product_is_exact_across_its_depth_blocks(types):
    check("pointwise", types, levels(2, 5, 7, 20_004), levels(1, 1, 1, 20_004, 29, dtype=np.int8), 97, current_target())


def test_small_weights_need_no_guard(target):
    weights = np.where(levels(1, 1, 1, 36, 29) % 2, 64, -64).astype(np.int8)
    assert offered(problem_of(levels(1, 9, 9, 36), weights, 0, AVX2), Bytes).guard is Guard.NONE
    check("pointwise", "bytes", np.full((1, 9, 9, 36), 255, np.uint8), weights, 0, target)


@pytest.mark.parametrize("depth", [300, 4100])
def test_the_few_large_pairs_of_weights_are_marked_wherever_they_lie(target, depth):
    weights = np.where(levels(1, 1, 1, depth, 93) % 2, 64, -64).astype(np.int8)
    for pair, column in [(0, 0), (1, 92), (63, 17), (127, 63), (128, 64), (depth // 2 - 1, 92)]:
        weights[..., 2 * pair : 2 * pair + 2, column] = (65, 64) if column % 2 else (-128, -1)
    x = np.full((1, 9, 9, depth), 255, np.uint8)
    assert offered(problem_of(x, weights, 128, AVX2), Bytes).guard is Guard.WEIGHTS
    check("pointwise", "bytes", x, weights, 128, target)


def test_the_signed_form_of_arm_gives_the_same_sums():
    x, weights = levels(1, 9, 9, 20), levels(1, 3, 3, 20, 29, dtype=np.int8)
    check("direct", "signed bytes", x, weights, 41, current_target(), padding=1)


def test_weights_that_outgrow_int8_and_groups():
    weights = levels(3, 3, 3, 7, 5).astype(np.int16) - 255 * (levels(3, 1, 1, 1, 5, seed=1) % 2)
    check("im2col", "int16", levels(2, 9, 8, 21), weights, 200, current_target(), padding=1, stride=2)


@pytest.mark.parametrize(("channels", "out_channels"), [(1, 1), (3, 2)])
def test_depthwise_sums_are_exact(target, channels, out_channels):
    x, weights = levels(2, 6, 11, 19 * channels), levels(19, 3, 3, channels, out_channels, dtype=np.int8)
    check("depthwise", "floats", x, weights, 131, target, padding=2)
    check("depthwise", "floats", np.full_like(x, 255), np.full_like(weights, -128), 0, target, padding=2)


@pytest.mark.parametrize("channels", [6, 38])
@pytest.mark.parametrize("types", ["floats", "int16"])
def test_winograd_is_well_within_a_step_of_a_requantised_result(target, types, channels):
    x, weights = levels(2, 9, 14, channels), levels(1, 3, 3, channels, 29, dtype=np.int8)
    result = convolve("winograd4", types, x, weights, 113, target, sums=FLOAT32, padding=1)
    reference.assert_close(result, exact_sums(x, weights, 113, padding=1), 2e-5)


@pytest.mark.parametrize(
    ("name", "size", "stride"),
    [
        ("winograd4", (14, 14), 1),
        ("winograd4", (7, 13), 1),
        ("winograd4", (1, 2), 1),
        ("winograd4", (12, 19), 2),
        ("winograd2", (5, 7), 1),
    ],
)
def test_integer_winograd_leaves_out_the_points_that_reach_no_output(target, name, size, stride):
    x, weights = levels(3, *size, 166), levels(1, 3, 3, 166, 37, dtype=np.int8)
    window = {"padding": 1, "stride": stride}
    problem = problem_of(x, weights, 113, target, sums=FLOAT32, **window)
    algorithm = ALGORITHMS[name](replace(problem, chosen_format=format_named(problem, "int16")), target)
    assert min(algorithm._needed_shares()) < 1
    result = convolve(name, "int16", x, weights, 113, target, sums=FLOAT32, **window)
    reference.assert_close(result, exact_sums(x, weights, 113, **window), 2e-5)


@pytest.mark.parametrize(("name", "stride", "wide"), [("winograd4", 1, 0), ("winograd4", 2, 1), ("winograd2", 1, 1)])
def test_integer_winograd_cannot_overflow_and_keeps_small_results_of_large_pixels(name, stride, wide):
    def check_winograd(x, weights):
        result = convolve(name, "int16", x, weights, 0, current_target(), sums=FLOAT32, stride=stride)
        reference.assert_close(result, exact_sums(x, weights, 0, stride=stride), 2e-4)

    # The signs of the rows of Bᵀ, so that each point of the patch meets its largest pixel, in every channel.
    signs = np.array(
        [[1, 1, 1, 1, 1, 1], [1, 0, 0, 1, 1, 0], [0, 0, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1], [0, 1, 1, 0, 0, 1]]
    )
    images = np.array([np.equal.outer(down, across) for down in signs for across in signs]).repeat(stride, 1)
    x = np.tile(255 * images.repeat(stride, 2)[..., None], (1, 2, 2, 600)).astype(np.uint8)
    weights = np.full((1, 3, 3, 600, 29), -255 if wide else -128, np.int16 if wide else np.int8)
    weights[:, 1, :, :, 1::2] //= -2
    check_winograd(x, weights)
    # Edge filters on a nearly flat image: the results are a hundredth of the terms' size.
    weights = levels(1, 3, 3, 600, 29, dtype=np.int8).astype(weights.dtype) // 2
    weights[:, 1], weights[:, 2] = 0, -weights[:, 0]
    check_winograd(198 + levels(25, 12, 12, 600) % 5, weights)


def chosen(target, taps=3, zero_point=0, sums=FLOAT32, exact=False, channels=128):
    x, weights = levels(1, 56, 56, channels), levels(1, taps, taps, channels, 128, dtype=np.int8)
    choice = select(problem_of(x, weights, zero_point, target, sums=sums), target, "auto", exact)
    return choice.name, choice.algorithm.problem.number_format.name


def test_the_selector_follows_the_cpu_and_the_data():
    assert chosen(AVX2) == ("winograd4", "int16")
    assert chosen(AVX2, taps=1) == ("pointwise", "int8")
    # Around a zero point in the middle, most tiles would have to be widened.
    assert chosen(AVX512, taps=1, zero_point=128) == ("pointwise", "int16")
    assert chosen(AVX512_VNNI, taps=1, zero_point=128) == ("pointwise", "int8")


def test_a_sum_of_a_few_steps_is_not_worth_testing_for_saturation():
    problem = problem_of(levels(1, 56, 56, 16), levels(1, 1, 1, 16, 96, dtype=np.int8), 0, AVX2)
    assert select(problem, AVX2).algorithm.problem.number_format.name == "int16"


def test_sums_that_must_be_exact_are_never_transformed():
    assert chosen(AVX2, sums=INT32) == chosen(AVX2, exact=True) == ("direct", "int8")


def test_an_open_depth_need_not_be_a_multiple_of_four(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    model = load([node("MatMulInteger", "a b")], {"a": levels(8, 4), "b": levels(4, 32, dtype=np.int8)})
    for depth in (56, 33):
        a, b = levels(8, depth), levels(depth, 32, dtype=np.int8)
        np.testing.assert_array_equal(model(a, b), a.astype(int) @ b)
