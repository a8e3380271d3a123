"""Divides a graph's ops into partitions, in an order that they can run in."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tilewright.graph.partition import Partition
from tilewright.graph.support import END, Entry
from tilewright.logical_tensor import Property

Groups = list[list[Entry]]


def partitions_of(entries: Sequence[Entry], policy: str) -> list[Partition]:
    """The partitions of ops in running order. An End is in no partition: it only makes a port of its input."""
    groups = POLICIES[policy]([entry for entry in entries if entry.op.kind != END])
    readers = _readers(entries)
    partitions = []
    for group in groups:
        ops = [entry.op for entry in group]
        members = {op.id for op in ops}
        made = {x.id: x for op in ops for x in op.outputs}
        inputs = {x.id: x for op in ops for x in op.reads if x.id not in made}
        outputs = [
            x for x in made.values() if not readers[x.id] or any(each.op.id not in members for each in readers[x.id])
        ]
        partitions.append(Partition(group, list(inputs.values()), outputs))
    return partitions


def _one_each(entries: Sequence[Entry]) -> Groups:
    return [[entry] for entry in entries]


def _largest(entries: Sequence[Entry]) -> Groups:
    """The supported ops of each round form one partition, and the round's unsupported ops run before it.

    A round starts only where it must: after a path from a supported op to an unsupported one, so that no partition
    waits for itself, and before an op whose shape a supported op computes, since a plan needs shapes in advance.
    """
    writers = {x.id: entry for entry in entries for x in entry.op.outputs}
    rounds: dict[int, int] = {}
    for entry in entries:
        feeders = [(writers[x.id], x.id) for x in entry.op.reads if x.id in writers]
        earliest = (rounds[each.op.id] + (each.joins and _must_wait(entry, x)) for each, x in feeders)
        rounds[entry.op.id] = max(earliest, default=0)
    _delay_to_readers(entries, rounds)
    groups: dict[tuple[int, int], list[Entry]] = defaultdict(list)
    for position, entry in enumerate(entries):
        groups[rounds[entry.op.id], len(entries) if entry.joins else position].append(entry)
    return [groups[key] for key in sorted(groups)]


def _must_wait(reader: Entry, tensor: int) -> bool:
    """Whether a partition that writes `tensor` has to end before this op."""
    return reader.node is None or not reader.joins or tensor in reader.node.value_reads


def _delay_to_readers(entries: Sequence[Entry], rounds: dict[int, int]) -> None:
    """Move two kinds of op to their first reader's round.

    Ops on constants alone, such as a weight's Dequantize, then run only once. An inner op's result then needs no port.
    """
    made = {x.id for entry in entries for x in entry.op.outputs}
    constants = {x.id for entry in entries for x in entry.op.reads if x.property == Property.CONSTANT} - made
    movable = []
    readers = _readers(entries)
    for entry in entries:
        if entry.node and entry.joins and constants.issuperset(entry.node.reads):
            constants.update(entry.node.outputs)
            movable.append(entry.op)
        elif entry.is_inner:
            movable.append(entry.op)
    for op in reversed(movable):
        latest = (rounds[reader.op.id] - _must_wait(reader, x.id) for x in op.outputs for reader in readers[x.id])
        rounds[op.id] = min(latest, default=rounds[op.id])


def _readers(entries: Sequence[Entry]) -> dict[int, list[Entry]]:
    readers: dict[int, list[Entry]] = defaultdict(list)
    for entry in entries:
        for tensor in entry.op.reads:
            readers[tensor.id].append(entry)
    return readers


POLICIES: dict[str, Callable[[Sequence[Entry]], Groups]] = {"fusion": _largest, "debug": _one_each}
