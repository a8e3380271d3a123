"""Sparse tensors in the graph API."""

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.convolution.pruned.weights import pruned
from tests.reference import assert_close, random
from tilewright import sparse
from tilewright.graph import Graph, LogicalTensor, Op, Tensor


def graph_of(*ops):
    graph = Graph()
    for op in ops:
        graph.add_op(op)
    graph.finalize()
    return graph


def run(graph, values):
    """Every tensor at a port, by id, once all the partitions have run."""
    tensors = {}
    for partition in graph.get_partitions():
        inputs = [tensors.get(x.id) or Tensor(x, values[x.id]) for x in partition.input_ports]
        compiled = partition.compile([x.logical_tensor for x in inputs], partition.output_ports)
        tensors |= {y.logical_tensor.id: y for y in compiled.execute(inputs)}
    return tensors, compiled, inputs


def encoded(array, encoding):
    return array if encoding == "dense" else sparse.from_dense(array, encoding)


@pytest.mark.parametrize("encoding", ["dense", "coo", "csr"])
@pytest.mark.parametrize("dims", [(3, 4, 5), (None, 4, 5)])
def test_a_transpose_deduces_the_same_dims_for_every_encoding(encoding, dims):
    x, y = LogicalTensor(0, "f32", dims, encoding=encoding), LogicalTensor(1, "f32", encoding=encoding)
    array = pruned(3, 4, 5, zeros=0.5)
    graph = graph_of(Op(0, "StaticTranspose", [x], [y], order=[2, 0, 1]))
    tensors, compiled, inputs = run(graph, {0: encoded(array, encoding)})
    deduced = compiled.query_logical_tensor(1)
    assert (deduced.dims, deduced.encoding) == ((5, dims[0], 4), encoding)
    np.testing.assert_array_equal(tensors[1].numpy(), array.transpose(2, 0, 1))
    if encoding != "dense":
        assert type(tensors[1].sparse()) is type(inputs[0].sparse())
        assert [step.algorithm for step in compiled.explain(inputs).steps] == [f"{encoding}_transpose"]


def test_a_convolution_takes_sparse_weights():
    x, weight = random(1, 128, 8, 8), pruned(64, 128, 1, 1)
    ports = LogicalTensor(0, "f32", x.shape), LogicalTensor(1, "f32", weight.shape, property="constant", encoding="coo")
    op = Op(0, "Convolution", ports, [LogicalTensor(2, "f32")], data_format="NCX", weights_format="OIX")
    tensors, compiled, inputs = run(graph_of(op), {0: x, 1: sparse.from_dense(weight)})
    assert_close(tensors[2].numpy(), reference.conv(x, weight))
    assert "pruned" in [step.algorithm for step in compiled.explain(inputs).steps]


@pytest.mark.parametrize("encoding", ["coo", "csr"])
def test_a_transpose_feeds_a_product(encoding, tmp_path):
    x, weight = random(64, 200), pruned(150, 200)
    turned = LogicalTensor(2, "f32", property="constant", encoding=encoding)
    given = LogicalTensor(1, "f32", weight.shape, property="constant", encoding=encoding)
    source, active, product = LogicalTensor(0, "f32", x.shape), LogicalTensor(3, "f32"), LogicalTensor(4, "f32")
    graph = graph_of(
        Op(0, "ReLU", [source], [active]),
        Op(1, "StaticTranspose", [given], [turned], order=[1, 0]),
        Op(2, "MatMul", [active, turned], [product]),
    )
    graph.to_json(tmp_path / "graph.json")
    graph = Graph.from_json(tmp_path / "graph.json")
    assert [[op.id for op in each.ops] for each in graph.get_partitions()] == [[1], [0, 2]]
    tensors, compiled, inputs = run(graph, {0: x, 1: encoded(weight, encoding)})
    assert_close(tensors[4].numpy(), np.maximum(x, 0).astype(np.float64) @ weight.T)
    compiled.execute([Tensor(y.logical_tensor, y.sparse()) if y.logical_tensor.id == 2 else y for y in inputs])
    assert len(compiled._cache.entries) == 1


def described(id, encoding="dense", property="undef"):
    return LogicalTensor(id, "f32", (4, 4), encoding=encoding, property=property)


@pytest.mark.parametrize(
    ("kind", "inputs", "output", "reason"),
    [
        ("ReLU", [described(0, "coo")], "dense", "tensor 0 is sparse (coo), and this kind of op takes only dense"),
        ("MatMul", [described(0, "csr", "constant"), described(1)], "dense", "only its weights may be"),
        ("MatMul", [described(0), described(1, "csr")], "dense", "only if constant"),
        ("MatMul", [described(0), described(1)], "coo", "tensor 9 is sparse"),
        ("StaticTranspose", [described(0, "coo")], "csr", "its tensors are coo and csr"),
    ],
)
def test_other_uses_say_that_they_are_not_supported(kind, inputs, output, reason):
    attributes = {"order": [1, 0]} if kind == "StaticTranspose" else {}
    (partition,) = graph_of(Op(0, kind, inputs, [described(9, output)], **attributes)).get_partitions()
    assert not partition.is_supported
    assert reason in partition.reason


EYE = np.eye(4, dtype=np.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: described(0, "csc"), "must be one of dense, coo, csr"),
        (lambda: LogicalTensor(0, "f32", (4, 4), strides=(1, 4), encoding="coo"), "cannot have strides"),
        (lambda: LogicalTensor(0, "f32", (4,), encoding="csr"), "csr has 2 or 3 axes"),
        (lambda: described(0, "coo").mem_size, "has no mem_size"),
        (lambda: Tensor(described(0, "coo"), EYE), "needs a sparse tensor, not a ndarray"),
        (lambda: Tensor(described(0, "csr"), sparse.from_dense(EYE)), "is coo of float32 .* says csr"),
        (lambda: Tensor(described(0, "coo"), sparse.from_dense(EYE[1:])), r"shape \(3, 4\)"),
        (lambda: Tensor(described(0), EYE).sparse(), "is dense"),
    ],
)
def test_bad_descriptions_and_tensors_are_refused(make, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        make()


def test_ports_keep_their_encoding():
    x, weights, y = described(0), described(1, "coo", "constant"), described(2)
    (partition,) = graph_of(Op(0, "MatMul", [x, weights], [y])).get_partitions()
    with pytest.raises(tw.InvalidArgumentError, match="given as dense, but the graph says coo"):
        partition.compile([x, described(1)], [y])
    with pytest.raises(tw.InvalidArgumentError, match="its property must be 'constant'"):
        partition.compile([x, described(1, "coo")], [y])
    with pytest.raises(tw.InvalidArgumentError, match="compiled for .*encoding='coo'"):
        partition.compile([x, weights], [y]).execute([Tensor(x, EYE), Tensor(described(1), EYE)])
