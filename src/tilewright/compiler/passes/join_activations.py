"""Recognises GELU and hard-swish where an exporter has spelled them out. Whole, they take far fewer instructions."""

import math

from tilewright.compiler.passes.matching import Match, replace_patterns
from tilewright.compiler.program import Program
from tilewright.ops.operator import KINDS, Operator

# Each is x times a gate times a number, in any order.
_MOST_PRODUCTS = 2


def join_activations(program: Program) -> Program:
    return replace_patterns(program, _find)


def _find(match: Match, tensor: int) -> tuple[Operator, int] | None:
    factors, scale = _product(match, tensor, _MOST_PRODUCTS)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        before = dict(match.taken)
        if match.is_near(scale, 0.5) and _is_one_plus_erf(match, gate, x):
            return KINDS["GELU"](), x
        if match.is_near(scale, 1 / 6) and _is_clipped(match, gate, x):
            return KINDS["HardSwish"](), x
        match.taken = before
    return None


def _product(match: Match, tensor: int, most: int) -> tuple[list[int], float]:
    """`tensor` as some factors times a number, by undoing up to `most` products."""
    factors, scale = [tensor], 1.0
    for _ in range(most):
        # Of two products, the one with a number belongs to the pattern: the other may be its input.
        nodes = [node for factor in factors if (node := match.peek(factor, "Multiply", "Divide"))]
        if len(factors) > 1:
            nodes = [node for node in nodes if any(match.number(x) is not None for x in node.reads)]
        if not nodes:
            break
        node, divides = nodes[-1], match.peek(nodes[-1].outputs[0], "Divide") is not None
        if (
            scale != 1
            and any(match.number(x) is not None for x in node.reads)
            or divides
            and not match.number(node.reads[1])
        ):
            break
        match.take(node.outputs[0], "Multiply", "Divide")
        factors.remove(node.outputs[0])
        for place, x in enumerate(node.reads):
            if (number := match.number(x)) is None:
                factors.append(x)
            else:
                scale *= 1 / number if divides and place else number
    return factors, scale


def _is_one_plus_erf(match: Match, gate: int, x: int) -> bool:
    tensor, shift = match.plus(gate)
    erf = match.take(tensor, "Erf") if shift == 1 else None
    factors, scale = _product(match, erf.reads[0], 1) if erf else ([], 0.0)
    return factors == [x] and match.is_near(scale, math.sqrt(0.5))


def _is_clipped(match: Match, gate: int, x: int) -> bool:
    node = match.take(gate, "Clip", "Clamp")
    if node is None:
        return False
    limits = [match.number(limit) for limit in node.reads[1:]] or list(vars(node.operator).values())
    return limits == [0, 6] and match.plus(node.reads[0]) == (x, 3)
