"""Generates short code for the product of a small constant matrix and a list of vectors."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations

from tilewright.jit import Builder, Value
from tilewright.kernels.convolution.cook_toom import Matrix

_Terms = list[tuple[Fraction, Value]]
_Pairs = list[tuple[int, int]]


def apply_matrix(k: Builder, matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """matrix @ values. Two columns, or two rows, that differ only in some signs share their arithmetic."""
    results = dict(results_in_turn(k, matrix, values))
    return [results[i] for i in range(len(matrix))]


def results_in_turn(k: Builder, matrix: Matrix, values: Sequence[Value]) -> Iterator[tuple[int, Value]]:
    """Each result of `apply_matrix`, with its row. A caller that uses each as it comes needs the fewest registers."""
    column_pairs, rows, row_pairs = _folded(matrix)
    values = list(values)
    for i, j in column_pairs:
        values[i], values[j] = values[i] + values[j], values[i] - values[j]

    for i, j in row_pairs:
        same = _combine(k, [(a, value) for a, b, value in zip(rows[i], rows[j], values) if a == b])
        opposite = [(a, value) for a, b, value in zip(rows[i], rows[j], values) if a != b]
        scale = opposite[-1][0]
        part = _combine(k, [(a / scale, value) for a, value in opposite])
        for row, sign in ((i, 1), (j, -1)):
            yield row, _combine(k, [(Fraction(1), same), (sign * scale, part)])
    for i, entries in enumerate(rows):
        if not any(i in pair for pair in row_pairs):
            yield i, _combine(k, list(zip(entries, values)))


def apply_both_ways(
    k: Builder, down: Matrix, across: Matrix, square: Sequence[Sequence[Value]]
) -> Iterator[list[Value]]:
    """The rows of down @ square @ across.T. A caller that stores each as it comes needs the fewest registers."""
    columns = [apply_matrix(k, down, column) for column in zip(*square)]
    return (apply_matrix(k, across, row) for row in zip(*columns))


@cache
def _folded(matrix: Matrix) -> tuple[_Pairs, Matrix, _Pairs]:
    """The mirrored columns, the matrix for the sum and the difference of each such pair, and its mirrored rows."""
    rows = [list(row) for row in matrix]
    column_pairs = _mirrored_pairs(list(zip(*matrix)))
    for i, j in column_pairs:
        for row in rows:
            row[i], row[j] = (row[i] + row[j]) / 2, (row[i] - row[j]) / 2
    return column_pairs, tuple(map(tuple, rows)), _mirrored_pairs(rows)


def _mirrored_pairs(lines: Sequence[Sequence[Fraction]]) -> _Pairs:
    pairs: _Pairs = []
    for i, j in combinations(range(len(lines)), 2):
        entries = [(a, b) for a, b in zip(lines[i], lines[j]) if a or b]
        is_mirrored = all(abs(a) == abs(b) for a, b in entries) and len({a == b for a, b in entries}) == 2
        if is_mirrored and not any({i, j} & set(pair) for pair in pairs):
            pairs.append((i, j))
    return pairs


def _combine(k: Builder, terms: _Terms) -> Value:
    """The sum of coefficient * value. It starts from a coefficient of 1 if there is one, which saves a product."""
    (coefficient, total), *others = sorted((term for term in terms if term[0]), key=lambda term: term[0] != 1)
    if coefficient != 1:
        total = total * float(coefficient)
    for coefficient, value in others:
        if abs(coefficient) == 1:
            total = total + value if coefficient > 0 else total - value
        else:
            total = k.fma(value, float(coefficient), total)
    return total
