"""Matrix products on every target."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import node
from tests.reference import assert_close, random
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.matmul import multiply


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [(1, 1, 300, 70), (2, 47, 5, 3), (1, 47, 0, 3), (1, 301, 33, 64), (2, 47, 4099, 3)],
)
def test_a_product_with_a_bias_fills_its_result_and_nothing_beside_it(execute, batch, rows, depth, columns):
    x, weights, bias = random(batch, rows, depth), random(batch, columns, depth).swapaxes(1, 2), random(columns)
    wider = np.full((batch, rows, columns + 1), np.nan, np.float32)

    def lower(planner, x, weights, bias, out):
        multiply(planner, x, weights, out, Epilogue().after_adding(bias))

    execute(lower, x if depth else np.zeros((batch, rows, 1), x.dtype)[..., :0], weights, bias, wider[..., :-1])
    assert_close(wider[..., :-1], x.astype(np.float64) @ weights + bias)
    assert np.isnan(wider[..., -1]).all()


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("fast", 2e-3)])
def test_depth_blocks_serve_open_batches_rows_and_columns(precision, tolerance):
    depth = 4099
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "rows", depth]),
        helper.make_tensor_value_info("w", TensorProto.FLOAT, ["batch", depth, "columns"]),
    ]
    graph = helper.make_graph([node("MatMul", "x w")], "deep", inputs, [helper.make_empty_tensor_value_info("y")])
    model = tw.load(helper.make_model(graph).SerializeToString(), precision=precision, threads=2)
    for batch, rows, columns in [(2, 150, 140), (3, 161, 131)]:
        x = random(batch, rows, depth)
        weights = random(batch, depth, columns)
        assert_close(model(x, weights), x.astype(np.float64) @ weights, tolerance)
