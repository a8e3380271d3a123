"""Divides a graph's ops into partitions, in an order that they can run in."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from tilewright.graph.api.partition import Partition
from tilewright.graph.api.support import END, Entry
from tilewright.logical_tensor import Property

Groups = list[list[Entry]]


def partitions_of(entries: Sequence[Entry], policy: str) -> list[Partition]:
    """`entries` are in running order. An End is in no partition: it only makes a port of its input."""
    groups = POLICIES[policy]([entry for entry in entries if entry.op.kind != END])
    readers = _readers(entries)
    partitions = []
    for group in groups:
        ops = [entry.op for entry in group]
        members, made = {op.id for op in ops}, {x.id: x for op in ops for x in op.outputs}
        inputs = {x.id: x for op in ops for x in op.reads if x.id not in made}
        outputs = [x for x in made.values() if not readers[x.id] or not members.issuperset(readers[x.id])]
        partitions.append(Partition(group, list(inputs.values()), outputs))
    return partitions


def _one_each(entries: Sequence[Entry]) -> Groups:
    return [[entry] for entry in entries]


def _largest(entries: Sequence[Entry]) -> Groups:
    """The supported ops of each round form one partition, and the round's unsupported ops run before it.

    Only a path from a supported op through an unsupported one starts a new round. So no partition waits for itself,
    and there could not be fewer of them.
    """
    writers = {x.id: entry for entry in entries for x in entry.op.outputs}
    rounds: dict[int, int] = {}
    for entry in entries:
        feeders = [writers[x.id] for x in entry.op.reads if x.id in writers]
        rounds[entry.op.id] = max((rounds[x.op.id] + bool(x.node and not entry.node) for x in feeders), default=0)
    _delay_constant_work(entries, rounds)
    groups: dict[tuple[int, int], list[Entry]] = defaultdict(list)
    for position, entry in enumerate(entries):
        groups[rounds[entry.op.id], len(entries) if entry.node else position].append(entry)
    return [groups[key] for key in sorted(groups)]


def _delay_constant_work(entries: Sequence[Entry], rounds: dict[int, int]) -> None:
    """Ops on constants alone, such as a weight's Dequantize, join their first reader, where they run only once."""
    made = {x.id for entry in entries for x in entry.op.outputs}
    constants = {x.id for entry in entries for x in entry.op.reads if x.property == Property.CONSTANT} - made
    movable, readers = [], _readers(entries)
    for entry in entries:
        if entry.node and constants.issuperset(entry.node.reads):
            constants.update(entry.node.outputs)
            movable.append(entry.op)
    supported = {entry.op.id for entry in entries if entry.node}
    for op in reversed(movable):
        latest = (rounds[reader] - (reader not in supported) for x in op.outputs for reader in readers[x.id])
        rounds[op.id] = min(latest, default=rounds[op.id])


def _readers(entries: Sequence[Entry]) -> dict[int, list[int]]:
    readers: dict[int, list[int]] = defaultdict(list)
    for entry in entries:
        for tensor in entry.op.reads:
            readers[tensor.id].append(entry.op.id)
    return readers


POLICIES: dict[str, Callable[[Sequence[Entry]], Groups]] = {"fusion": _largest, "debug": _one_each}
