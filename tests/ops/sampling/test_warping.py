"""GridSample, RoiAlign, DeformConv and Col2Im. The tests that take `target` also run with every access checked."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, check_each, node, run, steps
from tests.reference import assert_close, conv, random

WILD = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**24 + 2])
IMAGE = random(2, 19, 6, 7)


def test_grid_sample_on_every_target(target):
    check([node("GridSample", "x grid")], {"x": IMAGE, "grid": random(2, 5, 9, 2)})


@pytest.mark.parametrize(
    ("mode", "padding", "aligned", "image"),
    [
        ("cubic", "reflection", 0, (6, 7)),
        ("cubic", "border", 1, (6, 7)),
        ("linear", "reflection", 1, (3, 1, 4)),
        ("nearest", "zeros", 0, (6, 7)),
        ("linear", "zeros", 0, (6, 7)),
    ],
)
def test_no_coordinate_leads_outside_the_image(mode, padding, aligned, image, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")
    sample = node("GridSample", "x grid", mode=mode, padding_mode=padding, align_corners=aligned)
    x, grid = random(2, 3, *image), 3 * random(2, *[5] * len(image), len(image))
    model = check([sample], {"x": x, "grid": grid}, opset=20)
    y = model(x, np.random.default_rng(0).choice(WILD, grid.shape))
    assert np.isfinite(y).all() and (padding != "zeros" or not y.any())


def test_the_padding_is_zero_whatever_the_image_holds():
    inputs = {"x": np.full((1, 1, 2, 2), np.nan, np.float32), "grid": np.float32([[[[-5, 0], [0, 0]]]])}
    np.testing.assert_array_equal(run([node("GridSample", "x grid")], inputs), [[[[0, np.nan]]]])


def test_labels_keep_their_type():
    inputs = {"x": np.arange(4).reshape(1, 1, 4), "grid": np.float32([[[0.9], [-0.4]]])}
    y = run([node("GridSample", "x grid", mode="nearest")], inputs, opset=20)
    assert (y.tolist(), y.dtype) == ([[[3, 1]]], np.int64)


REGIONS = np.float32([[1, 2, 9, 10], [-30, -9, 40, 50], [3, 3, 3, 3], [20, 0, 30, 5], [0.3, 0.1, 13.9, 11.8]])
ALIGN = {"x": IMAGE, "regions": REGIONS, "images": np.array([0, 1, 1, 0, 1])}


def roi_align(**attributes):
    return node("RoiAlign", "x regions images", output_height=3, output_width=2, spatial_scale=0.5, **attributes)


def test_roi_align_on_every_target(target):
    model = check([roi_align()], ALIGN)
    check([roi_align(sampling_ratio=2)], ALIGN)
    regions = np.random.default_rng(0).choice(np.concatenate([WILD, REGIONS[0]]), (500, 4))
    assert np.isfinite(model(IMAGE, regions, np.zeros(500, int))).all()
    for image in (2, -1, 2**62):
        with pytest.raises(tw.InvalidArgumentError, match=r"RoiAlign.*an index is out of range"):
            model(IMAGE, REGIONS[:1], np.array([image]))
    assert model(IMAGE, REGIONS[:0], np.zeros(0, int)).shape == (0, 19, 3, 2)


@pytest.mark.parametrize("ratio", [0, 1])
def test_roi_align_takes_maxima(ratio):
    pool = roi_align(mode="max", sampling_ratio=ratio, coordinate_transformation_mode="output_half_pixel")
    check([pool], ALIGN | {"x": IMAGE - 3})


def test_deform_conv_on_every_target(target):
    nodes = [node("DeformConv", "x w offsets _ mask", pads=[1, 1, 1, 1])]
    inputs = {"x": IMAGE, "offsets": 2 * random(2, 18, 6, 7), "mask": random(2, 9, 6, 7)}
    model = check(nodes, inputs, {"w": random(5, 19, 3, 3)})
    assert not model(IMAGE, np.random.default_rng(0).choice(WILD, (2, 18, 6, 7)), inputs["mask"]).any()


def test_deform_conv_with_groups_that_cut_across_its_offset_groups():
    attributes = {"group": 2, "offset_group": 3, "strides": [1, 2], "dilations": [2, 1], "pads": [0, 1, 2, 0]}
    inputs = {"x": random(2, 12, 5, 40), "w": random(4, 6, 2, 3), "offsets": random(2, 36, 5, 20), "b": random(4)}
    check([node("DeformConv", "x w offsets b", **attributes)], inputs)


def test_deform_conv_runs_in_bands_with_its_tail():
    nodes = [node("DeformConv", "x w offsets b mask", "d", pads=[1] * 4), node("Add", "d x", "s"), node("Relu", "s")]
    cases = [
        {"x": random(2, 32, side, 41), "offsets": random(2, 18, side, 41), "mask": random(2, 9, side, 41)}
        for side in (37, 40)
    ]
    model = check_each(nodes, cases, {"w": random(32, 32, 3, 3), "b": random(32)})
    assert steps(model, *cases[0].values()) == ["DeformConv+Add+ReLU"]


@pytest.mark.parametrize("image", [(9,), (4, 3, 5)])
def test_deform_conv_of_other_ranks_is_a_convolution_of_the_shifted_input(image):
    x, w, rank = random(1, 3, *image), random(4, 3, *[2] * len(image)), len(image)
    offsets = np.zeros((1, 2**rank * rank, *(size - 1 for size in image)), np.float32)
    offsets[:, ::rank] = 1
    shifted = np.concatenate([x[:, :, 1:], 0 * x[:, :, :1]], axis=2)
    assert_close(run([node("DeformConv", "x w offsets")], {"x": x, "offsets": offsets}, {"w": w}), conv(shifted, w))


def test_col2im_on_every_target(target):
    fold = node("Col2Im", "x image block", strides=[2, 3], dilations=[1, 2], pads=[1, 0, 2, 1])
    check([fold], {"x": random(2, 3 * 6, 5 * 19)}, {"image": [7, 60], "block": [2, 3]})


def test_col2im_adds_up_the_frames_of_a_sound():
    check(
        [node("Col2Im", "x image block", strides=[1, 16])],
        {"x": random(1, 64, 9)},
        {"image": [1, 200], "block": [1, 64]},
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (node("GridSample", "x x"), "the grid has shape"),
        (node("GridSample", "empty grid"), "at least one pixel"),
        (node("GridSample", "x grid", mode="smooth"), "must be one of linear"),
        (node("RoiAlign", "x x two"), r"need \(batch, channels"),
        (node("RoiAlign", "x regions two", output_height=0), "at least one bin"),
        (node("DeformConv", "x w x"), r"the offset has shape .* needs \(2, 8, 5, 6\)"),
        (node("DeformConv", "x w x", offset_group=2), "do not fit"),
        (node("DeformConv", "x w x", strides=[0, 1]), "not valid"),
        (node("DeformConv", "x w x", dilations=[9, 1]), "does not fit an image"),
        (node("Col2Im", "x two two"), r"needs \(batch, channels \* 4, 1\)"),
    ],
)
def test_errors_name_the_cause(source, message):
    constants = {"grid": random(2, 1, 1, 2), "regions": REGIONS[:2], "two": [2, 2], "w": random(1, 19, 2, 2)}
    with pytest.raises(tw.InvalidArgumentError, match=f"{source.op_type} 'y'.*{message}"):
        run([source], {"x": IMAGE, "empty": IMAGE[:, :, :0]}, constants)
