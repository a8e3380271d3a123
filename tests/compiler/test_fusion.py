"""What runs as one step, and what must not."""

import numpy as np
import pytest

from tests.models import check, node, plans_of, steps
from tests.reference import random

X = random(2, 16, 5, 7)
WEIGHTS = {"w": random(16, 16, 1, 1) / 4, "v": random(16, 16, 1, 1, seed=1) / 4}
STATISTICS = {name: np.abs(random(16, seed=seed)) + 0.5 for seed, name in enumerate(["g", "b", "m", "s"])}
CONSTANTS = WEIGHTS | STATISTICS


def steps_of(nodes, outputs="y", x=X, reorders=False):
    return steps(check(nodes, {"x": x}, CONSTANTS, outputs), x, reorders=reorders)


def test_batch_norm_residual_and_activation_join_the_convolution():
    nodes = [
        node("Conv", "x w", "a"),
        node("BatchNormalization", "a g b m s", "n"),
        node("Identity", "n", "i"),
        node("Add", "i x", "r"),
        node("Relu", "r"),
    ]
    assert steps_of(nodes) == ["Convolution+BatchNormInference+Add+ReLU"]


def test_a_tensor_read_twice_inside_a_chain_is_fused():
    assert steps_of([node("Conv", "x w", "a"), node("Relu", "a", "r"), node("Mul", "a r")]) == [
        "Convolution+ReLU+Multiply"
    ]


@pytest.mark.parametrize("follower", [node("Relu", "a"), node("BatchNormalization", "a g b m s")])
def test_an_inner_tensor_that_is_an_output_keeps_its_value(follower):
    assert len(steps_of([node("Conv", "x w", "a"), follower], "a y")) == 2


def test_of_two_convolutions_the_later_takes_the_sum():
    nodes = [node("Conv", "x w", "a"), node("Relu", "x", "r"), node("Conv", "r v", "c"), node("Add", "a c")]
    assert steps_of(nodes) == ["Convolution", "ReLU", "Convolution+Add"]


def test_a_small_branch_of_a_chain_is_fused_by_itself():
    nodes = [
        node("GlobalAveragePool", "x", "p"),
        node("Conv", "p w", "a"),
        node("Relu", "a", "r"),
        node("Add", "r r", "gate"),
        node("Mul", "x gate"),
    ]
    assert steps_of(nodes) == ["GlobalAvgPool", "Convolution+ReLU+Add", "Multiply"]


def test_a_very_long_chain_is_cut():
    nodes = [node("Add", f"t{number} x".replace("t0", "x"), f"t{number + 1}") for number in range(30)]
    assert len(steps_of(nodes, "t30")) == 2


def test_folding_a_batch_norm_leaves_shared_weights_alone():
    nodes = [node("Conv", "x w b", "a"), node("BatchNormalization", "a g b m s", "n"), node("Conv", "n w b")]
    assert steps_of(nodes, "n y") == ["Convolution+BatchNormInference", "Convolution"]


def test_convolutions_write_straight_into_a_concat():
    nodes = [node("Conv", "x w", "a"), node("Conv", "x v", "c"), node("Concat", "a c", "j", axis=1)]
    nodes.append(node("MaxPool", "j", kernel_shape=[2, 2]))
    assert steps_of(nodes, reorders=True) == ["Reorder", "Convolution", "Convolution", "MaxPool", "Reorder"]


