"""Rewrites that need shapes: each keeps the answers, and saves arithmetic or a step."""

import logging

import numpy as np
import pytest

from tests.graph.building import assert_close, call, compiled_from, f32
from tests.models import check, check_each, load, node, run, steps
from tests.reference import random
from tilewright.convolution import band_choice
from tilewright.graph import Op

TWICE = {"twice": np.float32([1, 1, 2, 2])}


def flops(model, *inputs):
    return sum(step.flops for step in model._runner.traced(model._checked(inputs))[1])


def pyramid(parts, **how):
    return [
        node("Resize", "small _ twice", "large", **how),
        node("Concat", parts, "joined", axis=1),
        node("Conv", "joined w b", "mixed"),
        node("Relu", "mixed"),
    ]


@pytest.mark.parametrize(
    ("parts", "mode"), [("large x", "nearest"), ("x large x", "linear"), ("large", "cubic")], ids=str
)
def test_a_pointwise_layer_runs_before_a_resize(parts, mode):
    inputs, others = {"small": random(2, 48, 3, 4), "x": random(2, 5, 6, 8, seed=1)}, 5 * parts.count("x")
    constants = TWICE | {"w": random(16, 48 + others, 1, 1) / 7, "b": random(16)}
    model = check(pyramid(parts, mode=mode), inputs, constants)
    assert flops(model, *inputs.values()) == 2 * 2 * 16 * (48 * 12 + others * 48)


def test_exact_leaves_the_layer_after_the_resize():
    inputs = {"small": random(1, 48, 3, 4), "x": random(1, 5, 6, 8)}
    model = check(pyramid("large x"), inputs, TWICE | {"w": random(16, 53, 1, 1), "b": random(16)}, exact=True)
    assert flops(model, *inputs.values()) == 2 * 16 * 53 * 48


@pytest.mark.parametrize(
    ("resize", "channels"),
    [
        (node("Resize", "x _ channels", "r", mode="nearest"), 96),
        (
            node(
                "Resize",
                "x roi twice",
                "r",
                coordinate_transformation_mode="tf_crop_and_resize",
                extrapolation_value=3.0,
            ),
            48,
        ),
    ],
    ids=["of-the-channels", "a-crop"],
)
def test_a_resize_that_treats_channels_or_margins_apart_stays_first(resize, channels):
    lists = {"channels": np.float32([1, 2, 2, 2]), "roi": np.float32([0, 0, -0.4, 0.1, 1, 1, 1.3, 0.8])}
    constants = TWICE | lists | {"w": random(16, channels, 1, 1)}
    check([resize, node("Conv", "r w")], {"x": random(1, 48, 3, 4)}, constants)


def test_an_interpolate_that_names_the_size_of_the_layers_channels_stays_first():
    x, weights = random(1, 48, 3, 4), random(16, 48, 1, 1)
    formats = {"data_format": "NCX", "weights_format": "OIX"}
    compiled = compiled_from(
        Op(0, "Interpolate", [f32(0, x.shape)], [f32(2)], mode="nearest", sizes=[48, 12], data_format="NXC"),
        Op(1, "Convolution", [f32(2), f32(1, weights.shape, property="constant")], [f32(3)], **formats),
    )
    assert_close(call(compiled, x, weights), np.einsum("nchw,oc->nohw", x.repeat(4, axis=2), weights[:, :, 0, 0]))


def test_a_decoding_head_is_rewritten_once_for_a_class_of_sizes(caplog):
    """SegFormer's: tokens are projected, folded into a map, enlarged to the size of another, and mixed with that."""
    nodes = [
        node("Shape", "small", "size", start=2),
        node("Shape", "x", "large_size", start=2),
        node("Concat", "front size", "map_shape", axis=0),
        node("Concat", "front large_size", "large_shape", axis=0),
        node("Reshape", "small flat", "planes"),
        node("Transpose", "planes", "tokens", perm=[0, 2, 1]),
        node("MatMul", "tokens v", "product"),
        node("Add", "c product", "projected"),
        node("Transpose", "projected", "back", perm=[0, 2, 1]),
        node("Reshape", "back map_shape", "map"),
        node("Resize", "map _ _ large_shape", "large", mode="linear"),
        node("Concat", "x large", "joined", axis=1),
        node("Conv", "joined w b"),
    ]
    constants = {"front": [1, 64], "flat": [1, 8, -1], "v": random(8, 64) / 3, "c": random(64)}
    constants |= {"w": random(16, 69, 1, 1) / 8, "b": random(16)}
    cases = [{"small": random(1, 8, side, 9), "x": random(1, 5, 4 * side, 36)} for side in (9, 10, 11)]
    with caplog.at_level(logging.DEBUG, "tilewright"):
        model = check_each(nodes, cases, constants)
    assert sum("Lowered the class" in message for message in caplog.messages) == 1
    assert flops(model, *cases[0].values()) == 2 * 16 * (8 * 81 + 5 * 36 * 36)


