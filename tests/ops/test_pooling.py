"""Pools, against the float64 reference."""

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.models import check, node, run
from tests.reference import assert_close, random


@pytest.mark.parametrize(("counted", "expected"), [(1, [2, 6, 4]), (0, [3, 6, 8])])
def test_an_average_never_counts_what_rounding_up_adds(counted, expected):
    pool = node("AveragePool", "x", kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=counted)
    assert run([pool], {"x": np.float32([[[2, 4, 6, 8]]])}).tolist() == [[expected]]


@pytest.mark.parametrize("seed", range(30))
def test_any_window_matches_the_reference(seed):
    rng, rank, ceil, counted = np.random.default_rng(seed), 1 + seed % 3, seed % 2, seed // 2 % 2
    kernel, stride, dilation = (rng.integers(1, high, rank).tolist() for high in (4, 4, 3))
    begin, end = rng.integers(0, kernel, (2, rank)).tolist()
    x = random(2, 3, *rng.integers(5, 10, rank))
    attributes = {"kernel_shape": kernel, "strides": stride, "dilations": dilation, "pads": begin + end}
    nodes = [
        node("MaxPool", "x", "largest", ceil_mode=ceil, **attributes),
        node("AveragePool", "x", "mean", ceil_mode=ceil, count_include_pad=counted, **attributes),
    ]
    largest, mean = run(nodes, {"x": x}, outputs="largest mean")
    window = {"stride": stride, "dilation": dilation, "padding": list(zip(begin, end)), "ceil": ceil}
    assert_close(largest, reference.max_pool(x, kernel, **window), 0)
    assert_close(mean, reference.average_pool(x, kernel, count_padding=counted, **window))


@pytest.mark.parametrize("channels", [1, 17, 64])
def test_pools_pass_nan_and_infinity_on(target, channels):
    x = random(1, channels, 6, 7)
    x[0, -1, 0, 0], x[0, 0, 3, 3], x[0, 0, 5, 6] = np.nan, np.nan, np.inf
    for kind, pool in (("MaxPool", reference.max_pool), ("AveragePool", reference.average_pool)):
        assert_close(run([node(kind, "x", kernel_shape=[3, 3], pads=[1] * 4)], {"x": x}), pool(x, [3, 3], padding=1))


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding(kind, auto_pad):
    check([node(kind, "x", kernel_shape=[2, 3], strides=[1, 2], auto_pad=auto_pad)], {"x": random(1, 3, 7, 8)})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_maximum_of_bytes(dtype):
    x = np.random.default_rng(0).integers(0, 256, (1, 3, 5, 5)).astype(dtype)
    check([node("MaxPool", "x", kernel_shape=[2, 2], pads=[1] * 4)], {"x": x})


@pytest.mark.parametrize("storage_order", [0, 1])
def test_indices_name_each_windows_first_maximum(storage_order):
    window = {"kernel_shape": [2, 3], "strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 0, 1], "ceil_mode": 1}
    pool = node("MaxPool", "x", "y i", storage_order=storage_order, **window)
    check([pool], {"x": np.round(random(2, 3, 6, 7))}, outputs="y i")


def test_unpooling_puts_each_maximum_back_and_refuses_a_stray_index():
    x, window = np.float32([[[1, 5, np.nan, 2], [-3, -4, 0, 7]]]), {"kernel_shape": [2], "strides": [2]}
    y = run([node("MaxPool", "x", "m i", **window), node("MaxUnpool", "m i", **window)], {"x": x})
    np.testing.assert_array_equal(y, [[[0, 5, np.nan, 0], [-3, 0, 0, 7]]])
    with pytest.raises(tw.InvalidArgumentError, match="index 16 is out of range"):
        run([node("MaxUnpool", "x i", **window)], {}, {"x": x, "i": np.full(x.shape, 16)})
    for stray in (16, -1):
        with pytest.raises(tw.InvalidArgumentError, match=r"MaxUnpool 'y'.*out of range"):
            run([node("MaxUnpool", "x i", **window)], {"x": x, "i": np.full(x.shape, stray)})


def test_indices_and_unpooling_are_the_same_in_a_run_and_in_advance(target):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 1, 0]}
    nodes = [node("MaxPool", "x", "m i", **window), node("Shape", "x", "s"), node("MaxUnpool", "m i s", **window)]
    x = np.round(random(2, 11, 6, 7))
    x[x == 0] = np.nan
    x[x < 0] = -np.inf
    for result, folded in zip(run(nodes, {"x": x}, outputs="i y"), run(nodes, {}, {"x": x}, "i y")):
        np.testing.assert_array_equal(result, folded, strict=True)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_a_global_lp_pool(p):
    check([node("GlobalLpPool", "x", p=p)], {"x": random(2, 3, 4, 5)})