def test_shape_arithmetic_takes_no_step():
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "batch"),
        node("Unsqueeze", "batch axes", "front"),
        node("Concat", "front rest", "target", axis=0),
        node("Reshape", "x target", "flat"),
        node("Relu", "flat"),
    ]
    model = check(nodes, {"x": X}, {"zero": 0, "axes": [0], "rest": [-1]})
    assert steps(model, X, reorders=True) == ["ReLU"]


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("residual", ["a", "c"], ids=["only-the-residual", "also-the-source"])
def test_a_spent_residual_is_overwritten_safely(taps, residual):
    nodes = [
        node("Conv", "x w", "a"),
        node("Conv", "a w", "c"),
        node("Conv", "c k", "d", pads=[taps // 2] * 4),
        node("Add", f"d {residual}", "e"),
        node("Conv", "e w"),
    ]
    constants = {"w": random(80, 80, 1, 1) / 9, "k": random(80, 80, taps, taps, seed=1) / 9}
    check(nodes, {"x": random(1, 80, 13, 11)}, constants, threads=2)


@pytest.mark.parametrize(("last", "buffers"), [("r r", 1), ("r a", 2)], ids=["spent", "read-again"])
def test_a_result_takes_the_place_of_an_input_only_if_that_is_spent(last, buffers):
    nodes = [
        node("Softmax", "x", "a"),
        node("Add", "a x", "s"),
        node("Flatten", "s", "f"),
        node("Reshape", "f shape", "r"),
        node("Mul", last),
    ]
    model = check(nodes, {"x": X}, {"shape": X.shape})
    assert plans_of(model, X)[0].arena_bytes == buffers * X.nbytes


@pytest.mark.parametrize("operands", ["wide a", "a wide"])
def test_an_expanded_operand_does_not_set_the_layout(operands):
    x = random(1, 16, 6, 6)
    nodes = [node("Conv", "x w", "a"), node("GlobalMaxPool", "a", "peak"), node("Shape", "a", "s")]
    nodes += [node("Expand", "peak s", "wide"), node("Mul", operands, "b"), node("Conv", "b w")]
    model = check(nodes, {"x": x}, {"w": random(16, 16, 1, 1)})
    assert "Reorder" not in steps(model, x, reorders=True)[1:-1]


def test_reading_a_shape_does_not_stop_a_fusion():
    nodes = [node("MatMul", "x w", "p"), node("Shape", "p", "shape"), node("Relu", "p", "r")]
    x = random(3, 8)
    model = check([*nodes, node("Reshape", "r shape")], {"x": x}, {"w": random(8, 8)})
    assert steps(model, x) == ["MatMul+ReLU"]


@pytest.mark.parametrize("joins", [("a c", "a c d"), ("c a", "d c a")], ids=["appended", "prepended"])
def test_a_dense_block_copies_nothing(joins):
    nodes = [node("Conv", "x w", "a"), node("Conv", "a v", "c"), node("Concat", joins[0], "two", axis=1)]
    nodes += [node("Conv", "two k", "d"), node("Concat", joins[1], "three", axis=1), node("Conv", "three l")]
    model = check(nodes, {"x": X}, WEIGHTS | {"k": random(16, 32, 1, 1), "l": random(16, 48, 1, 1)})
    assert steps(model, X) == ["Convolution"] * 4


@pytest.mark.parametrize(
    ("stride", "large_pads", "small_pads", "count"),
    [(1, [1, 1, 1, 1], [0] * 4, 1), (2, [2, 0, 0, 2], [0] * 4, 1), (1, [0, 1, 3, 1], [1, 0, 0, 0], 2)],
    ids=["centred", "in-a-corner", "outside"],
)
def test_parallel_convolutions_merge_if_one_window_holds_the_other(stride, large_pads, small_pads, count):
    nodes = [
        node("Conv", "x w b", "small", strides=[stride] * 2, pads=small_pads),
        node("Conv", "x k g", "large", strides=[stride] * 2, pads=large_pads),
        node("Add", "small large"),
    ]
    assert len(steps(check(nodes, {"x": X}, CONSTANTS | {"k": random(16, 16, 3, 3) / 12}), X)) == count


@pytest.mark.parametrize("fixed", [True, False])
def test_a_detectors_levels_are_written_through_their_reshapes_into_one_tensor(fixed):
    x, nodes = X[:1], [node("Conv", "x w", "a"), node("Conv", "x v", "c", strides=[2, 2])]
    for level in "ac":
        nodes += [
            node("Reshape", f"{level} flat", f"{level}1"),
            node("Transpose", f"{level}1", f"{level}2", perm=[0, 2, 1]),
        ]
    model = check([*nodes, node("Concat", "a2 c2", axis=1)], {"x": x}, WEIGHTS | {"flat": [1, 16, -1]}, fixed=fixed)
    assert steps(model, x, reorders=True) == ["Reorder", "Convolution", "Convolution"]


def test_a_last_softmax_works_in_its_output():
    x = random(5, 8)
    model = check([node("MatMul", "x w", "p"), node("Softmax", "p")], {"x": x}, {"w": random(8, 300)})
    assert plans_of(model, x)[0].arena_bytes == 0


@pytest.mark.parametrize(
    "joining",
    [
        [node("Concat", "a b", "joined", axis=1)],
        [node("Concat", "a b", "pair", axis=0), node("Reshape", "pair flat", "joined")],
        [node("Concat", "a b", "pair", axis=1), node("Concat", "a b x", "joined", axis=1)],
    ],
    ids=["joined", "joined-and-reshaped", "nested"],
)
@pytest.mark.parametrize("reader", ["Neg", "Transpose"])
def test_a_last_softmax_spares_a_part_of_its_input_that_is_read_again(joining, reader):
    nodes = [node("Neg", "x", "a"), node("Relu", "x", "b"), *joining, node("Softmax", "joined"), node(reader, "a", "z")]
    check(nodes, {"x": random(3, 8)}, {"flat": [3, 16]}, "y z", fixed=True)


def test_single_channels_are_joined_as_planes():
    nodes = [node("Conv", "x w", "a"), node("Conv", "x v", "c"), node("Concat", "a c", "j", axis=1)]
    nodes.append(node("MaxPool", "j", kernel_shape=[2, 2]))
    model = check(nodes, {"x": X[:1]}, {name: weights[:1] for name, weights in WEIGHTS.items()}, fixed=True)
    assert steps(model, X[:1]) == ["Convolution", "Convolution", "MaxPool"]