@pytest.mark.parametrize(("middle", "outputs", "count"), [(32, "y", 1), (2, "y", 2), (32, "y a", 2)])
def test_two_pointwise_layers_merge_if_that_saves_terms(middle, outputs, count):
    x = random(2, 8, 5, 7)
    constants = {"w": random(middle, 8, 1, 1), "b": random(middle), "c": random(1, middle, 1, 1, seed=1)}
    constants |= {"v": random(16, middle, 1, 1), "d": random(16)}
    nodes = [node("Conv", "x w b", "p"), node("Add", "p c", "a"), node("Conv", "a v d")]
    assert len(steps(check(nodes, {"x": x}, constants, outputs), x)) == count


@pytest.mark.parametrize(
    "between",
    [
        node("Transpose", "p", "a", perm=[0, 2, 1, 3]),
        node("Transpose", "p", "a", perm=[0, 1, 3, 2]),
        node("Add", "p c", "a"),
    ],
    ids=["channels-and-rows", "rows-and-columns", "a-vector-along-the-columns"],
)
def test_layers_stay_apart_if_pixels_are_mixed_between_them(between):
    constants = {"w": random(16, 4, 1, 1), "c": random(16), "v": random(4, 16, 1, 1)}
    check([node("Conv", "x w", "p"), between, node("Conv", "a v")], {"x": random(1, 4, 16, 16)}, constants)


def test_elementwise_ops_join_a_product_across_views():
    nodes = [
        node("Transpose", "x", "pixels", perm=[0, 2, 3, 1]),
        node("MatMul", "pixels w", "p"),
        node("Transpose", "p", "planes", perm=[0, 3, 1, 2]),
        node("Sub", "c planes", "shifted"),
        node("Add", "x shifted", "sum"),
        node("Reshape", "sum flat", "rows"),
        node("Mul", "rows half", "scaled"),
        node("Relu", "scaled"),
    ]
    x, constants = random(2, 16, 5, 7), {"w": random(16, 16), "c": random(16, 1, 1), "flat": [2, 16, 35]}
    model = check(nodes, {"x": x}, constants | {"half": np.float32([[[0.5]]])})
    assert steps(model, x) == ["MatMul+Subtract+Add+Multiply+ReLU"]


def test_a_resize_to_the_same_size_takes_no_step():
    x = random(1, 3, 5, 7)
    nodes = [node("Shape", "x", "shape"), node("Resize", "x _ _ shape", "r", mode="linear"), node("Relu", "r")]
    assert steps(check(nodes, {"x": x}), x) == ["ReLU"]


@pytest.mark.parametrize(("batch", "kept", "is_moved"), [(1, 1, True), (2, 1, False), (1, 0.2, False)])
def test_a_gate_scales_dense_weights_in_place_of_one_large_map(batch, kept, is_moved):
    x, weights = random(batch, 24, 9, 11), random(8, 24, 1, 1)
    weights[:, round(24 * kept) :, :, :] = 0
    nodes = [node("GlobalAveragePool", "x", "mean"), node("Sigmoid", "mean", "gate"), node("Mul", "gate x", "gated")]
    model = check([*nodes, node("Conv", "gated w b")], {"x": x}, {"w": weights, "b": random(8)}, fixed=True)
    (product,) = (step for step in model._runner.traced([x], {})[1] if "Multiply" in step.ops)
    assert product.shape == ((1, 1, 24, 8) if is_moved else x.shape)


