"""Builds, compiles and runs a small network around an op that Tilewright does not know."""

import numpy as np

from tilewright.graph import Graph, LogicalTensor, Op, Tensor

IMAGE, FIRST_WEIGHTS, SECOND_WEIGHTS, SUMS, ACTIVE, SORTED, FEATURES, SCORES = range(8)


def build() -> Graph:
    """Convolution, ReLU, the caller's own op, convolution, mean. Images are NXC and of any size; weights are XIO."""
    image = LogicalTensor(IMAGE, "f32", (None, None, None, 3))
    first = LogicalTensor(FIRST_WEIGHTS, "f32", (3, 3, 3, 16), property="constant")
    second = LogicalTensor(SECOND_WEIGHTS, "f32", (1, 1, 16, 10), property="constant")
    sums, active, features, scores = (LogicalTensor(id, "f32") for id in (SUMS, ACTIVE, FEATURES, SCORES))
    # Nothing can be deduced through a Wildcard, so this says what is known of its result.
    in_order = LogicalTensor(SORTED, "f32", (None, None, None, 16))

    graph = Graph()
    graph.add_op(Op(0, "Convolution", [image, first], [sums], name="stem", auto_pad="same_upper"))
    graph.add_op(Op(1, "ReLU", [sums], [active]))
    graph.add_op(Op(2, "Wildcard", [active], [in_order], name="sort channels"))
    graph.add_op(Op(3, "Convolution", [in_order, second], [features], name="head"))
    graph.add_op(Op(4, "ReduceMean", [features], [scores], axes=[1, 2]))
    graph.finalize()
    return graph


class Network:
    """What a framework would keep: each partition, with its compiled form if Tilewright runs it."""

    def __init__(self, graph: Graph, constants: dict[int, np.ndarray]) -> None:
        self.constants = constants
        self.stages = []
        for partition in graph.get_partitions():
            ports = partition.input_ports, partition.output_ports
            self.stages.append((partition, partition.compile(*ports) if partition.is_supported else None))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        arrays = self.constants | {IMAGE: image}
        for partition, compiled in self.stages:
            if compiled is None:
                (source,) = partition.input_ports
                (result,) = partition.output_ports
                arrays[result.id] = np.sort(arrays[source.id], axis=-1)
            else:
                results = compiled.execute([Tensor(port, arrays[port.id]) for port in partition.input_ports])
                arrays |= {result.logical_tensor.id: result.numpy() for result in results}
        return arrays[SCORES]


def seeded_weights(random: np.random.Generator) -> dict[int, np.ndarray]:
    return {
        FIRST_WEIGHTS: random.standard_normal((3, 3, 3, 16), np.float32),
        SECOND_WEIGHTS: random.standard_normal((1, 1, 16, 10), np.float32),
    }


def main() -> None:
    graph = build()
    random = np.random.default_rng(0)
    print(graph, end="\n\n")
    for partition in graph.get_partitions():
        print(partition, partition.reason)
    network = Network(graph, seeded_weights(random))
    for shape in [(1, 32, 32, 3), (2, 45, 60, 3)]:
        scores = network(random.standard_normal(shape, np.float32))
        print(f"images {shape} give scores {scores.shape}")


if __name__ == "__main__":
    main()
