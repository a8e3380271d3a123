"""Shapes that depend on the values of inputs, or on the data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.models import check_each, load, node, steps
from tests.reference import random

X = random(4, 6)
POSITIVES = [node("Relu", "x", "r"), node("NonZero", "r", "n"), node("Transpose", "n", "t"), node("GatherND", "x t")]


def test_an_input_that_sets_a_shape_may_be_data_too():
    nodes = [node("Add", "s zero", "shape"), node("Reshape", "x shape", "a"), node("Relu", "a")]
    cases = [{"x": X, "s": np.array(shape)} for shape in ([2, 12], [12, 2], [-1, 3], [1, 2, 12])]
    model = check_each(nodes, cases, {"zero": 0}, "y shape")
    assert steps(model, X, np.array([2, 12])) == ["Add", "ReLU"]


def test_a_shape_that_the_caller_changes_in_place_is_read_again():
    shape = np.array([2, 12])
    model = load([node("Reshape", "x s")], {"x": X, "s": shape}, outputs="y s")
    model(X, shape)
    shape[:] = 8, 3
    assert model(X, shape)[0].shape == (8, 3)
    y, echoed = model(X, np.array([2, 12]))
    assert (y.shape, echoed.tolist()) == ((2, 12), [2, 12])


def test_a_shape_may_be_computed_from_the_data():
    nodes = [node("Abs", "x", "a"), node("ReduceMax", "a", "m", keepdims=0), node("Ceil", "m", "limit")]
    nodes += [node("Range", "zero limit one", "r"), node("Mul", "r m")]
    cases = [{"x": X * scale} for scale in (1, 7, 0, 7.01)]
    check_each(nodes, cases, {"zero": np.float32(0), "one": np.float32(1)}, "y a")


def test_the_size_of_a_tensor_is_known_when_planning():
    nodes = [node("Exp", "x", "e"), node("Size", "e", "n"), node("Unsqueeze", "n first", "s"), node("Reshape", "e s")]
    assert steps(check_each(nodes, [{"x": X}, {"x": X[:1]}], {"first": [0]}), X, reorders=True)[0] == "Exp"


def test_a_selection_may_find_some_none_or_all():
    model = check_each(POSITIVES, [{"x": x} for x in (X, -np.abs(X), np.abs(X), -X, X[:0])])
    assert [step.is_host for step in model.explain(X).steps if step.ops == ("NonZero",)] == [False]


def test_selections_in_series_and_side_by_side():
    nodes = [*POSITIVES, node("Greater", "y one", "big"), node("NonZero", "big", "m"), node("Gather", "y m", "z")]
    nodes += [node("NonZero", "m", "again"), node("NonZero", "x", "beside"), node("Shape", "z", "s")]
    check_each(nodes, [{"x": x} for x in (X, X * 3, -np.abs(X))], {"one": np.float32(1)}, "z again beside s r x one")


def test_a_long_series_of_selections_needs_no_recursion():
    nodes = [node("NonZero", f"x{n}", f"x{n + 1}") for n in range(300)]
    expected = x = np.array([[0, 3, 1], [2, 0, 0]])
    for _ in nodes:
        expected = np.array(np.nonzero(expected[:, :3]))[:, :3]
    cuts = [node("Slice", f"x{n} zero three one", f"c{n}") for n in range(301)]
    for n, each in enumerate(nodes):
        each.input[0] = f"c{n}"
    model = load(nodes + cuts, {"x0": x}, {"zero": [0], "three": [3], "one": [1]}, "c300")
    np.testing.assert_array_equal(model(x), expected)


def test_a_selection_of_constants_or_shapes_is_made_in_advance():
    nodes = [node("Shape", "x", "s"), node("Sub", "s one", "d"), node("NonZero", "d", "n"), node("Gather", "s n")]
    assert steps(check_each(nodes, [{"x": X}, {"x": X[:1]}], {"one": 1}), X) == []


def test_a_selection_from_a_slice_of_open_length_is_left_to_the_run():
    nodes = [node("Shape", "x", "s", end=1), node("Slice", "table first s", "head"), node("NonZero", "head", "n")]
    nodes.append(node("Gather", "x n"))
    model = check_each(nodes, [{"x": X}, {"x": X[:3]}], {"table": [1, 0, 1, 1, 0], "first": [0]})
    assert "NonZero" in steps(model, X)


def test_a_count_that_the_data_gives_sets_the_k_of_a_top_k():
    nodes = [*POSITIVES, node("Shape", "y", "count"), node("Min", "count most", "k"), node("TopK", "y k", "top where")]
    check_each(nodes, [{"x": x} for x in (X, X - 1, X + 1)], {"most": [8]}, "top where")


def test_a_convolution_may_follow_a_selection_of_images():
    nodes = [node("NonZero", "keep", "n"), node("Squeeze", "n first", "i"), node("Gather", "x i", "g")]
    nodes.append(node("Conv", "g w", pads=[1] * 4))
    cases = [{"x": random(3, 4, 6, 6), "keep": np.array(keep, bool)} for keep in ([1, 0, 1], [0, 0, 0], [0, 1, 0])]
    check_each(nodes, cases, {"first": [0], "w": random(8, 4, 3, 3)})


def test_a_bad_shape_is_an_error_and_the_next_call_is_unharmed():
    model = load([*POSITIVES, node("Reshape", "y pairs", "z")], {"x": X}, {"pairs": [-1, 2]}, "z")
    with pytest.raises(tw.InvalidArgumentError, match=r"Reshape 'z'.*\(3,\) cannot take the shape \(-1, 2\)"):
        model(np.float32([[1, 2, 3, -4]]))
    assert model(np.float32([[1, 2, -3, -4]])).tolist() == [[1, 2]]


def test_many_threads_may_share_the_units():
    model, inputs = load(POSITIVES, {"x": X}), [random(4, 6, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(model, inputs)):
            np.testing.assert_array_equal(y, x[x > 0])
