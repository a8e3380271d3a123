"""A compiled partition travels as its ops and ports, and is compiled again where it arrives."""

import pickle

import numpy as np

from tests.graph.building import call, compiled_from, f32, graph_of, normal, one_op
from tilewright import sparse
from tilewright.graph import Op, Tensor, layouts


def test_a_copy_has_the_same_options_and_results():
    product = Op(0, "MatMul", [f32(0, [None, 8]), f32(1, [8, 8], property="constant")], [f32(2)])
    compiled = compiled_from(product, Op(1, "ReLU", [f32(2)], [f32(3)]), threads=3, exact=True)
    expected = call(compiled, normal(5, 8), normal(8, 8))
    copy = pickle.loads(pickle.dumps(compiled))
    assert copy._settings == compiled._settings
    np.testing.assert_array_equal(call(copy, normal(5, 8), normal(8, 8)), expected)


def test_opaque_layouts_reach_a_process_that_has_not_seen_them(monkeypatch):
    x, weights = normal(1, 4, 5, 5), normal(8, 4, 3, 3)
    formats = {"data_format": "NCX", "weights_format": "OIX"}
    first = one_op("Convolution", [f32(0, x.shape), f32(1, weights.shape)], f32(2, layout_type="any"), **formats)
    assert first.query_logical_tensor(2).layout_type == "opaque"
    second = one_op("ReLU", [first.query_logical_tensor(2)])
    expected = call(first, x, weights).clip(0)
    stored = pickle.dumps((first, second))

    monkeypatch.setattr(layouts, "_ORDERS", {})
    first, second = pickle.loads(stored)
    sums = first.execute([Tensor(first.query_logical_tensor(id), array) for id, array in enumerate((x, weights))])
    np.testing.assert_array_equal(second.execute(sums)[0].numpy(), expected)


def test_a_graph_and_its_partitions_are_pickled():
    graph = graph_of(Op(0, "LeakyReLU", [f32(0, [2])], [f32(1)], alpha=0.5))
    graph, partitions = pickle.loads(pickle.dumps((graph, graph.get_partitions())))
    for partition in (*partitions, *graph.get_partitions()):
        compiled = partition.compile(partition.input_ports, partition.output_ports)
        assert call(compiled, np.float32([-4, 4])).tolist() == [-2, 4]


def test_a_sparse_transpose_is_pickled():
    compiled = one_op("StaticTranspose", [f32(0, [2, 3], encoding="coo")], f32(9, encoding="coo"), order=[1, 0])
    copy = pickle.loads(pickle.dumps(compiled))
    (result,) = copy.execute([Tensor(copy.query_logical_tensor(0), sparse.from_dense(normal(2, 3)))])
    np.testing.assert_array_equal(result.sparse().to_dense(), normal(2, 3).T)
