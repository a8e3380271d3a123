"""ONNX's own node tests. Each must pass, unless refused_cases.txt lists it, and then it must be refused at load."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tilewright as tw
from tests.frontends.onnx.node_cases import CASES, REWRITE, is_refused, listed_as_refused
from tests.reference import average_pool

REFUSED = listed_as_refused()
RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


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
    if case.name in ("test_dft_inverse", "test_dft_inverse_opset19"):
        # Its data holds a float32 rounding error of twice its tolerance where the exact result is 0.
        y = np.fft.ifft(inputs[0].astype(np.float64).view(complex), axis=1)
        return [np.concatenate([y.real, y.imag], axis=-1).astype(np.float32)]
    return [as_array(y) for y in outputs]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_case(case):
    if case.name in REFUSED:
        assert is_refused(case), f"It loads now. Take it off the list with: {REWRITE}"
        pytest.skip("listed as refused")
    model = tw.load(case.model.SerializeToString())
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


def test_no_op_that_the_standard_defines_as_a_function_is_refused():
    functions = {
        each.name for each in onnx.defs.get_all_schemas() if each.has_function or each.has_context_dependent_function
    }
    refused = {
        case.model.graph.node[0].op_type for case in CASES if case.name in REFUSED and len(case.model.graph.node) == 1
    }
    # CastLike is refused only for types of under 8 bits, and for 8-bit floats.
    assert functions & refused == {"CastLike"}
