"""Short ways to build and run graphs in tests."""

import numpy as np

from tilewright.graph import Graph, LogicalTensor, Op, Tensor


def f32(id, dims=None, **options):
    return LogicalTensor(id, "f32", dims, **options)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def graph_of(*ops):
    graph = Graph()
    for op in ops:
        graph.add_op(op)
    graph.finalize()
    return graph


def compiled_from(*ops, **options):
    (partition,) = graph_of(*ops).get_partitions()
    return partition.compile(partition.input_ports, partition.output_ports, **options)


def one_op(kind, inputs, output=None, **attributes):
    """A compiled op whose output has the id 9."""
    return compiled_from(Op(0, kind, inputs, [output or LogicalTensor(9)], **attributes))


def call(compiled, *arrays):
    """The first output, for inputs with the ids 0, 1, ..."""
    return compiled.execute([Tensor(compiled.query_logical_tensor(id), x) for id, x in enumerate(arrays)])[0].numpy()


def run_graph(graph, arrays, policy="fusion", wildcard=np.negative):
    """Every port's value by id, and the steps. Tensors pass between partitions in the layouts that they choose."""
    tensors, steps = {}, []
    for partition in graph.get_partitions(policy):
        inputs = [tensors.get(x.id) or Tensor(x, arrays[x.id]) for x in partition.input_ports]
        if partition.is_supported:
            compiled = partition.compile([x.logical_tensor for x in inputs], partition.output_ports)
            results = compiled.execute(inputs)
            steps.append((compiled, inputs))
        else:
            result = np.ascontiguousarray(wildcard(inputs[0].numpy()))
            results = [Tensor(f32(partition.output_ports[0].id, result.shape), result)]
        tensors |= {x.logical_tensor.id: x for x in results}
    return {id: x.numpy() for id, x in tensors.items()}, steps


def convolved(x, weights, pads=((1, 1), (1, 1)), stride=1):
    """A 2-D convolution of NXC by XIO, in float64."""
    x = np.pad(x.astype(np.float64), ((0, 0), *pads, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.einsum("nhwcij,ijco->nhwo", windows, weights, optimize=True)


def convolved_ncx(x, weights):
    return convolved(x.transpose(0, 2, 3, 1), weights.transpose(2, 3, 1, 0)).transpose(0, 3, 1, 2)


NCX = {"data_format": "NCX", "weights_format": "OIX", "pads_begin": [1, 1], "pads_end": [1, 1]}


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert np.abs(found - expected).max(initial=0) <= 2e-5 * np.abs(expected).max(initial=0)
