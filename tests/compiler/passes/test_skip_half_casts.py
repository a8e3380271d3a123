"""A mask that is cast to float16 keeps its range where ONNX Runtime's does."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.models import check, node, run

LOWEST = np.finfo(np.float32).min
MASK = np.float32([[0, LOWEST, 0], [LOWEST] * 3])
FEEDS = {"x": np.float16([[1, 2, 3], [1, 2, 30]]), "mask": MASK, "is_masked": MASK < 0}
CAST = node("Cast", "mask", "half", to=TensorProto.FLOAT16)


@pytest.mark.parametrize(("kind", "inputs"), [("Add", "x half"), ("Sum", "half x"), ("Where", "is_masked half x")])
def test_a_wholly_masked_row_has_equal_weights(kind, inputs):
    model = check([CAST, node(kind, inputs, "scores"), node("Softmax", "scores")], FEEDS, tolerance=1e-3)
    np.testing.assert_allclose(model(*FEEDS.values())[1], 1 / 3, rtol=1e-3)


def test_other_readers_see_the_rounded_tensor():
    nodes = [CAST, node("Softmax", "half"), node("Cast", "half", "back", to=TensorProto.FLOAT)]
    weights, half, back = run(nodes, {"mask": MASK}, outputs="y half back")
    assert np.isfinite(weights).all()
    assert half.tolist() == back.tolist() == np.where(MASK < 0, -np.inf, 0).tolist()


def test_a_mean_and_the_subtraction_of_it_read_the_same_numbers():
    nodes = [CAST, node("ReduceMean", "half", "mean"), node("Sub", "half mean")]
    assert not run(nodes, {"mask": np.full(4, 1.0003, np.float32)}).any()


def test_a_mean_that_is_taken_in_float32_reads_the_same_numbers_too():
    nodes = [CAST, node("Cast", "half", "back", to=TensorProto.FLOAT), node("ReduceMean", "back", "wide")]
    nodes += [node("Cast", "wide", "mean", to=TensorProto.FLOAT16), node("Sub", "half mean")]
    assert not run(nodes, {"mask": np.full(4, 1000.3, np.float32)}).any()


def test_a_maximum_reads_the_rounded_tensor():
    nodes = [CAST, node("Max", "half half", "most"), node("Cast", "most", to=TensorProto.FLOAT)]
    assert run(nodes, {"mask": np.float32([1000.3, 70000])}).tolist() == [1000.5, np.inf]


def test_a_masked_row_has_equal_weights_whatever_else_reads_the_mask():
    nodes = [CAST, node("Transpose", "half", "other"), node("Add", "x half", "scores"), node("Softmax", "scores")]
    np.testing.assert_allclose(run(nodes, FEEDS, outputs="y other")[0][1], 1 / 3, rtol=1e-3)
