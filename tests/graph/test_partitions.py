"""Building a graph, and dividing it into partitions."""

import numpy as np
import pytest

import tilewright as tw
from tests.graph.building import NCX, assert_close, convolved_ncx, f32, graph_of, normal, run_graph
from tilewright.graph import Graph, LogicalTensor, Op


def op(id, kind, *inputs, **attributes):
    """An op whose output has its own id."""
    return Op(id, kind, [f32(x) for x in inputs], [] if kind == "End" else [f32(id)], **attributes)


def members(graph, policy="fusion"):
    return [[op.id for op in partition.ops] for partition in graph.get_partitions(policy)]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ([op(1, "ReLU", 0, name="act", alpha=1)], "ReLU 'act': there is no attribute 'alpha'"),
        ([op(2, "Convolution", 0, 1, algorithm="direct")], "no attribute 'algorithm'"),
        ([op(2, "Convolution", 0, 1, data_format="NHWC")], "data_format is 'NHWC'"),
        ([op(2, "Concat", 0, 1)], "'axis' is required"),
        ([op(2, "Add", 0)], r"Add \(op 2\): it has 1 inputs"),
        ([op(2, "End", 0, 1)], "one input"),
        ([op(1, "ReLU", 0), Op(1, "Abs", [f32(0)], [f32(2)])], "repeats the op id 1"),
        ([op(1, "ReLU", 0), Op(2, "Abs", [f32(0)], [f32(1)])], "Tensor 1 has two producers: ReLU .* and Abs"),
        ([op(1, "ReLU", 0), Op(2, "Abs", [f32(1, [3])], [f32(2)])], "Tensor 1 has two descriptions"),
        ([op(1, "ReLU", 2), op(2, "Wildcard", 1), op(3, "Abs", 2)], r"cycle: Wildcard \(op 2\), ReLU \(op 1\)\.$"),
        ([op(1, "ReLU", 1)], "cycle: ReLU"),
    ],
)
def test_a_bad_graph_is_refused_by_name(ops, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        graph_of(*ops)


def test_a_refused_op_leaves_no_trace_and_steps_come_in_order():
    graph = Graph()
    with pytest.raises(tw.InvalidArgumentError):
        graph.add_op(Op(1, "ReLU", [f32(0, [2])], [f32(1, [2])], alpha=1))
    graph.add_op(op(1, "ReLU", 0))
    with pytest.raises(tw.InvalidArgumentError, match="finalize"):
        graph.get_partitions()
    graph.finalize()
    with pytest.raises(tw.InvalidArgumentError, match="is finalized"):
        graph.add_op(op(2, "ReLU", 1))
    with pytest.raises(tw.InvalidArgumentError, match="policy is 'max'"):
        graph.get_partitions("max")
    assert members(graph) == [[1]] and members(graph_of()) == []


def test_no_partition_makes_a_cycle_through_a_wildcard():
    graph = graph_of(op(4, "Abs", 3), op(3, "Add", 1, 2), op(2, "Wildcard", 1), op(1, "ReLU", 0))
    assert members(graph) == [[1], [2], [3, 4]]
    assert members(graph, "debug") == [[1], [2], [3], [4]]


def test_a_wildcard_beside_the_ops_does_not_split_them():
    graph = graph_of(op(1, "ReLU", 0), op(2, "Wildcard", 0), op(3, "Add", 1, 2), op(4, "Wildcard", 1))
    assert members(graph) == [[2], [1, 3], [4]]


def test_work_on_constants_joins_its_reader():
    scaled = Op(5, "Abs", [f32(9, property="constant")], [f32(5)])
    graph = graph_of(scaled, op(1, "ReLU", 0), op(2, "Wildcard", 1), op(3, "MatMul", 2, 5))
    assert members(graph) == [[1], [2], [5, 3]]


def test_end_keeps_an_inner_tensor_as_an_output():
    ops = [op(1, "ReLU", 0), op(2, "Square", 1)]
    assert [x.id for x in graph_of(*ops).get_partitions()[0].output_ports] == [2]
    values, _ = run_graph(graph_of(*ops, op(3, "End", 1)), {0: np.float32([-1, 3])})
    assert {id: x.tolist() for id, x in values.items()} == {1: [0, 3], 2: [0, 9]}


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (op(2, "Wildcard", 1, anything="goes"), "for the caller"),
        (op(2, "InterpolateBackward", 1, 0), "kind of op"),
        (op(2, "ReLU6", 1), "kind of op"),
        (Op(2, "Add", [f32(1), LogicalTensor(8, "u4")], [f32(2)]), "tensor 8 has the type u4"),
        (Op(2, "Add", [f32(1), f32(8, [], property="host_scalar")], [f32(2)]), "host_scalar"),
        (Op(2, "Add", [f32(1), LogicalTensor(8, "s32")], [f32(2)]), "mix float32 and int32"),
        (Op(2, "Convolution", [LogicalTensor(7, "s8"), LogicalTensor(8, "s8")], [f32(2)]), "not on int8"),
    ],
)
def test_what_cannot_run_stands_alone_and_says_why(middle, reason):
    partitions = graph_of(op(1, "ReLU", 0), middle, op(3, "ReLU", 2)).get_partitions()
    (alone,) = [partition for partition in partitions if not partition.is_supported]
    assert alone.ops == [middle] and reason in alone.reason
    with pytest.raises(tw.UnsupportedError, match=reason):
        alone.compile(alone.input_ports, alone.output_ports)


