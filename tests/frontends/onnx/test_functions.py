"""Ops that the model or the standard defines as functions."""

import numpy as np
import pytest
from onnx import AttributeProto, helper

import tilewright as tw
from tests.models import branch, build, check, either, node, steps
from tests.reference import assert_close, random, softmax

X = random(2, 5)
OPSETS = [helper.make_opsetid("", 19), helper.make_opsetid("local", 1)]


def call(name, inputs, outputs="y", **attributes):
    return node(name, inputs, outputs, domain="local", **attributes)


def function(name, inputs, outputs, nodes, opsets=OPSETS, **defaults):
    attributes = [helper.make_attribute(key, value) for key, value in defaults.items()]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, opsets, None, attributes)


def referring(each, **references):
    """The node, with float attributes that refer to those of the function around it."""
    for name, outer in references.items():
        each.attribute.append(AttributeProto(name=name, ref_attr_name=outer, type=AttributeProto.FLOAT))
    return each


def load(nodes, functions, constants=None, outputs="y", inputs=None):
    source = build(nodes, inputs or {"x": X}, constants, outputs)
    source.functions.extend(functions)
    source.opset_import.append(OPSETS[1])
    return tw.load(source.SerializeToString())


def leaky(x, slope):
    return np.where(x > 0, x, slope * x)


LEAKY = [referring(node("LeakyRelu", "a", "b"), alpha="slope")]


@pytest.mark.parametrize(
    ("defaults", "given", "slope"), [({"slope": 0.5}, {"slope": 0.25}, 0.25), ({"slope": 0.5}, {}, 0.5), ({}, {}, 0.01)]
)
def test_an_attribute_comes_from_the_call_or_else_the_function_or_else_the_op(defaults, given, slope):
    model = load([call("Leaky", "x", **given)], [function("Leaky", "a", "b", LEAKY, **defaults)])
    assert_close(model(X), leaky(X, slope))


def test_nested_calls_hand_attributes_on_keep_their_names_apart_and_fuse():
    body = [referring(call("Leaky", "y", "x"), slope="first"), call("Leaky", "x", "a")]
    functions = [function("Twice", "y", "a", body), function("Leaky", "a", "b", LEAKY, slope=0.5)]
    model = load([call("Twice", "x", "a", first=0.25), call("Twice", "a")], functions)
    assert_close(model(X), leaky(X, 0.25 * 0.5**3))
    assert len(steps(model, X)) == 1


@pytest.mark.parametrize("is_in_a_branch", [False, True])
@pytest.mark.parametrize(
    ("inputs", "limits"), [("x", (-9, 9)), ("x _ one", (-9, 1)), ("x zero", (0, 9)), ("x zero one", (0, 1))]
)
def test_a_call_may_leave_inputs_out(inputs, limits, is_in_a_branch):
    body = [node("Clip", "a low high", "b")]
    if is_in_a_branch:
        body = [node("Constant", "", "n", value_int=1), node("Equal", "n n", "c")]
        body.append(either("c", node("Clip", "a low high", "t"), branch([], "a"), "b"))
    constants = {"zero": np.float32(0), "one": np.float32(1)}
    model = load([call("Limit", inputs)], [function("Limit", "a low high", "b", body)], constants)
    np.testing.assert_array_equal(model(X), X.clip(*limits))


def test_a_call_may_leave_outputs_out_and_an_output_may_be_an_input():
    three = function("Three", "a", "b c a", [node("Neg", "a", "b"), node("Exp", "a", "c")])
    calls = [call("Three", "x", "p"), helper.make_node("Three", ["x"], ["", "", "q"], domain="local")]
    negated, same = load(calls, [three], outputs="p q")(X)
    np.testing.assert_array_equal([negated, same], [-X, X])


def test_a_function_has_its_own_opset():
    x, old = random(2, 3, 4), function("Old", "a", "b", [node("Softmax", "a", "b")], [helper.make_opsetid("", 11)])
    assert_close(load([call("Old", "x")], [old], inputs={"x": x})(x), softmax(x.reshape(2, 12), 1).reshape(x.shape))


def test_overloads_are_told_apart():
    functions = [function("F", "a", "b", [node(kind, "a", "b")]) for kind in ("Neg", "Abs")]
    functions[1].overload = "magnitude"
    model = load([call("F", "x", "a", overload="magnitude"), call("F", "a")], functions)
    np.testing.assert_array_equal(model(X), -np.abs(X))


@pytest.mark.parametrize(
    ("bodies", "inputs", "cause"),
    [
        ({"F": call("F", "a", "b")}, "x", "the function 'F' calls itself"),
        ({"F": call("G", "a", "b"), "G": call("F", "a", "b")}, "x", "the function 'F' calls itself"),
        ({"F": node("Neg", "a", "b")}, "x x", "it has 2 inputs, but its function takes 1"),
        ({"F": node("Add", "a x", "b")}, "x", "it reads 'x'"),
        ({"F": node("StringNormalizer", "a", "b")}, "x", "not supported: StringNormalizer"),
        ({"F": call("G", "a", "b")}, "x", "not supported: local.G"),
    ],
)
def test_a_broken_function_is_refused(bodies, inputs, cause):
    with pytest.raises(tw.Error, match=cause):
        load([call("F", inputs)], [function(name, "a", "b", [body]) for name, body in bodies.items()])


def test_functions_may_not_nest_without_limit():
    functions = [function(f"F{n}", "a", "b", [call(f"F{n + 1}", "a", "b")]) for n in range(40)]
    with pytest.raises(tw.UnsupportedError, match="nests over 32 deep"):
        load([call("F0", "x")], [*functions, function("F40", "a", "b", [node("Neg", "a", "b")])])


def test_a_standard_function_takes_its_defaults():
    check([node("CenterCropPad", "x shape")], {"x": X}, {"shape": [4, 3]})


def test_a_standard_function_finds_the_types_that_it_depends_on_inside_another_function():
    # The inner "x" has another type than the model's.
    body = [node("Cast", "a", "x", to=11), node("NegativeLogLikelihoodLoss", "x t", "b", ignore_index=0)]
    model = load([call("Loss", "x labels")], [function("Loss", "a t", "b", body)], {"labels": [0, 3]})
    assert model(X).dtype == np.float64 and model(X) == -X[1, 3]
