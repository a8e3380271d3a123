"""oneDNN's own sample graphs: they load, partition, deduce their shapes and match a float64 reference."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from tilewright.graph import Graph, LogicalTensor, Tensor

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "onednn" / "graphs"
FILES = sorted(FOLDER.glob("*/*.json"))
if not FILES:
    pytest.skip("oneDNN's sample graphs are not in ../shared/onednn/graphs", allow_module_level=True)
pytest.importorskip("torch")

from tests.graph import reference  # noqa: E402

each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)

MANY_ELEMENTS = 1 << 21
# Inputs that must stay clear of zero, by kind and position.
POSITIVE = {"Log": 0, "Reciprocal": 0, "Divide": 1, "BatchNormInference": 4, "DynamicQuantize": 1, "ReduceProd": 0}
POSITIVE |= {"BatchNormTrainingBackward": 3}


def erased(partition):
    return [LogicalTensor(x.id, x.data_type) for x in partition.output_ports]


def shrunk(partition):
    """The input ports, with a batch of 2 if the partition is large."""
    ports = partition.input_ports
    largest = max([*ports, *partition.output_ports], key=lambda x: math.prod(x.dims))
    if math.prod(largest.dims) < MANY_ELEMENTS or partition.ops[0].kind == "MatMul":
        return ports
    weights = {x.id for op in partition.ops if op.kind == "Convolution" for x in op.inputs[1:]}

    def smaller(x):
        if x.id in weights or x.ndims != largest.ndims:
            return x
        dims = [min(x.dims[0], 2), *x.dims[1:]]
        if x.ndims == 5 and weights:  # The one volume has a batch of 1.
            dims[2] = 8
        return LogicalTensor(x.id, x.data_type, dims, strides=x.strides, property=x.property)

    return [smaller(x) for x in ports]


def seeded(partition, ports):
    random = np.random.default_rng(0)
    positive = {op.inputs[POSITIVE[op.kind]].id for op in partition.ops if op.kind in POSITIVE}
    # Weights as a trained layer has them, so that its sums have unit variance.
    depths = {op.inputs[1].id: math.prod(op.inputs[1].dims[1:]) for op in partition.ops if op.kind == "Convolution"}
    depths |= {op.inputs[1].id: op.inputs[0].dims[-1] for op in partition.ops if op.kind == "MatMul"}
    for x in ports:
        if x.data_type != "f32":
            values = random.integers(0, 2, x.dims) if x.data_type == "boolean" else random.integers(-128, 128, x.dims)
        elif x.id in positive:
            values = np.exp(random.uniform(-0.25, 0.25, x.dims))
        else:
            values = random.standard_normal(x.dims, np.float32) / math.sqrt(depths.get(x.id, 1))
        tensor = Tensor(x)
        tensor.numpy()[...] = values
        yield tensor


@each_file
def test_supported_partitions_deduce_the_files_shapes_and_match_the_reference(path):
    records = {record["id"]: record for record in json.loads(path.read_text())["graph"]}
    partitions = Graph.from_json(path).get_partitions()
    assert sorted(op.id for partition in partitions for op in partition.ops) == sorted(records)
    for partition in partitions:
        if not partition.is_supported:
            assert len(partition.ops) == 1 and partition.ops[0].kind in partition.reason
            continue
        compiled = partition.compile(partition.input_ports, erased(partition))
        assert all(compiled.query_logical_tensor(x.id).dims == x.dims for x in partition.output_ports)

        ports = shrunk(partition)
        inputs = list(seeded(partition, ports))
        outputs = partition.output_ports if ports == partition.input_ports else erased(partition)
        values = {x.logical_tensor.id: x.numpy() for x in inputs}
        reference.run([records[op.id] for op in partition.ops], values)
        for result in partition.compile(ports, outputs).execute(inputs):
            found, expected = result.numpy(), values[result.logical_tensor.id]
            assert found.shape == expected.shape
            if result.logical_tensor.data_type == "f32":
                assert np.abs(found - expected).max() <= 2e-5 * np.abs(expected).max()
            else:
                assert found.dtype == expected.dtype and np.array_equal(found, expected)


@each_file
def test_no_wrong_dim_is_deduced_from_inputs_with_unknown_dims(path):
    random = np.random.default_rng(0)
    for partition in Graph.from_json(path).get_partitions("debug"):
        for share in (0.2, 0.2, 0.5, 1) if partition.is_supported else ():
            inputs = [
                LogicalTensor(x.id, x.data_type, [None if random.random() < share else size for size in x.dims])
                for x in partition.input_ports
            ]
            compiled = partition.compile(inputs, erased(partition))
            for x in partition.output_ports:
                dims = compiled.query_logical_tensor(x.id).dims
                assert dims is None or all(found in (None, size) for found, size in zip(dims, x.dims, strict=True))


@each_file
def test_a_graph_survives_being_written_and_read(path, tmp_path):
    graph = Graph.from_json(path)
    graph.to_json(tmp_path / "copy.json")
    copy = Graph.from_json(tmp_path / "copy.json")
    assert [vars(op) for op in copy.ops] == [vars(op) for op in graph.ops]


def test_only_a_few_kinds_and_narrow_types_are_left_to_the_caller():
    whole = 0
    for path in FILES:
        left = [partition.ops[0] for partition in Graph.from_json(path).get_partitions() if not partition.is_supported]
        whole += not left
        for op in left:
            is_narrow = any(x.data_type in ("s4", "u4", "f8_e4m3", "f8_e5m2") for x in (*op.inputs, *op.outputs))
            assert is_narrow or op.kind in ("InterpolateBackward", "LayerNormBackward", "Dropout", "GenIndex"), op
    assert len(FILES) == 109 and whole >= 99