@pytest.mark.parametrize("kind", ["Convolution", "MatMul"])
def test_a_chain_of_elementwise_ops_fuses_into_one_step(kind):
    chain = [op(3, "Sigmoid", 2), op(4, "Multiply", 2, 3), op(5, "Clamp", 4, min=-1, max=1), op(6, "Abs", 5)]
    arrays = {0: normal(1, 4, 4, 8), 1: normal(1, 1, 8, 8)}
    _, [(compiled, inputs)] = run_graph(graph_of(op(2, kind, 0, 1), *chain), arrays)
    assert [step.ops for step in compiled.explain(inputs).steps] == [(kind, "Sigmoid", "Multiply", "Clamp", "Abs")]


@pytest.mark.parametrize("has_stem", [False, True])
def test_a_resnet_block_of_single_ops_reorders_only_at_its_two_ends(has_stem):
    def inner(id):
        return f32(id, layout_type="any")

    shape = (1, 16, 14, 14)
    arrays = {0: normal(*shape), 1: normal(16, 16, 3, 3) / 12, 2: normal(16, 16, 3, 3, seed=1) / 12}
    first, second = (f32(id, (16, 16, 3, 3), property="constant") for id in (1, 2))
    x = inner(3) if has_stem else f32(0, shape)
    graph = graph_of(
        *[Op(0, "MaxPool", [f32(0, shape)], [x], kernel=[1, 1], data_format="NCX")] * has_stem,
        Op(1, "Convolution", [x, first], [inner(4)], **NCX),
        Op(2, "ReLU", [inner(4)], [inner(5)]),
        Op(3, "Convolution", [inner(5), second], [inner(6)], **NCX),
        Op(4, "Add", [inner(6), x], [inner(7)]),
        Op(5, "ReLU", [inner(7)], [inner(8)]),
        Op(6, "Reorder", [inner(8)], [f32(9, shape)]),
    )
    values, stages = run_graph(graph, arrays, "debug")
    active = np.maximum(convolved_ncx(arrays[0], arrays[1]), 0)
    assert_close(values[9], np.maximum(convolved_ncx(active, arrays[2]) + arrays[0], 0))
    assert [inputs[0].logical_tensor.layout_type for _, inputs in stages] == ["strided"] + ["opaque"] * (5 + has_stem)
    steps = [step for compiled, inputs in stages for step in compiled.explain(inputs).steps]
    assert [step.ops == ("Reorder",) for step in steps] == [True, *[False] * (5 + has_stem), True]
    # A plain input enters the block twice, and the Add has to transpose it as well.
    transposing = [step.ops for step in steps[1:-1] if "reorder" in step.kernels]
    assert transposing == ([] if has_stem else [("Add",)])


@pytest.mark.parametrize("seed", range(25))
def test_the_two_policies_agree_on_a_random_graph(seed):
    random, shape = np.random.default_rng(seed), (2, 8, 6, 5)
    tensors, arrays, ops = [f32(0, shape)], {0: normal(*shape)}, []
    kinds = {
        "Convolution": NCX,
        "MaxPool": {"kernel": [3, 3], "auto_pad": "SAME_UPPER", "data_format": "NCX"},
        "SoftMax": {"axis": 1},
        **dict.fromkeys(["Add", "Maximum", "ReLU", "Wildcard", "Reorder"], {}),
    }
    for id in range(1, 11):
        kind = str(random.choice(list(kinds)))
        inputs = [random.choice(tensors[-3:]) for _ in range(1 + (kind in ("Add", "Maximum")))]
        if kind == "Convolution":
            inputs.append(f32(100 + id, (8, 8, 3, 3), property=str(random.choice(["constant", "variable"]))))
            arrays[100 + id] = normal(8, 8, 3, 3, seed=id) / 8
        tensors.append(f32(id, layout_type=str(random.choice(["any", "strided"]))))
        ops.append(Op(id, kind, inputs, [tensors[-1]], **kinds[kind]))
    ops.append(Op(0, "End", [tensors[5]], []))
    graph = graph_of(*random.permutation(ops))
    fused, single = (run_graph(graph, arrays, policy)[0] for policy in ("fusion", "debug"))
    assert {5, 10} <= fused.keys()
    for id, value in fused.items():
        assert_close(value, single[id])
