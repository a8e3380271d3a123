"""Finds the convolutions that feed only one another, which a plan may then run band by band."""

from collections.abc import Sequence

from tilewright.compiler.fusion import Group
from tilewright.compiler.program import Program
from tilewright.ops.convolution import Convolution

Chain = list[Group]


def chains(program: Program, groups: Sequence[Group]) -> list[Chain]:
    """All the groups, in order. In a chain of several, each starts with a convolution of the one before."""
    readers, result = program.readers(), list[Chain]()
    for group in groups:
        if result and _feeds(before := result[-1][-1], group) and len(readers[before[-1].outputs[0]]) == 1:
            result[-1].append(group)
        else:
            result.append([group])
    return result


def _feeds(before: Group, after: Group) -> bool:
    first, second = before[0].operator, after[0].operator
    if not (isinstance(first, Convolution) and isinstance(second, Convolution)):
        return False
    is_free = first.algorithm == second.algorithm == "auto" and first.data_format == second.data_format
    return is_free and after[0].inputs[0] == before[-1].outputs[0]
