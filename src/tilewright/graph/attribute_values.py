"""Refuses the attribute values that no input could make right, so that `add_op` reports them and not a later run."""

import math
from collections.abc import Callable
from typing import Any

from tilewright.compiler.program import Node
from tilewright.errors import InvalidArgumentError

_Rule = tuple[Callable[[Any], bool], str]


def _at_least(least: int) -> _Rule:
    return lambda values: all(value >= least for value in values), f"each must be at least {least}"


def _is_permutation(order: tuple[int, ...]) -> bool:
    rank = len(order)
    return {axis + rank * (axis < 0) for axis in order} == set(range(rank))


# An attribute means the same in each of oneDNN's kinds that has it, unless the key names a kind too.
_RULES: dict[str | tuple[str, str], _Rule] = {
    **dict.fromkeys(("strides", "dilations", "kernel", "group_shape"), _at_least(1)),
    **dict.fromkeys(("output_padding", "sizes"), _at_least(0)),
    "axes": (lambda axes: len(set(axes)) == len(axes), "must not name an axis twice"),
    "epsilon": (lambda epsilon: epsilon >= 0, "must be at least 0"),
    "groups": (lambda groups: groups >= 1, "must be at least 1"),
    "order": (_is_permutation, "must name each axis once"),
    "shape": (lambda shape: shape.count(-1) < 2 and min(shape, default=0) >= -1, "only one may be negative, as -1"),
    "zps": (lambda zeros: not any(abs(zero) >> 31 for zero in zeros), "each must fit in 32 bits"),
    ("Interpolate", "scales"): (lambda scales: all(scale > 0 for scale in scales), "each must be positive"),
    ("Quantize", "scales"): (lambda scales: all(map(math.isfinite, scales)), "each must be finite"),
    ("SoftPlus", "beta"): (lambda beta: beta != 0, "must not be 0"),
    ("SoftPlusBackward", "beta"): (lambda beta: beta != 0, "must not be 0"),
}


def check_attribute_values(node: Node) -> None:
    op = node.ops[0]
    given = {name: value for name in op.attributes if (value := getattr(node.operator, name)) is not None}
    for name, value in given.items():
        rule = _RULES.get((op.kind, name)) or _RULES.get(name)
        if rule and not rule[0](value):
            raise InvalidArgumentError(f"{name} is {value}, but {rule[1]}.")
    if op.kind == "Interpolate" and not (given.get("sizes") or given.get("scales") or node.value_reads):
        raise InvalidArgumentError("it needs either sizes or scales.")
