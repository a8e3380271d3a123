"""Resize and Upsample against ONNX Runtime, in each layout and with what they fuse."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, check_each, host_steps, load, node, run, steps
from tests.ops.movement.test_movement import ints, layouts
from tests.reference import assert_close, random

AS_PIXELS = node("Transpose", "pixels", "x", perm=[0, 3, 1, 2])


def pixels(x):
    return np.moveaxis(x, 1, -1).copy()


def floats(*values):
    return np.array(values, np.float32)


def resize(source="x", result="y", **attributes):
    return node("Resize", f"{source} _ _ sizes", result, **attributes)


@pytest.mark.parametrize(
    ("coordinates", "rounding", "expected"),
    [("asymmetric", "floor", [0, 0, 1, 1, 2]), ("half_pixel", "round_prefer_floor", [0, 0, 1, 2, 2])],
)
def test_nearest_from_three_to_five(coordinates, rounding, expected):
    nodes = [resize(coordinate_transformation_mode=coordinates, nearest_mode=rounding)]
    assert run(nodes, {"x": floats([[0, 1, 2]])}, {"sizes": ints(1, 1, 5)}).tolist() == [[expected]]


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_breaks_ties_as_onnx_runtime_does(coordinates, rounding):
    nodes = [resize(coordinate_transformation_mode=coordinates, nearest_mode=rounding)]
    for size, out_size in itertools.product([2, 6, 14, 20], [1, 3, 6, 9, 23, 46]):
        check(nodes, {"x": np.arange(size, dtype=np.float32)[None]}, {"sizes": ints(1, out_size)}, tolerance=0)


@pytest.mark.parametrize(
    ("attributes", "size"),
    [
        ({"mode": "nearest"}, (11, 37)),
        ({"mode": "linear"}, (11, 37)),
        ({"mode": "linear", "coordinate_transformation_mode": "align_corners"}, (3, 19)),
        ({"mode": "cubic", "exclude_outside": 1}, (11, 5)),
        ({"mode": "linear", "antialias": 1, "exclude_outside": 1}, (2, 5)),
    ],
)
def test_any_layout_gives_what_folding_gives(attributes, size, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    (x, *others), constants = layouts((2, 19, 7, 19)), {"sizes": ints(2, 19, *size)}
    model, folded = (
        check([resize(**attributes)], {"x": x}, constants),
        run([resize(**attributes)], {}, {"x": x, **constants}),
    )
    assert_close(model(x), folded, 2e-6)
    assert_close(run([AS_PIXELS, resize(**attributes)], {"pixels": pixels(x)}, constants), folded, 2e-6)
    for other in others:
        np.testing.assert_array_equal(model(other), model(x))


def test_upsampling_and_the_sum_of_a_feature_pyramid_are_one_pass(target):
    inputs = {"pixels": pixels(layouts((1, 21, 5, 4))[0]), "skip": layouts((1, 21, 10, 8))[1]}
    nodes = [AS_PIXELS, resize(result="up", mode="linear"), node("Add", "up skip")]
    model = check(nodes, inputs, {"sizes": ints(1, 21, 10, 8)}, threads=2)
    assert steps(model, *inputs.values(), reorders=True) == ["Resize+Add", "Reorder"]


def test_it_lands_in_its_part_of_a_concat():
    nodes = [resize(result="up"), node("Relu", "skip", "a"), node("Concat", "up a", "b", axis=1), node("Conv", "b w")]
    inputs = {"x": layouts((1, 21, 1, 1))[0], "skip": layouts((1, 8, 10, 8))[1]}
    model = check(nodes, inputs, {"sizes": ints(1, 21, 10, 8), "w": np.ones((1, 29, 1, 2), np.float32)})
    assert steps(model, *inputs.values(), reorders=True) == ["Resize", "ReLU", "Convolution"]


def test_a_crop_is_filled_outside_the_input_before_the_tail():
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": "linear"}
    nodes = [node("Resize", "x roi _ sizes", "a", **crop), node("Mul", "a a")]
    constants = {"roi": floats(0, 0, -0.3, 0.2, 1, 1, 0.9, 1.4), "sizes": ints(1, 3, 7, 8)}
    check(nodes, {"x": layouts((1, 3, 5, 6))[1]}, constants)


@pytest.mark.parametrize(
    ("roi", "outside", "message"),
    [([0.0], 0.0, "roi is"), ([0, 1e300], 0.0, "roi is"), ([0, np.nan], 0.0, "roi is"), ([0, 2.0], -1.0, "no uint8")],
)
def test_a_bad_crop_is_refused(roi, outside, message):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": outside}
    with pytest.raises(tw.InvalidArgumentError, match=message):
        run([node("Resize", "x roi _ n", **crop)], {"x": np.ones(3, np.uint8)}, {"roi": np.array(roi), "n": ints(5)})


def test_blended_integers_round_and_saturate():
    x, sizes = np.array([0, 0, 255, 255, 1], np.uint8), {"sizes": ints(13)}
    real = run([resize(mode="cubic")], {"x": x.astype(np.float64)}, sizes)
    assert real.min() < -1 and real.max() > 256
    for inputs, constants in (({"x": x}, sizes), ({}, {"x": x, **sizes})):
        result = run([resize(mode="cubic")], inputs, constants)
        np.testing.assert_array_equal(result, np.clip(np.rint(real), 0, 255).astype(np.uint8), strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_opsets(mode):
    inputs = {"x": layouts((1, 3, 10, 10))[0]}
    check([node("Upsample", "x", mode=mode, scales=[1.0, 1.0, 2.0, 1.5])], inputs, opset=7)
    check([node("Resize", "x s", mode=mode)], inputs, {"s": floats(1, 1, 0.7, 2.5)}, opset=10)


@pytest.mark.parametrize(
    ("inputs", "value", "message"),
    [
        ("x", ints(1), "either scales or sizes"),
        ("x _ _ c", ints(1, 2), "one number for each of the axes"),
        ("x _ _ c", ints(1, 1, -2), "the size -2 is negative"),
        ("x _ c", floats(1, 1, np.nan), "the scale nan must be positive"),
        ("x _ _ c", ints(1, 1, 2), "is empty, so it cannot be stretched"),
    ],
)
def test_errors_name_the_cause(inputs, value, message):
    with pytest.raises(tw.InvalidArgumentError, match=f"Resize 'y'.*{message}"):
        run([node("Resize", inputs)], {"x": np.ones((1, 1, 0), np.float32)}, {"c": value})


def test_scales_that_stand_for_simple_fractions_leave_a_length_open(caplog):
    nodes = [node("Resize", "x _ up", "long", mode="linear"), node("Resize", "long _ down", mode="linear")]
    scales, x = {"up": floats(1, 1, 300), "down": floats(1, 1, 1 / 300)}, np.ones((1, 2, 31), np.float32)
    model = check(nodes, {"x": x}, scales, "y long")
    with caplog.at_level("DEBUG", "tilewright"):
        assert [y.shape[2] for y in model(x[..., :29].copy())] == [29, 8700]
    assert "Lowered" not in caplog.text


FILTERS = [
    {"mode": "nearest", "coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": "ceil"},
    {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel", "exclude_outside": 1},
]


@pytest.mark.parametrize("attributes", FILTERS)
def test_open_sizes_give_the_bits_of_fixed_sizes(attributes):
    model = load([resize(**attributes)], {"x": random(2, 9), "sizes": ints(2, 9)})
    for size, out_size in [(14, 46), (20, 6), (23, 9), (6, 1), (1, 5), (30, 27)]:
        x, sizes = random(2, size), ints(2, out_size)
        np.testing.assert_array_equal(
            model(x, sizes), run([resize(**attributes)], {"x": x}, {"sizes": sizes}, fixed=True)
        )


def test_tables_on_every_target(target):
    nodes = [node("Resize", "x _ scales", "small", mode="linear", antialias=1), node("Pad", "small pads", mode="wrap")]
    cases = [{"x": random(2, size)} for size in (9, 22)]
    check_each(nodes, cases, {"scales": floats(1, 0.5), "pads": ints(0, 2, 0, 3)})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_an_open_axis_may_be_padded_by_more_than_its_length(mode):
    model = load([node("Pad", "x pads", mode=mode)], {"x": random(3), "pads": ints(0, 0)})
    for size, pads in itertools.product([1, 2, 5], [(0, 3), (13, 14)]):
        x = random(size)
        np.testing.assert_array_equal(model(x, ints(*pads)), np.pad(x, pads, mode))


@pytest.mark.parametrize("attributes", FILTERS)
def test_scales_that_are_fed_give_the_bits_of_constant_scales(attributes):
    nodes, x = [node("Resize", "x _ scales", **attributes)], random(2, 10, 20)
    x[0, 0, 0] = np.inf
    model = load(nodes, {"x": x, "scales": floats(1, 1, 1)})
    for scales in [(1, 0.7, 2.5), (1, 1.05, 0.3), (1.2, 1.05, 1.01), (1, 1, 1), (1, 0.01, 2), (2, 0.1, 1)]:
        expected = run(nodes, {"x": x}, {"scales": floats(*scales)}, fixed=True)
        np.testing.assert_array_equal(model(x, floats(*scales)), expected, strict=True)


def test_a_new_ratio_needs_no_new_lowering(caplog):
    nodes = [node("Resize", "x _ scales", "scaled", mode="linear", axes=[3, 2]), node("Conv", "scaled w")]
    inputs = {"x": random(1, 8, 64, 64), "scales": floats(0.63, 0.63)}
    model = check(nodes, inputs, {"w": random(8, 8, 3, 3)}, fixed=True)
    assert not host_steps(model, *inputs.values())
    with caplog.at_level("DEBUG", "tilewright"):
        assert [model(inputs["x"], floats(ratio, 0.9)).shape[3] for ratio in (0.7, 1.01, 1.5)] == [42, 62, 94]
    assert "Lowered" not in caplog.text


@pytest.mark.parametrize("scales", [(1, 0), (1, -2), (1, np.nan), (1, np.inf), (1, 1, 1)])
def test_a_bad_scale_that_is_fed_is_refused(scales):
    with pytest.raises(tw.InvalidArgumentError, match=r"Resize 'y'.*(axis 1 must be positive|one number for each)"):
        run([node("Resize", "x _ scales")], {"x": random(2, 3), "scales": floats(*scales)})
