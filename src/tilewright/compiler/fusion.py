"""Finds the nodes that can run as one kernel: a chain of elementwise ops, with the op that feeds it."""

import heapq

from tilewright.compiler.program import Node, Program
from tilewright.ops.elementwise import Elementwise

Group = tuple[Node, ...]
"""Nodes in running order. Only the last one's outputs are read outside, and at most one is not elementwise."""

# A formula is repeated for each vector of a register tile, so its length multiplies the time to compile.
_MOST_NODES = 24


def fuse(program: Program) -> list[Group]:
    nodes, readers, writers = program.nodes, program.readers(), program.writers()
    taken: set[int] = set()
    groups = []
    for last in reversed(range(len(nodes))):
        if last in taken:
            continue
        chain: set[int | None] = set()
        head: list[int] = []
        candidates = [-last]
        # Latest first, so that all of a candidate's readers have been decided. Of two heads, the later one wins.
        while candidates and len(chain) < _MOST_NODES:
            position = -heapq.heappop(candidates)
            node = nodes[position]
            if position in taken or (position != last and not chain.issuperset(readers[node.outputs[0]])):
                continue
            if isinstance(node.operator, Elementwise):
                chain.add(position)
                for tensor in node.reads:
                    if tensor in writers:
                        heapq.heappush(candidates, -writers[tensor])
            elif position == last or (node.operator.takes_tail and not head):
                head.append(position)
            else:
                continue
            taken.add(position)
        groups.append(tuple(nodes[position] for position in sorted([*head, *(p for p in chain if p is not None)])))
    return groups[::-1]
