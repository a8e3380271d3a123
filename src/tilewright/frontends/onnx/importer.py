"""Walks an ONNX model, and gives each node to its rule."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from tilewright.errors import InvalidArgumentError, UnsupportedError, blame
from tilewright.frontends.onnx.files import Message
from tilewright.frontends.onnx.node import Draft, Node
from tilewright.frontends.onnx.rules import RULES
from tilewright.frontends.onnx.tensors import TensorInfo, decode, describe
from tilewright.graph.program import Program, topological_order
from tilewright.logical_tensor import LogicalTensor

OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Imported:
    program: Program
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    defaults: dict[int, TensorInfo]
    """The constants that the file also lists as inputs, by tensor id. A caller may feed them."""


def import_model(model: Message, path: Path | None, outputs: Sequence[str] | None = None) -> Imported:
    graph, draft = model.graph, Draft(path)
    wanted = [value.name for value in graph.output] if outputs is None else list(outputs)
    if not wanted:
        raise InvalidArgumentError("the model has no outputs.")
    nodes = _needed_nodes(graph, wanted)
    _refuse_unknown_ops(nodes)

    used = {*wanted, *(name for message in nodes for name in message.input)} - {""}
    for name in used.intersection(tensor.values.name for tensor in graph.sparse_initializer):
        raise UnsupportedError(f"the initializer {name!r} is sparse, and only dense ones are supported.")
    listed = [describe(value) for value in graph.input]
    input_names = Counter(info.name for info in listed)
    for name, times in input_names.items():
        if times > 1:
            raise InvalidArgumentError(f"two inputs are named {name!r}.")
    tensors = {
        tensor.name: draft.constant(decode(tensor, path))
        for tensor in graph.initializer
        if tensor.name in used or tensor.name in input_names
    }
    defaults = {tensors[info.name].id: info for info in listed if info.name in tensors}
    inputs = tuple(info for info in listed if info.name not in tensors)
    tensors |= {info.name: draft.tensor() for info in inputs}
    opset = _opset(model) if nodes else 0
    for message in nodes:
        with blame(f"{message.op_type} {message.name or message.output[0]!r}"):
            operands = [_find(tensors, name) if name else None for name in message.input]
            results = RULES[message.op_type](Node(draft, message, operands, opset))
            results = results if isinstance(results, list) else [results]
            for name in used.intersection(message.output[len(results) :]):
                raise UnsupportedError(f"its output {name!r} is not supported.")
            for name, tensor in zip(message.output, results):
                if name and tensors.setdefault(name, tensor) is not tensor:
                    raise InvalidArgumentError(f"it writes {name!r}, which already has a value.")

    declared = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    program = Program.of(
        draft.ops, (tensors[info.name].id for info in inputs), (tensors[name].id for name in wanted), draft.constants
    )
    described = tuple(describe(declared[name]) if name in declared else TensorInfo(name, None, None) for name in wanted)
    return Imported(program, inputs, described, defaults)


def _needed_nodes(graph: Message, wanted: Sequence[str]) -> list[Message]:
    """The nodes that the wanted tensors depend on, in running order."""
    nodes = list(graph.node)
    writers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if writers.setdefault(name, position) != position:
                raise InvalidArgumentError(f"two nodes write the tensor {name!r}.")
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    known = [*writers, *(value.name for value in (*graph.input, *graph.initializer, *sparse))]
    for name in set(wanted).difference(known):
        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), map(str, known), 1))
        raise InvalidArgumentError(f"there is no tensor named {name!r} to output.{hint}")

    needs = [{writers[name] for name in node.input if name in writers} for node in nodes]
    needed, pending = set(), [writers[name] for name in wanted if name in writers]
    while pending:
        if (position := pending.pop()) not in needed:
            needed.add(position)
            pending += needs[position]
    order = [position for position in topological_order(needs) if position in needed]
    for position in needed.difference(order):
        raise InvalidArgumentError(f"the graph has a cycle, which leads to the tensor {nodes[position].output[0]!r}.")
    return [nodes[position] for position in order]


def _refuse_unknown_ops(nodes: Sequence[Message]) -> None:
    unknown = Counter(
        node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in nodes
        if node.domain not in _STANDARD_DOMAINS or node.op_type not in RULES
    )
    if unknown:
        listing = ", ".join(f"{name} ({times} times)" if times > 1 else str(name) for name, times in unknown.items())
        raise UnsupportedError(f"these ops are not supported: {listing}.")


def _opset(model: Message) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    if not versions:
        raise InvalidArgumentError("the model names no opset for ONNX's own ops.")
    if max(versions) < OLDEST_OPSET:
        raise UnsupportedError(f"the model has opset {max(versions)}, but the oldest supported is {OLDEST_OPSET}.")
    return int(max(versions))


def _find(tensors: dict[str, LogicalTensor], name: str) -> LogicalTensor:
    if name not in tensors:
        raise InvalidArgumentError(f"it reads {name!r}, which no node, input or initializer gives.")
    return tensors[name]