@pytest.mark.parametrize("scale", [1.0, 0.25])
def test_regions_are_pooled_even_if_they_are_inverted_or_leave_the_map(scale):
    corners = np.round(random(60, 4) * 24 + [0, 0, 30, 30]) / 2 / scale
    regions = np.column_stack([np.arange(60) % 2, corners]).astype(np.float32)
    pool, x = node("MaxRoiPool", "x regions", pooled_shape=[7, 3], spatial_scale=scale), random(2, 3, 20, 17)
    model = check([pool], {"x": x, "regions": regions}, tolerance=0)
    for stray in ([2, 0, 0, 1, 1], [0, 0, np.nan, 1, 1]):
        with pytest.raises(tw.InvalidArgumentError, match="out of range for 2 images"):
            model(x, np.float32([stray]))


def test_a_window_far_larger_than_its_input_is_the_mean_of_what_it_meets():
    """This is how the transformers package exports EfficientNet's last pool."""
    x, pool = random(1, 1280, 7, 7), node("AveragePool", "x", kernel_shape=[1280] * 2, strides=[1280] * 2, ceil_mode=1)
    assert_close(run([pool], {"x": x}), x.mean((2, 3), np.float64, keepdims=True))


@pytest.mark.parametrize(
    ("kind", "attributes", "opset"),
    [
        ("MaxPool", {}, 19),
        ("LpPool", {}, 19),
        ("AveragePool", {}, 19),
        ("AveragePool", {"count_include_pad": 1}, 19),
        ("AveragePool", {"count_include_pad": 1}, 17),
    ],
)
def test_an_input_shorter_than_the_window_has_as_many_rows_as_in_onnx_runtime(kind, attributes, opset):
    for height, taps, stride, pad in [(1, 2, 2, 0), (2, 3, 3, 0), (2, 5, 3, 1), (1, 3, 2, 0)]:
        pool = node(kind, "x", kernel_shape=[taps, 2], strides=[stride, 2], pads=[pad, 0, 0, 0], **attributes)
        check([pool], {"x": random(1, 3, height, 6)}, opset=opset)
    with pytest.raises(tw.InvalidArgumentError, match="does not fit"):
        run([node(kind, "x", kernel_shape=[3, 2])], {"x": random(1, 3, 1, 6)})


@pytest.mark.parametrize("channels", [3, 24])
def test_neighbours_that_are_pooled_together_are_each_finished_once(target, channels):
    # The sum takes the place of the ReLU's result, so a pixel that was finished twice would be added twice.
    window = {"kernel_shape": [2, 3], "pads": [0, 1, 1, 1]}
    nodes = [
        node("MaxPool", "x", "largest", **window),
        node("Relu", "largest", "r"),
        node("AveragePool", "x", "mean", **window),
        node("Add", "mean r"),
    ]
    for width in (3, 45, 48, 63):
        check(nodes, {"x": random(2, channels, 3, width)})


@pytest.mark.parametrize(("stride", "dilation"), [(1, 3), (3, 1), (2, 2)])
def test_long_lines_of_few_channels_match_the_reference(stride, dilation):
    x = random(2, 5, 203)
    x[1, 2, 50] = np.nan
    window = {"kernel_shape": [3], "strides": [stride], "dilations": [dilation], "pads": [2, 1], "ceil_mode": 1}
    nodes = [node("MaxPool", "x", "largest", **window), node("AveragePool", "x", "mean", count_include_pad=1, **window)]
    largest, mean = run(nodes, {"x": x}, outputs="largest mean")
    same = {"stride": [stride], "dilation": [dilation], "padding": [(2, 1)], "ceil": 1}
    assert_close(largest, reference.max_pool(x, [3], **same), 0)
    assert_close(mean, reference.average_pool(x, [3], count_padding=1, **same))
