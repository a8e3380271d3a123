"""ONNX's own node tests. A case must pass if its ops and types are promised, and else pass or be refused at load."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases

import tilewright as tw
from tests.reference import average_pool
from tilewright.frontends.onnx.rules import RULES

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases(None)

TYPES = {
    getattr(TensorProto, name)
    for name in "FLOAT16 FLOAT DOUBLE INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 BOOL".split()
}
RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_promised(case):
    graph, nodes = case.model.graph, list(nodes_of(case.model.graph))
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {attribute.t.data_type for node in nodes for attribute in node.attribute if attribute.HasField("t")}
    types |= {attribute.i for node in nodes for attribute in node.attribute if attribute.name == "to"}
    is_listed = all(not node.domain and (node.op_type in RULES or node.op_type == "If") for node in nodes)
    return is_listed and types <= TYPES and "training" not in case.name


def as_array(value):
    """A sequence is a list of arrays, and an empty optional is None."""
    if value is None or isinstance(value, list):
        return value and [as_array(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def expected_outputs(case, inputs, outputs):
    if case.name == "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True":
        # Its data counts what rounding up adds as padding, though the node has none. ONNX Runtime and torch do not.
        y = average_pool(inputs[0], (5, 5, 5), stride=3, dilation=2, ceil=True, count_padding=True)
        return [y.astype(np.float32)]
    return [as_array(y) for y in outputs]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_case(case):
    try:
        model = tw.load(case.model.SerializeToString())
    except tw.UnsupportedError as error:
        assert not is_promised(case), error
        pytest.skip("refused at load, and not promised")
    is_random = any(node.op_type in RANDOM for node in nodes_of(case.model.graph))
    for inputs, outputs in case.data_sets:
        feeds = {value.name: as_array(x) for value, x in zip(case.model.graph.input, inputs)}
        for actual, expected in zip(model.run(feeds).values(), expected_outputs(case, inputs, outputs), strict=True):
            assert_matches(actual, expected, case, is_random)


def assert_matches(actual, expected, case, is_random):
    assert type(actual) is type(expected)
    if not isinstance(expected, np.ndarray):
        for item, expected_item in zip(actual or (), expected or (), strict=True):
            assert_matches(item, expected_item, case, is_random)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "iub" and not is_random:
        np.testing.assert_array_equal(actual, expected)
    elif not is_random:
        # ONNX's own runner allows two units in the last place of a bfloat16.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=case.atol)
