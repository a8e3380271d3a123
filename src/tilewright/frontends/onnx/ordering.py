"""Puts the nodes of an ONNX graph in running order."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from tilewright.compiler.program import topological_order
from tilewright.errors import InvalidArgumentError
from tilewright.frontends.onnx.files import Message


def subgraphs(node: Message) -> Iterator[Message]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: Message) -> set[str]:
    """The node's inputs, and the names that it captures."""
    return names_captured(node).union(node.input) - {""}


def names_captured(node: Message) -> set[str]:
    """The names that the node's subgraphs read, but do not define."""
    names: set[str] = set()
    for graph in subgraphs(node):
        read = {value.name for value in graph.output}.union(*map(names_read, graph.node))
        given = (value.name for value in (*graph.input, *graph.initializer))
        names |= read.difference(given, *(inner.output for inner in graph.node))
    return names


def needed_nodes(messages: Iterable[Message], wanted: Collection[str]) -> Sequence[Message]:
    """The nodes that the wanted tensors depend on, in running order."""
    nodes = list(messages)
    writers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if writers.setdefault(name, position) != position:
                raise InvalidArgumentError(f"two nodes write the tensor {name!r}.")
    needs = [{writers[name] for name in names_read(node) if name in writers} for node in nodes]
    needed = set()
    pending = [writers[name] for name in wanted if name in writers]
    while pending:
        if (position := pending.pop()) not in needed:
            needed.add(position)
            pending += needs[position]
    order = [position for position in topological_order(needs) if position in needed]
    if unordered := needed.difference(order):
        name = nodes[min(unordered)].output[0]
        raise InvalidArgumentError(f"the graph has a cycle, which leads to the tensor {name!r}.")
    return [nodes[position] for position in order]
