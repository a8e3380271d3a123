"""Models whose opsets are missing, repeated or newer than the rules."""

import pytest
from onnx import helper

import tilewright as tw
from tests.frontends.onnx.test_functions import call, function
from tests.frontends.onnx.test_functions import load as load_with_functions
from tests.models import build, load, node, onnx_runtime
from tests.reference import assert_close, random
from tilewright.frontends.onnx.opsets import NEWEST_OPSETS

X = random(2, 3, 4)
GELU = node("com.microsoft.Gelu", "x")
SOFTMAX = node("Softmax", "x")


def with_opsets(only_node, opsets):
    source = build([only_node], {"x": X})
    del source.opset_import[:]
    source.opset_import.extend(helper.make_opsetid(*each) for each in opsets)
    return source


@pytest.mark.parametrize(
    ("only_node", "opsets"),
    [
        (GELU, [("com.microsoft", 1)]),
        (GELU, [("", 13)]),
        (SOFTMAX, [("com.microsoft", 1)]),
        (SOFTMAX, [("", 18), ("ai.onnx", 11)]),
        (SOFTMAX, [("", 11), ("", 18)]),
    ],
)
def test_a_missing_or_repeated_opset_is_read_as_onnx_runtime_reads_it(only_node, opsets):
    source = with_opsets(only_node, opsets)
    assert_close(tw.load(source.SerializeToString())(X), onnx_runtime(source, {"x": X})["y"])


@pytest.mark.parametrize(("only_node", "domain", "version"), [(SOFTMAX, "ai.onnx", 99), (GELU, "com.microsoft", 2)])
def test_an_opset_newer_than_any_known_is_refused(only_node, domain, version):
    with pytest.raises(tw.UnsupportedError, match=f"opset {version} of {domain}, but the newest supported"):
        tw.load(with_opsets(only_node, [(domain, version)]).SerializeToString())


def test_a_function_with_too_new_an_opset_is_refused():
    body = function("Late", "a", "b", [node("Relu", "a", "b")], [helper.make_opsetid("", 99)])
    with pytest.raises(tw.UnsupportedError, match="opset 99"):
        load_with_functions([call("Late", "x")], [body])


def test_a_newer_opset_loads_only_the_ops_that_it_left_unchanged(monkeypatch):
    monkeypatch.setitem(NEWEST_OPSETS, "", 12)
    assert_close(load([node("Sin", "x")], {"x": X}, opset=13)(X), load([node("Sin", "x")], {"x": X}, opset=12)(X))
    with pytest.raises(tw.UnsupportedError, match="opset 13"):
        load([SOFTMAX], {"x": X}, opset=13)