def test_a_constant_gate_stays_in_the_layer_before():
    x, constants = random(1, 24, 9, 11), {"u": random(24, 24, 1, 1), "gate": random(1, 24, 1, 1)}
    nodes = [node("Conv", "x u", "p"), node("Relu", "p", "r"), node("Mul", "r gate", "gated"), node("Conv", "gated w")]
    model = check(nodes, {"x": x}, constants | {"w": random(8, 24, 1, 1)}, fixed=True)
    assert steps(model, x) == ["Convolution+ReLU+Multiply", "Convolution"]


def test_a_linear_layer_and_a_depthwise_one_can_be_a_band(monkeypatch):
    monkeypatch.setattr(band_choice, "saved_cycles", len)
    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "b p", "tokens"),
        node("Transpose", "tokens", "planes", perm=[0, 2, 1]),
        node("Reshape", "planes square", "map"),
        node("Conv", "map k", "mixed", group=16, pads=[1] * 4),
        node("Transpose", "mixed", "pixels", perm=[0, 2, 3, 1]),
        node("Reshape", "pixels flat", "rows"),
        node("Mul", "rows b", "scaled"),
        node("Add", "scaled x"),
    ]
    constants = {"w": random(16, 16), "b": random(16), "k": random(16, 1, 3, 3)}
    x, shapes = random(2, 35, 16), {"square": [2, 16, 5, 7], "flat": [2, 35, 16]}
    assert steps(check(nodes, {"x": x}, constants | shapes), x) == ["MatMul+Add+Convolution+Multiply+Add"]


@pytest.mark.parametrize("fixed", [True, False])
def test_mobilevits_patches_take_one_copy(fixed):
    nodes = [
        node("Conv", "x w", "map"),
        node("Reshape", "map strips", "a"),
        node("Transpose", "a", "b", perm=[0, 2, 1, 3]),
        node("Reshape", "b patches", "c"),
        node("Transpose", "c", "d", perm=[0, 3, 2, 1]),
        node("Reshape", "d tokens", "e"),
        node("MatMul", "e v"),
    ]
    shapes = {"strips": [-1, 2, 4, 2], "patches": [-1, 16, 12, 4], "tokens": [-1, 12, 16]}
    x, constants = random(2, 16, 6, 8), shapes | {"w": random(16, 16, 1, 1), "v": random(16, 5)}
    model = check(nodes, {"x": x}, constants, fixed=fixed)
    if fixed:
        assert len(steps(model, x, reorders=True)) == len(["reorder", "convolution", "copy", "product"])


@pytest.mark.parametrize("seed", range(40))
def test_random_chains_of_views_between_elementwise_ops(seed):
    generator, x = np.random.default_rng(seed), random(4, 6, 1, 6)
    nodes, constants, expected = [node("Neg", "x", "t0")], {}, -x
    for number in range(7):
        source, result, name = f"t{number}", f"t{number + 1}", f"c{number}"
        if (choice := generator.integers(5)) < 2:
            order = generator.permutation(expected.ndim).tolist()
            nodes.append(node("Transpose", source, result, perm=order))
            expected = expected.transpose(order)
        elif choice < 4:
            cuts = np.sort(generator.integers(7, size=generator.integers(1, 4)))
            constants[name] = [int(part.prod()) for part in np.split(generator.permutation([2, 2, 2, 2, 3, 3]), cuts)]
            nodes.append(node("Reshape", f"{source} {name}", result))
            expected = expected.reshape(constants[name])
        else:
            constants[name] = random(*expected.shape[generator.integers(expected.ndim + 1) :], seed=number)
            nodes.append(node("Sub", f"{name} {source}", result))
            expected = constants[name] - expected
    axis = int(generator.integers(expected.ndim))
    nodes.append(node("Concat", "other t7", axis=axis))
    y = run(nodes, {"x": x}, constants | {"other": -expected}, fixed=bool(seed % 2))
    np.testing.assert_array_equal(y, np.concatenate([-expected, expected], axis))


def test_only_a_cast_that_changes_nothing_is_dropped():
    nodes = [node("Cast", "x", "same", to=1), node("Softmax", "same", "p"), node("Cast", "p", "half", to=10)]
    feeds = {"x": random(3, 19)}
    model = load([*nodes, node("Cast", "half", to=1)], feeds)
    y = model(feeds["x"])
    np.testing.assert_array_equal(y, np.float16(y))
    assert steps(model, feeds["x"])[0].startswith("SoftMax")
