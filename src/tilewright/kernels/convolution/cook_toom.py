"""Derives the matrices of Winograd's algorithm F(m, r), in exact fractions."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import count, islice

Matrix = tuple[tuple[Fraction, ...], ...]

# Points in pairs +p, -p share arithmetic, and points with their reciprocals keep the entries near 1. For five points,
# 2/3 and 3/2 give a third of the error that 1 and 2 do. Four points gain as much by leaving out 0, to form two pairs.
_BEST_POINTS = {
    4: (Fraction(2, 5), Fraction(-2, 5), Fraction(5, 4), Fraction(-5, 4)),
    5: (Fraction(0), Fraction(2, 3), Fraction(-2, 3), Fraction(3, 2), Fraction(-3, 2)),
}


def _points(number: int) -> list[Fraction]:
    def simplest() -> Iterator[Fraction]:
        yield Fraction(1)
        for top in count(2):
            for bottom in range(1, top):
                if math.gcd(top, bottom) == 1:
                    yield from (Fraction(top, bottom), Fraction(bottom, top))

    if number in _BEST_POINTS:
        return list(_BEST_POINTS[number])
    return [Fraction(0), *(sign * size for size in islice(simplest(), number) for sign in (1, -1))][:number]


def _from_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """The coefficients of the product of (x - root), lowest power first."""
    polynomial = [Fraction(1)]
    for root in roots:
        polynomial = [
            lower - root * same for lower, same in zip([Fraction(0), *polynomial], [*polynomial, Fraction(0)])
        ]
    return polynomial


@lru_cache(maxsize=64)
def cook_toom(m: int, r: int) -> tuple[Matrix, Matrix, Matrix]:
    """Aᵀ, G and Bᵀ, such that Aᵀ((G g) * (Bᵀ d)) is the m outputs of the r taps g sliding over d."""
    return _matrices(m, r, _points(m + r - 2))


@lru_cache(maxsize=64)
def integer_cook_toom(m: int, r: int) -> tuple[Matrix, Matrix, Matrix]:
    """`cook_toom` with only integers in G and Bᵀ, which so turn integers into integers. Aᵀ has the rest."""
    points = [Fraction(0), *(Fraction(sign * size) for size in range(1, m + r) for sign in (1, -1))]
    a_transposed, g, b_transposed = _matrices(m, r, points[: m + r - 2])
    factors = [math.lcm(*(entry.denominator for entry in row)) for row in g]
    integer_g = tuple(tuple(entry * factor for entry in row) for row, factor in zip(g, factors))
    divided = tuple(tuple(entry / factor for entry, factor in zip(row, factors)) for row in a_transposed)
    return divided, integer_g, b_transposed


def _matrices(m: int, r: int, points: Sequence[Fraction]) -> tuple[Matrix, Matrix, Matrix]:
    """The matrices are polynomial multiplication, transposed: G and A evaluate at the m + r - 2 points and at
    infinity, and B interpolates by Lagrange's formula, whose denominators go into G.
    """

    def at_infinity(length: int) -> tuple[Fraction, ...]:
        return tuple(Fraction(power == length - 1) for power in range(length))

    a = []
    g = []
    b_transposed = []
    for point in points:
        others = [other for other in points if other != point]
        denominator = math.prod((point - other for other in others), start=Fraction(1))
        a.append(tuple(point**power for power in range(m)))
        g.append(tuple(point**power / denominator for power in range(r)))
        b_transposed.append((*_from_roots(others), Fraction(0)))
    return tuple(zip(*a, at_infinity(m))), (*g, at_infinity(r)), (*b_transposed, tuple(_from_roots(points)))


@lru_cache(maxsize=64)
def noise_gain(m: int, r: int) -> float:
    """For random data, the largest ratio of an output's error to its size, where each product's ratio is 1."""
    a_transposed, g, b_transposed = cook_toom(m, r)
    variances = [sum(x * x for x in g_row) * sum(x * x for x in b_row) for g_row, b_row in zip(g, b_transposed)]
    worst = max(sum(a * a * variance for a, variance in zip(row, variances)) for row in a_transposed)
    return math.sqrt(worst / r)
