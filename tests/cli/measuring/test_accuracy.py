"""The accuracy promise, and the run in float64 that judges it."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tests.models import build, either, node
from tests.reference import assert_close, random
from tilewright.cli.measuring.accuracy import Difference, judge
from tilewright.cli.measuring.comparison import Comparison, Timing
from tilewright.cli.measuring.float64 import Float64Model


@pytest.mark.parametrize(
    ("our_error", "their_error", "is_acceptable"),
    [
        (5e-3, 5.05e-3, True),
        (-9e-5, 5e-5, True),
        (7e-4, -2e-4, True),
        (9e-4, -2e-4, False),
        (2e-4, 0, False),
        (np.nan, 0, False),
        (np.nan, np.inf, False),
        (0, 0.5, False),
    ],
)
def test_an_output_must_be_near_the_peer_or_near_float64(our_error, their_error, is_acceptable):
    ours, theirs, exact = ([np.array([1 + error, 0.5])] for error in (our_error, their_error, 0))
    assert judge(ours, theirs, exact).is_acceptable == is_acceptable


def test_the_peers_error_on_one_output_excuses_nothing_on_another():
    verdict = judge(np.array([[1.0], [1.0003]]), np.array([[1.001], [1.0]]), np.ones((2, 1)))
    assert verdict.ours < verdict.theirs and not verdict.holds


def test_the_first_peer_decides_whether_the_promise_holds():
    def peer(our_error, their_error):
        gap = abs(our_error - their_error)
        verdict = judge([np.array(1 + our_error)], [np.array(1 + their_error)], [np.array(1.0)])
        return Timing("peer", "1.0", "f32", 1, Difference(gap, gap), verdict)

    close, rough, better = peer(0, 0), peer(0, 1e-3), peer(1e-3, 0)
    outcomes = [Comparison(close, peers, {}).keeps_promise for peers in ([close, better], [rough], [better, close])]
    assert outcomes == [True, True, False]


def network(dtype, cast_to):
    """The same numbers in either type, with a batch norm to fold, a cast, and a branch that has a constant."""
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("BatchNormalization", "a scale shift shift scale", "b", epsilon=2**-10),
        node("Cast", "count", "c", to=cast_to),
        either("flag", node("Div", "b c", "d"), node("Mul", "b c", "e"), "f"),
        node("Softmax", "f", axis=1),
    ]
    inputs = {"x": random(1, 16, 12, 12).astype(dtype), "count": np.array(7), "flag": np.array(True)}
    constants = {"w": random(16, 16, 3, 3), "scale": np.abs(random(16)) + 1, "shift": random(16, seed=1)}
    return build(nodes, inputs, {name: value.astype(dtype) for name, value in constants.items()}), inputs


def test_a_float32_model_in_float64_matches_onnxs_reference_on_its_float64_twin():
    (narrow, inputs), (wide, wide_inputs) = network("f4", TensorProto.FLOAT), network("f8", TensorProto.DOUBLE)
    (expected,) = ReferenceEvaluator(wide).run(None, wide_inputs)
    assert_close(Float64Model(narrow.SerializeToString()).run(inputs)["y"], expected, 1e-12)


def test_sizes_that_are_worked_out_in_floats_stay_the_same_in_float64():
    """It is how torch exports `int(height * 0.7)`. The same factor also scales the data, in float64."""
    nodes = [node("Shape", "x", "shape"), node("Cast", "shape", "floats", to=TensorProto.FLOAT)]
    nodes += [node("Mul", "floats factor", "scaled"), node("Floor", "scaled", "whole")]
    nodes += [node("Cast", "whole", "end", to=TensorProto.INT64), node("Slice", "x start end", "part")]
    inputs, factor = {"x": random(10)}, np.float32(0.7)
    source = build([*nodes, node("Mul", "part factor")], inputs, {"factor": factor, "start": [0]})
    expected = inputs["x"][:7].astype(np.float64) * float(factor)
    np.testing.assert_array_equal(Float64Model(source.SerializeToString()).run(inputs)["y"], expected, strict=True)
