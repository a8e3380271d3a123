"""Normalisations in every layout, against float64 references."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, load, node, run, steps
from tests.reference import assert_close, random


def standardised(x, axes, centred=True):
    x = x.astype(np.float64)
    x = x - x.mean(axes, keepdims=True) * centred
    return x / np.sqrt(np.mean(x * x, axes, keepdims=True) + 1e-5)


def laid_out(order):
    """Nodes that give x as `a`, with its axes in memory in `order`, when `x` is fed transposed to that order."""
    return [node("Transpose", "x", "a", perm=np.argsort(order).tolist())]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_a_layer_norm_is_right_in_any_layout_and_at_every_tail(target, order):
    nodes = [*laid_out(order), node("LayerNormalization", "a g b", "y mean inverse")]
    model = load(nodes, {"x": random(1, 1, 1), "g": random(1), "b": random(1)}, outputs="y mean inverse")
    for rows, length in [(1, 1), (1, 9), (5, 1), (3, 16), (17, 15), (33, 35), (2, 300)]:
        x, g, b = random(2, rows, length) + 3, random(length), random(length, seed=1)
        y, mean, inverse = model(x.transpose(order).copy(), g, b)
        assert_close(y, standardised(x, 2) * g + b)
        assert_close(mean, x.mean(2, np.float64, keepdims=True))
        assert_close(inverse, (x.var(2, np.float64, keepdims=True) + 1e-5) ** -0.5)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_group_norm_is_right_in_either_layout(target, order):
    for batch, (groups, members) in itertools.product((1, 2), [(1, 5), (3, 1), (4, 9), (32, 4)]):
        x = random(batch, groups * members, 5, 7) + random(groups * members, 1, 1)
        g, b = random(2, groups * members)
        nodes = [*laid_out(order), node("GroupNormalization", "a g b", "n", num_groups=groups), node("Add", "n a")]
        y = run(nodes, {"x": x.transpose(order).copy()}, {"g": g, "b": b}, opset=21)
        expected = standardised(x.reshape(batch, groups, -1), 2).reshape(x.shape) * g[:, None, None] + b[:, None, None]
        assert_close(y, expected + x)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_rms_norm_spans_several_axes_of_any_layout(order):
    x, g = random(3, 4, 21) + 1, random(4, 21)
    nodes = [*laid_out(order), node("RMSNormalization", "a g", axis=1)]
    y = run(nodes, {"x": x.transpose(order).copy()}, {"g": g}, opset=23)
    assert_close(y, standardised(x, (1, 2), centred=False) * g)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_an_instance_norm_bears_a_large_mean_and_keeps_nan_to_its_own_channel(order):
    x, ones = random(1, 3, 100_000) + np.float32(100), np.ones(3, np.float32)
    x[0, 1, 7] = np.nan
    nodes = [*laid_out(order), node("InstanceNormalization", "a g g")]
    assert_close(run(nodes, {"x": x.transpose(order).copy()}, {"g": ones}), standardised(x, 2) + 1)


@pytest.mark.parametrize("channels", [24, 128])
def test_norms_after_a_convolution_need_no_reorder_and_take_the_activation(channels):
    x, constants = random(2, 8, 5, 6), {"w": random(channels, 8, 1, 1), "g": random(channels)}
    nodes = [
        node("Conv", "x w", "a"),
        node("InstanceNormalization", "a g g", "b"),
        node("Relu", "b", "c"),
        node("Transpose", "c", "d", perm=[0, 2, 3, 1]),
        node("LayerNormalization", "d g g", "e"),
        node("Tanh", "e"),
    ]
    names = steps(check(nodes, {"x": x}, constants), x, reorders=True)
    assert names == ["Reorder", "Convolution", "InstanceNorm+ReLU", "LayerNorm+Tanh"]


def test_an_old_group_norm_scales_whole_groups():
    x, g = random(2, 6, 5), random(3)
    y = run([node("GroupNormalization", "x g g", num_groups=3)], {"x": x}, {"g": g}, opset=18)
    assert_close(y, ((standardised(x.reshape(2, 3, 10), 2) + 1) * g[:, None]).reshape(x.shape))


def test_a_norms_bits_do_not_depend_on_the_inputs_strides():
    x = random(4, 40, 50)
    model = load([node("LayerNormalization", "x g")], {"x": x}, {"g": random(50)})
    np.testing.assert_array_equal(model(np.asfortranarray(x)), model(x))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 3, 0)])
def test_an_empty_input_gives_an_empty_result(shape):
    nodes = [node("LayerNormalization", "x g", "y mean")]
    y, mean = run(nodes, {"x": random(*shape)}, {"g": random(shape[-1])}, outputs="y mean")
    assert y.shape == shape
    assert_close(mean, np.full((*shape[:2], 1), np.nan))


@pytest.mark.parametrize(("channels", "size", "beta"), [(1, 3, 0.75), (3, 9, 0.75), (37, 4, 0.6), (20, 1, 1.0)])
def test_lrn_sums_the_channels_that_exist(channels, size, beta):
    x = random(2, channels, 3, 4)
    squares = np.pad(x.astype(np.float64) ** 2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    sums = sum(squares[:, first : first + channels] for first in range(size))
    y = run([node("LRN", "x", size=size, alpha=0.5, beta=beta, bias=2.0)], {"x": x})
    assert_close(y, x / (2 + 0.5 * sums / size) ** beta)


def test_a_batch_norm_may_have_statistics_for_each_position():
    x, (g, b, m, s) = random(2, 3, 4), np.abs(random(4, 3, 4))
    y = run([node("BatchNormalization", "x g b m s", spatial=0)], {"x": x}, {"g": g, "b": b, "m": m, "s": s}, opset=7)
    assert_close(y, (x - m) / np.sqrt(s.astype(np.float64) + 1e-5) * g + b)


@pytest.mark.parametrize(
    ("op", "cause"),
    [
        (node("LayerNormalization", "x c"), r"shapes \(2, 6, 5\) and \(4,\) do not broadcast"),
        (node("LayerNormalization", "x c", axis=3), "axis 3 is out of range"),
        (node("InstanceNormalization", "x c c"), "needs 6"),
        (node("GroupNormalization", "x c c", num_groups=4), "must divide the 6 channels"),
        (node("LpNormalization", "x", p=3), "p is 3"),
        (node("LRN", "x", size=0), "size is 0"),
    ],
)
def test_a_refusal_names_the_cause(op, cause):
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        run([op], {"x": random(2, 6, 5)}, {"c": random(4)}, opset=21)


@pytest.mark.parametrize(("data", "parameters"), [(np.float64, np.float32), (np.float32, np.float64)])
def test_a_norm_may_mix_float_types(data, parameters):
    x, p = random(2, 3, 3, dtype=data), np.array([1, 4, 9], parameters)
    nodes = [node("BatchNormalization", "x p p p p", epsilon=0.0), node("RMSNormalization", "x p", "z", epsilon=0.0)]
    y, z = run(nodes, {"x": x}, {"p": p}, "y z", opset=23)
    assert (y.dtype, z.dtype) == (data, parameters)
    assert_close(y, (x - p[:, None]) * np.sqrt(p[:, None]) + p[:, None])
    assert_close(z, x / np.sqrt((x**2).mean(-1, keepdims=True)) * p)


def test_the_statistics_of_a_float64_layer_norm_are_float32():
    x = random(2, 5, dtype=np.float64)
    y, mean, inverse = run([node("LayerNormalization", "x w", "y m i")], {"x": x}, {"w": np.ones(5)}, "y m i")
    assert (y.dtype, mean.dtype, inverse.dtype) == (np.float64, np.float32, np.float32)
    assert_close(inverse, (x.var(1, keepdims=True) + 1e-5) ** -0.5)


def test_a_batch_norm_that_is_not_spatial_takes_parameters_for_channels_or_for_elements():
    x, norm = np.ones((1, 3, 2, 3), np.float32), node("BatchNormalization", "x scale zero zero one", spatial=0)
    for scale in (np.float32([1, 2, 3]), random(3, 2, 3)):
        constants = {"scale": scale, "zero": 0 * scale, "one": np.ones_like(scale)}
        expected = x * scale.reshape(3, *scale.shape[1:] or (1, 1))
        assert_close(run([norm], {"x": x}, constants, opset=8), expected)
        assert_close(run([norm], {"x": x, **constants}, opset=8), expected)


@pytest.mark.parametrize(
    ("shape", "opset", "outputs"), [((4, 3), 15, "y m v"), ((2, 3, 4, 5), 15, "y m v"), ((2, 3, 5), 9, "y m v a b")]
)
def test_a_batch_norm_in_training_mode_uses_the_statistics_of_its_batch(shape, opset, outputs):
    constants = {name: random(3, seed=seed) for seed, name in enumerate(["scale", "shift", "mean", "variance"])}
    mode = {"training_mode": 1} if opset >= 14 else {}
    norm = node("BatchNormalization", "x scale shift mean variance", outputs, momentum=0.8, **mode)
    check([norm], {"x": random(*shape) + 2}, constants, outputs, opset)


def test_a_batch_norm_takes_a_vector_for_one_channel():
    check([node("BatchNormalization", "x c c c c")], {"x": random(5)}, {"c": np.float32([2])})
