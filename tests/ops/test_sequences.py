"""Sequences and optionals, inside a model and as its inputs and outputs."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import build, check, check_each, node, run, steps
from tests.reference import random
from tilewright.support.boxes import as_sequence, items_of

X = random(5, 4)
SPLIT = node("SplitToSequence", "x", "s")


def load_with(input_type, nodes, outputs="y"):
    """A model whose only input, `s`, has this type."""
    source = build(nodes, {}, {"first": 0}, outputs)
    source.graph.input.append(helper.make_value_info("s", input_type))
    return tw.load(source.SerializeToString())


def sequence_of(element_type):
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type, [2]))


@pytest.mark.parametrize(
    ("split", "keepdims"), [(None, 0), (None, 1), (1, 0), (1, 1), (2, 1), ([1, 0, 4], 1), ([1] * 5, 0)]
)
def test_a_piece_at_a_constant_position_does_not_cut_the_plan(split, keepdims):
    constants = {"at": -1} if split is None else {"at": -1, "split": split}
    nodes = [node("SplitToSequence", "x" if split is None else "x split", "s", keepdims=keepdims)]
    model = check([*nodes, node("SequenceAt", "s at", "piece"), node("Relu", "piece")], {"x": X}, constants)
    assert steps(model, X) == ["ReLU"]


@pytest.mark.parametrize("new_axis", [0, 1])
def test_a_list_that_is_built_and_joined_does_not_cut_the_plan(new_axis):
    nodes = [node("SequenceEmpty", "", "a"), node("SequenceInsert", "a x", "b"), node("Relu", "x", "r")]
    nodes += [node("SequenceInsert", "b r", "c"), node("ConcatFromSequence", "c", axis=-1, new_axis=new_axis)]
    model = check([*nodes, node("SequenceAt", "c at", "z")], {"x": X}, {"at": 1}, "y z")
    assert not any(step.is_host for step in model.explain(X).steps)


def test_unbind_as_torch_exports_it_drops_the_axis_at_any_position():
    nodes = [node("SplitToSequence", "x one", "s", axis=-1, keepdims=0), node("SequenceAt", "s at")]
    nodes.append(node("ConcatFromSequence", "s", "stacked", axis=0, new_axis=1))
    cases = [{"x": random(3, size), "at": np.array(size - 2)} for size in (1, 4)]
    check_each(nodes, cases, {"one": 1}, "y stacked")


def test_keepdims_has_no_effect_on_longer_pieces():
    nodes = [node("SplitToSequence", "x two", "s", keepdims=0), node("SequenceAt", "s at")]
    np.testing.assert_array_equal(run(nodes, {"x": X}, {"two": 2, "at": -1}), X[4:], strict=True)


def test_positions_may_come_with_the_data():
    nodes = [SPLIT, node("SequenceAt", "s at", "row"), node("Neg", "row", "minus"), node("SequenceErase", "s", "t")]
    nodes += [node("SequenceInsert", "t minus at", "u"), node("ConcatFromSequence", "u", axis=0)]
    nodes.append(node("SequenceLength", "t", "length"))
    check_each(nodes, [{"x": X, "at": np.array(at)} for at in (0, 4, -2)], outputs="y length")


def test_a_sequence_comes_and_goes_as_a_list_of_new_arrays():
    nodes = [node("SequenceAt", "s first", "a"), node("Neg", "a", "b"), node("SequenceInsert", "s b")]
    model = pickle.loads(pickle.dumps(load_with(sequence_of(TensorProto.FLOAT16), nodes, "y b")))
    assert [info.is_sequence for info in (*model.inputs, *model.outputs)] == [True, True, False]
    given = [np.float16([1, 2]), np.float16([3])]
    y, negated = model(given)
    assert [item.tolist() for item in y] == [[1, 2], [3], [-1, -2]] and len(given) == 2
    assert {item.dtype for item in (*y, negated)} == {np.dtype(np.float16)}
    (echoed,) = load_with(sequence_of(TensorProto.FLOAT), [node("Identity", "s")])([X])
    assert np.array_equal(echoed, X) and not np.shares_memory(echoed, X)


def test_a_wrong_sequence_is_refused():
    model = load_with(sequence_of(TensorProto.FLOAT), [node("SequenceLength", "s")])
    assert model([]) == 0
    with pytest.raises(tw.InvalidArgumentError, match="takes a sequence: a list of arrays"):
        model(X)
    with pytest.raises(tw.InvalidArgumentError, match=r"'s\[1\]' has dtype float64"):
        model([X, np.zeros(2)])
    with pytest.raises(tw.UnsupportedError, match="it holds a sequence_type"):
        load_with(helper.make_sequence_type_proto(sequence_of(TensorProto.FLOAT)), [node("Identity", "s")])


def test_an_optional_may_be_none_or_left_out():
    optional = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    model = load_with(optional, [node("OptionalHasElement", "s", "has"), node("Identity", "s")], "has y")
    assert model.run({}) == model.run({"s": None}) == {"has": False, "y": None}
    has, y = model(X)
    assert has and np.array_equal(y, X)
    with pytest.raises(tw.InvalidArgumentError, match="the optional is empty"):
        load_with(optional, [node("OptionalGetElement", "s")])(None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (node("Relu", "s"), "a sequence where it needs a tensor"),
        (node("SequenceLength", "x"), "must be a sequence"),
        (node("SequenceAt", "s nine"), "position 9 is out of range for a sequence of 5"),
        (node("SequenceInsert", "s x nine"), "position 9 is out of range"),
        (node("SequenceInsert", "s nine"), "must have one type"),
        (node("SequenceErase", "empty"), "out of range for a sequence of 0"),
        (node("ConcatFromSequence", "empty", axis=0), "the sequence is empty"),
        (node("ConcatFromSequence", "s", axis=2), "axis 2 is out of range"),
        (node("SplitToSequence", "x zero"), "cannot be split"),
    ],
)
def test_errors_name_the_cause(source, message):
    with pytest.raises(tw.InvalidArgumentError, match=f"{source.op_type} 'y'.*{message}"):
        run([SPLIT, node("SequenceEmpty", "", "empty"), source], {"x": X}, {"zero": 0, "nine": 9})


def test_appending_copies_no_list():
    first = items = items_of(as_sequence([]))
    for length in range(5):
        items = items.inserted(length, X)
    assert items._shared is first._shared and (len(first), len(items)) == (0, 5)


def test_sequences_that_grow_from_one_stay_apart():
    nodes = [SPLIT, node("Neg", "x", "n"), node("SequenceInsert", "s x", "a"), node("SequenceInsert", "s n", "b")]
    nodes += [node("SequenceInsert", "a n last", "c")]
    nodes += [node("ConcatFromSequence", name, f"y{name}", axis=0) for name in "sabc"]
    check(nodes, {"x": X}, {"last": -1}, "ys ya yb yc")
