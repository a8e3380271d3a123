"""Sums, means and norms keep the layer bound at any length, on flat data and beside a large mean."""

import numpy as np
import pytest

from tests.models import load, node, run
from tests.reference import assert_close, random, softmax

# The order of the axes of [batch, channel, height, width] in memory.
LAYOUTS = {"planes": (0, 1, 2, 3), "pixels": (0, 2, 3, 1)}


def laid_out(x, layout):
    """The node that gives `a`, equal to `x` and in this layout, and the input that it needs."""
    order = LAYOUTS[layout]
    return node("Transpose", "x", "a", perm=np.argsort(order).tolist()), {"x": np.ascontiguousarray(x.transpose(order))}


def standardised(x, axes, epsilon=1e-5):
    centred = x - x.mean(axes, np.float64, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axes, keepdims=True) + epsilon)


def hard_data(*shape):
    return [np.full(shape, 777.7, np.float32), random(*shape) + np.float32(1e5), 1e-3 * random(*shape) - 777.7]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_mean_of_millions_of_equal_numbers_is_that_number(layout):
    transpose, inputs = laid_out(np.full((1, 2, 2048, 2304), 0.7, np.float32), layout)
    nodes = [transpose, node("ReduceMean", "a axes", "mean"), node("ReduceSumSquare", "a axes", "squares")]
    nodes.append(node("AveragePool", "a", "pooled", kernel_shape=[2048, 2304]))
    mean, squares, pooled = run(nodes, inputs, {"axes": [2, 3]}, "mean squares pooled")
    assert mean.ravel().tolist() == pooled.ravel().tolist() == [np.float32(0.7)] * 2
    assert_close(squares, np.full((1, 2, 1, 1), 2048 * 2304 * float(np.float32(0.7)) ** 2))


@pytest.mark.parametrize("shape", [(1 << 22,), (1 << 16, 3)])
def test_long_running_totals_and_products(shape):
    x = np.full(shape, 0.7, np.float32)
    assert_close(run([node("CumSum", "x axis")], {"x": x}, {"axis": 0}), np.cumsum(x, 0, np.float64))
    x = np.full(shape, 1.000001, np.float32)
    assert_close(run([node("ReduceProd", "x axes")], {"x": x}, {"axes": [0]}), x.prod(0, np.float64, keepdims=True))


def test_a_long_softmax():
    x = np.full((1, 1 << 23), -0.7, np.float32)
    x[0, 0] = 0
    assert np.abs(run([node("Softmax", "x")], {"x": x}) / softmax(x, 1) - 1).max() < 2e-5


def test_a_long_filter_against_aliasing():
    x, resize = np.full((1, 100_000), 0.7, np.float32), node("Resize", "x _ _ sizes", mode="linear", antialias=1)
    assert_close(run([resize], {"x": x}, {"sizes": [1, 2]}), np.full((1, 2), 0.7))


def test_a_layer_norm_keeps_a_small_spread_beside_a_large_mean(target):
    model = load([node("LayerNormalization", "x scale")], {"x": random(1, 1), "scale": random(1)})
    for length in (7, 384, 70_001):
        for x in hard_data(2, length):
            assert_close(model(x, np.ones(length, np.float32)), standardised(x, 1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("norm", "groups", "axes"),
    [
        (node("InstanceNormalization", "a one zero"), 6, (2, 3, 4)),
        (node("GroupNormalization", "a one zero", num_groups=2), 2, (2, 3, 4)),
        (node("BatchNormalization", "a one zero zero one", "y m v", training_mode=1), 6, (0, 3, 4)),
        (node("MeanVarianceNormalization", "a"), 6, (0, 3, 4)),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_every_norm_keeps_a_small_spread_beside_a_large_mean(norm, groups, axes, layout):
    constants = {"one": np.ones(6, np.float32), "zero": np.zeros(6, np.float32)}
    epsilon = 1e-18 if norm.op_type == "MeanVarianceNormalization" else 1e-5
    for x in hard_data(2, 6, 61, 67):
        transpose, inputs = laid_out(x, layout)
        expected = standardised(x.reshape(2, groups, -1, 61, 67), axes, epsilon).reshape(x.shape)
        assert_close(run([transpose, norm], inputs, constants, opset=21), expected)


def test_a_batch_norm_with_a_large_stored_mean():
    x, mean, variance = random(2, 3, 9) + np.float32(1e5), np.full(3, 1e5, np.float32), np.full(3, 0.7, np.float32)
    constants = {"one": np.ones(3, np.float32), "zero": np.zeros(3, np.float32), "mean": mean, "variance": variance}
    y = run([node("BatchNormalization", "x one zero mean variance")], {"x": x}, constants)
    assert_close(y, (x.astype(np.float64) - 1e5) / np.sqrt(0.7 + 1e-5))


@pytest.mark.parametrize("length", [3, 29])
def test_a_short_row_that_stays_in_registers_is_as_accurate(target, length):
    x = np.concatenate([random(2, length), *hard_data(3, length)])
    nodes = [node("LayerNormalization", "x g", "normal mean"), node("Softmax", "x")]
    normal, mean, y = run(nodes, {"x": x}, {"g": np.ones(length, np.float32)}, "normal mean y", fixed=True)
    assert_close(normal, standardised(x, 1))
    assert_close(mean, x.mean(1, np.float64, keepdims=True))
    assert_close(y, softmax(x, 1))


def test_a_large_map_is_reduced_by_slabs_with_the_same_bits_on_any_threads():
    x = random(2, 5, 47, 53) + np.float32(1e3) * random(5, 1, 1)
    transpose, feeds = laid_out(x, "pixels")
    nodes = [transpose, node("GlobalAveragePool", "a", "mean"), node("InstanceNormalization", "a g g")]
    one, three = (run(nodes, feeds, {"g": np.ones(5, np.float32)}, "mean y", fixed=True, threads=n) for n in (1, 3))
    assert_close(one[0], x.mean((2, 3), np.float64, keepdims=True))
    assert_close(one[1], standardised(x, (2, 3)) + 1)
    np.testing.assert_equal(one, three)
