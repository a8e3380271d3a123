"""A graph in oneDNN's JSON format, set up for `explain` and `bench` to run."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tilewright.cli.files.images import ImageOptions
from tilewright.cli.files.inputs import Feeds
from tilewright.cli.files.samples import first_sample
from tilewright.cli.terminal import warn
from tilewright.dtypes import DataType, numpy_type
from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.frontends.onnx.tensors import TensorInfo
from tilewright.graph import CompiledPartition, Graph, LogicalTensor, Partition, Tensor
from tilewright.logical_tensor import LayoutType, agree, known
from tilewright.profiling import Explanation
from tilewright.runtime.precision import checked_precision
from tilewright.runtime.threads import resolve_threads


def is_graph_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


class GraphRun:
    """A graph's supported partitions, compiled. Inputs are named by id, and include unsupported ops' results."""

    def __init__(
        self,
        path: Path,
        paths: Sequence[Path],
        shapes: Sequence[str],
        images: ImageOptions,
        threads: int | None,
        exact: bool,
        precision: str | None = None,
    ) -> None:
        self.threads = resolve_threads(threads)
        self.precision = checked_precision("float32" if precision is None else precision, exact)
        partitions = _supported_partitions(path)
        made = {x.id for partition in partitions for x in partition.output_ports}
        ports = {x.id: x for partition in partitions for x in partition.input_ports if x.id not in made}
        self.feeds = _feeds(list(ports.values()), partitions, paths, shapes, images)
        self._stages: list[tuple[CompiledPartition, list[Tensor], list[Tensor]]] = []
        with blame(path):
            tensors = {id: _filled(port, self.feeds[str(id)]) for id, port in ports.items()}
            is_resized = not all(agree(port.dims, self.feeds[str(id)].shape) for id, port in ports.items())
            for partition in partitions:
                inputs = [tensors[x.id] for x in partition.input_ports]
                wanted = [LogicalTensor(x.id, x.data_type) if is_resized else x for x in partition.output_ports]
                compiled = partition.compile(
                    [x.logical_tensor for x in inputs], wanted, threads=threads, exact=exact, precision=self.precision
                )
                outputs = compiled.execute(inputs)
                tensors |= {x.logical_tensor.id: x for x in outputs}
                self._stages.append((compiled, inputs, outputs))

    def run(self) -> None:
        for compiled, inputs, outputs in self._stages:
            compiled.execute(inputs, outputs)

    def explain(self) -> Explanation:
        parts = [compiled.explain(inputs) for compiled, inputs, _ in self._stages]
        return replace(parts[0], steps=[step for part in parts for step in part.steps])


def _supported_partitions(path: Path) -> list[Partition]:
    partitions = Graph.from_json(path).get_partitions()
    reasons = [partition.reason for partition in partitions if not partition.is_supported]
    if len(reasons) == len(partitions):
        raise UnsupportedError(" ".join([f"{path}: it has no op that Tilewright can run.", *reasons]))
    for reason in reasons:
        warn(f"Left out: {reason}")
    return [partition for partition in partitions if partition.is_supported]


def _feeds(
    ports: Sequence[LogicalTensor],
    partitions: Sequence[Partition],
    paths: Sequence[Path],
    shapes: Sequence[str],
    images: ImageOptions,
) -> Feeds:
    infos = [
        TensorInfo(str(x.id), x.dims, None if x.data_type == DataType.UNDEF else numpy_type(x.data_type)) for x in ports
    ]
    feeds = first_sample(infos, paths, shapes, images)
    # A made-up variance that is negative would give NaN, and then the timing of another algorithm.
    for op in (op for partition in partitions for op in partition.ops if op.kind == "BatchNormInference"):
        if (name := str(op.reads[4].id)) in feeds:
            feeds[name] = np.abs(feeds[name])
    return feeds


def _filled(port: LogicalTensor, values: np.ndarray) -> Tensor:
    """A tensor that holds `values`, with the file's strides if it has the file's dims."""
    data_type = DataType.F32 if port.data_type == DataType.UNDEF else port.data_type
    if values.dtype != numpy_type(data_type):
        raise InvalidArgumentError(f"The input {port.id} has dtype {values.dtype}, but the graph takes {data_type}.")
    strides = known(port.strides) if port.layout_type == LayoutType.STRIDED and port.dims == values.shape else None
    tensor = Tensor(LogicalTensor(port.id, data_type, values.shape, strides=strides, property=port.property))
    tensor.numpy()[...] = values
    return tensor
