"""Inputs at the edge of ONNX's definitions. ONNX Runtime decides, unless the standard is clear."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import check, check_each, node, run
from tests.reference import random


@pytest.mark.parametrize("shapes", [[(1, 2, 0, 4), (3, 2, 5, 4)], [(3, 2, 5, 4), (9, 9, 0, 9)], [(1, 0, 0), (2, 1, 0)]])
def test_an_input_that_adds_nothing_to_a_concat_may_have_other_sizes(shapes):
    arrays = {"a": random(*shapes[0]), "b": random(*shapes[1])}
    nodes = [node("Relu", "a", "c"), node("Relu", "b", "d"), node("Concat", "c d", axis=2)]
    np.testing.assert_array_equal(run(nodes, {}, arrays), check(nodes, arrays).run(arrays)["y"], strict=True)


def test_an_empty_input_that_would_leave_a_gap_in_a_concat_is_refused():
    with pytest.raises(tw.InvalidArgumentError, match="differ on an axis other than 1"):
        run([node("Concat", "a b", axis=1)], {"a": random(0, 3), "b": random(2, 5)})


@pytest.mark.parametrize("axes", [[], [0, 0]])
def test_squeeze_takes_an_empty_list_and_a_repeated_axis(axes):
    check([node("Squeeze", "x axes")], {"x": random(1, 3, 1)}, {"axes": np.int64(axes)})


@pytest.mark.parametrize("mode", ["linear", "cubic", "nearest"])
@pytest.mark.parametrize("scales", [(1.05, 1.05), (2, 1.05)])
def test_a_resize_that_changes_no_size_gives_its_input(mode, scales):
    check([node("Resize", "x _ scales", mode=mode)], {"x": random(1, 2, 7, 7)}, {"scales": np.float32([1, 1, *scales])})


BACKWARD_SLICE = node("Slice", "x start end axis step")
FAR_ENDS = [2**63 - 1, 2**63 - 2, 2**31, 2**31 - 1, 2**31 - 2, -(2**63)]


@pytest.mark.parametrize("end", FAR_ENDS)
def test_a_backward_slice_to_the_largest_integer_runs_to_the_first_element(end):
    constants = {"start": [-1], "end": [end], "axis": [0], "step": [-2]}
    check_each([BACKWARD_SLICE], [{"x": random(size)} for size in (3, 6, 1, 0)], constants)
    check([BACKWARD_SLICE], {}, {"x": random(5), **constants})


def test_the_end_of_a_backward_slice_may_be_an_input():
    cases = [{"x": random(5), "end": np.int64([end])} for end in (*FAR_ENDS, 2)]
    check_each([BACKWARD_SLICE], cases, {"start": [-1], "axis": [0], "step": [-1]})


def test_a_backward_slice_to_the_largest_integer_reverses_a_shape_of_open_sizes():
    nodes = [node("Shape", "x", "s"), node("Slice", "s start end axis step", "back"), node("Reshape", "x back")]
    constants = {"start": [-1], "end": [2**63 - 1], "axis": [0], "step": [-1]}
    check_each(nodes, [{"x": random(2, 3)}, {"x": random(5, 4)}], constants)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_shrink_takes_its_first_condition_where_both_hold(dtype):
    nodes = [node("Shrink", "x", lambd=-2.0, bias=1.0)]
    arrays = {"x": np.arange(-4, 5, dtype=dtype)}
    np.testing.assert_array_equal(run(nodes, {}, arrays), check(nodes, arrays).run(arrays)["y"], strict=True)


@pytest.mark.parametrize(("inputs", "sizes"), [("x sizes", [2, 2]), ("x sizes", [6, -1]), ("x sizes", [5]), ("x", [])])
def test_a_split_is_checked_even_if_its_parts_are_only_joined_again(inputs, sizes):
    nodes = [node("Split", inputs, "a b"), node("Concat", "a b", axis=0)]
    with pytest.raises(tw.InvalidArgumentError, match="cannot be split into 2 parts"):
        run(nodes, {"x": random(5)}, {"sizes": np.int64(sizes)}, opset=17)
