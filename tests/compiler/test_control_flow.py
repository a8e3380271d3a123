"""If, with every kind of condition, and with branches that read the tensors around them."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import branch, check, check_each, either, load, node, steps
from tests.reference import random

X = random(2, 3)
YES, NO = np.array(True), np.array(False)
NEGATE_OR_DOUBLE = either("c", node("Neg", "x", "t"), node("Add", "x x", "e"))


@pytest.mark.parametrize(("condition", "kind"), [(YES, "Negate"), (NO, "Add"), (np.array([True]), "Negate")])
def test_a_constant_condition_leaves_only_its_branch(condition, kind):
    assert steps(check([NEGATE_OR_DOUBLE], {"x": X}, {"c": condition}), X) == [kind]


def test_a_condition_may_follow_from_an_input():
    nodes = [node("Equal", "rate high", "c"), NEGATE_OR_DOUBLE]
    cases = [{"x": X, "rate": np.array(rate)} for rate in (16, 8, 16, 4)]
    model = check_each(nodes, cases, {"high": 16})
    assert steps(model, X, np.array(16)) == ["Equal", "Negate"]


@pytest.mark.parametrize(
    "measure", [[node("Size", "r", "n")], [node("Shape", "r", "s"), node("ReduceProd", "s", "n", keepdims=0)]]
)
def test_a_condition_on_a_shape_costs_no_step_and_hinders_no_fusion(measure):
    nodes = [node("Relu", "x", "r"), *measure, node("Less", "n ten", "c")]
    nodes.append(either("c", node("Neg", "r", "t"), node("Exp", "r", "e")))
    model = check_each(nodes, [{"x": X}, {"x": random(4, 3)}], {"ten": 10})
    assert steps(model, X) == ["ReLU+Negate"]


def test_a_condition_may_depend_on_the_data():
    nodes = [node("ReduceSum", "x", "s", keepdims=0), node("Greater", "s zero", "c")]
    nodes += [either("c", node("Transpose", "x", "t"), node("Mul", "x s", "e"), "a"), node("Relu", "a")]
    check_each(nodes, [{"x": X + 5}, {"x": X - 5}, {"x": random(4, 1) + 5}], {"zero": np.float32(0)}, "y s")


def test_the_branch_that_is_not_taken_need_not_fit_the_input():
    nodes = [node("Shape", "x", "s", end=1), node("Equal", "s one", "c")]
    nodes.append(either("c", node("Squeeze", "x first", "t"), node("Identity", "x", "e")))
    model = load(nodes, {"x": X}, {"one": [1], "first": [0]})
    assert (model(X).shape, model(X[:1]).shape) == ((2, 3), (3,))


def test_nested_branches_read_tensors_and_constants_of_every_level():
    inner = either("d", node("Mul", "m w", "tt"), node("Sub", "r own", "te"), "t")
    nodes = [node("ReduceSum", "m", "s", keepdims=0), node("Greater", "s zero", "d")]
    then = branch([node("Add", "r x", "m"), *nodes, inner], "t", {"own": random(3, seed=1)})
    otherwise = branch([node("Div", "w own", "e")], "e", {"own": random(2, 1, seed=2)})
    cases = [{"x": x, "c": c} for x in (X + 5, X - 5) for c in (YES, NO)]
    check_each([node("Relu", "x", "r"), either("c", then, otherwise)], cases, {"w": X, "zero": np.float32(0)})


def test_a_branch_may_give_what_it_captures_its_own_constant_or_one_tensor_twice():
    then, otherwise = branch([], "x w own", {"own": X * 2}), branch([node("Neg", "x", "e")], "e e x")
    model = load([either("c", then, otherwise, "a b d")], {"x": X, "c": YES}, {"w": X + 1}, "a b d")
    for condition, expected in [(YES, (X, X + 1, X * 2)), (NO, (-X, -X, X))] * 2:
        for result, value in zip(model(X, condition), expected, strict=True):
            np.testing.assert_array_equal(result, value)
            assert not np.shares_memory(result, X)
            result[...] = 0


def test_one_condition_may_be_the_result_of_another_if():
    nodes = [either("a", node("Not", "b", "p"), node("Identity", "b", "q"), "c"), NEGATE_OR_DOUBLE]
    check_each(nodes, [{"x": X, "a": a, "b": b} for a in (YES, NO) for b in (YES, NO)])


def test_every_combination_of_branches():
    nodes, constants = [], {f"bit{n}": 1 << n for n in range(5)} | {"zero": 0}
    for n in range(5):
        nodes += [node("BitwiseAnd", f"k bit{n}", f"m{n}"), node("Greater", f"m{n} zero", f"c{n}")]
        arms = node("Add", f"y{n} bit{n}", f"t{n}"), node("Identity", f"y{n}", f"e{n}")
        nodes.append(either(f"c{n}", *arms, f"y{n + 1}"))
    model = load(nodes, {"y0": np.array(0), "k": np.array(0)}, constants, "y5")
    assert [int(model(np.array(0), np.array(k))) for k in [*range(32), 0, 31]] == [*range(32), 0, 31]
    model.release()
    assert model(np.array(0), np.array(5)) == 5


@pytest.mark.parametrize(
    ("condition", "cause"), [(np.array([True, False]), r"bool\[2\], not one bool"), (np.array(1), "int64")]
)
def test_a_condition_must_be_one_bool(condition, cause):
    with pytest.raises(tw.InvalidArgumentError, match=f"If 'y'.*{cause}"):
        load([NEGATE_OR_DOUBLE], {"x": X, "c": condition})(X, condition)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (node("If", "c", then_branch=branch([], "x")), "a then_branch and an else_branch"),
        (either("c", branch([], "x x"), branch([], "x"), "y z"), "it has 2 outputs, but gives 1"),
        (either("c", node("Neg", "lost", "t"), branch([], "x")), "If 'y': Neg 't': it reads 'lost'"),
        (either("c", node("StringNormalizer", "x", "t"), branch([], "x")), "not supported: StringNormalizer"),
    ],
)
def test_a_broken_if_is_refused_at_load(broken, cause):
    with pytest.raises(tw.Error, match=cause):
        load([broken], {"x": X, "c": YES})
