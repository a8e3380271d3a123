"""Einsum, as diagonal views, reductions and matrix products."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.kernels.elementwise.formula import Formula
from tilewright.ops.checks import NUMBERS, common_type
from tilewright.ops.matmul import MatMul
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, as_rows, copy, fill, order_like, reshaped
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.matmul import multiply
from tilewright.routines.reduce import reduce
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner
from tilewright.sizes.size import typical

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")
# Choosing the order of the products takes time with the cube of their number.
_MOST_OPERANDS = 32
# NumPy, which folds constants, needs a letter for each label.
_MOST_LABELS = 52

Labels = Sequence[str]
"""A label for each axis: a letter, or for an axis of the ellipsis, its distance from the ellipsis's end."""


class Einsum(Operator, kind="Einsum"):
    equation: str

    def __post_init__(self) -> None:
        terms, _ = parse_equation(self.equation)
        if len(terms) > _MOST_OPERANDS:
            raise UnsupportedError(f"it has {len(terms)} operands, but the most is {_MOST_OPERANDS}.")

    def infer(self, first: Spec, *others: Spec) -> Spec:
        inputs = (first, *others)
        labels, result = self._labels([x.rank for x in inputs])
        sizes: dict[str, int] = {}
        for x, own in zip(inputs, labels):
            for label, size in zip(own, x.shape):
                known = sizes.setdefault(label, size)
                if size != x.shape[own.index(label)] or size != known and 1 not in (size, known):
                    raise InvalidArgumentError(
                        f"the shapes {[x.shape for x in inputs]} do not fit {self.equation!r}: "
                        f"they give {label if label.isalpha() else 'the ellipsis'} two sizes."
                    )
                sizes[label] = size if known == 1 else known
        if len(sizes) > _MOST_LABELS:
            raise UnsupportedError(f"it has {len(sizes)} distinct axes, but the most is {_MOST_LABELS}.")
        return Spec(common_type(NUMBERS, *inputs), tuple(sizes[label] for label in result))

    def lower(self, site: Site, *inputs: Array) -> Array:
        planner = site.planner
        if any(0 in x.shape for x in inputs):
            fill(planner, out := site.output())
            return out
        labels, result = self._labels([x.rank for x in inputs])
        operands = [Operand.of(x, own) for x, own in zip(inputs, labels)]
        while len(operands) > 1:
            i, j = min(combinations(range(len(operands)), 2), key=lambda pair: _product_size(operands, pair, result))
            needed = _needed(operands, (i, j), result)
            b = operands.pop(j)
            a = operands.pop(i)
            a = a.summed(planner, needed.union(b.labels))
            b = b.summed(planner, needed.union(a.labels))
            operands.insert(0, _contract(planner, a, b, needed))
        return operands[0].summed(planner, result).arranged(result)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        labels, result = self._labels([x.ndim for x in inputs])
        numbers = {label: number for number, label in enumerate(sorted(set().union(*labels)))}
        arguments: list[Any] = []
        for x, own in zip(inputs, labels):
            # NumPy sums one term at a time, which float32 would not bear.
            arguments += [x.astype(np.float64) if x.dtype.kind == "f" else x, [numbers[label] for label in own]]
        return np.asarray(np.einsum(*arguments, [numbers[label] for label in result], optimize=True), inputs[0].dtype)

    def _labels(self, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
        """The labels of each input, and of the result."""
        terms, result = parse_equation(self.equation)
        hidden = [rank - len(term.replace(".", "")) for rank, term in zip(ranks, terms)]
        if len(terms) != len(ranks) or any(n < 0 or n and "." not in term for n, term in zip(hidden, terms)):
            raise InvalidArgumentError(f"{self.equation!r} does not fit inputs of the ranks {list(ranks)}.")
        return [_expanded(term, n) for term, n in zip(terms, hidden)], _expanded(result, max(hidden))


class EinsumProduct(MatMul):
    """An Einsum in the form of a MatMul. Unlike a MatMul, it broadcasts the axis that it sums over."""

    equation: str

    def infer(self, a: Spec, b: Spec, bias: Spec | None = None) -> Spec:
        return Einsum(equation=self.equation).infer(a, b)

    def depths(self, a: Spec | Array, b: Spec | Array) -> tuple[int, int]:
        """The size of the summed axis in each operand."""
        return a.shape[-2 if self.transpose_a else -1], b.shape[-1 if self.transpose_b else -2]

    def lower(self, site: Site, a: Array, b: Array, bias: Array | None = None) -> Array:
        left, right = self.depths(a, b)
        if left != right and left == 1:
            a = a.broadcast(_with_depth(a, right, is_last=not self.transpose_a))
        elif left != right:
            b = b.broadcast(_with_depth(b, left, is_last=self.transpose_b))
        return super().lower(site, a, b, bias)


def _with_depth(x: Array, depth: int, is_last: bool) -> tuple[int, ...]:
    return (*x.shape[:-1], depth) if is_last else (*x.shape[:-2], depth, x.shape[-1])


def parse_equation(equation: str) -> tuple[list[str], str]:
    """The terms of the inputs and of the result."""
    match = _EQUATION.fullmatch(equation.replace(" ", ""))
    if match is None:
        raise InvalidArgumentError(f"{equation!r} is not an equation such as 'ij,jk->ik'.")
    inputs, result = match.groups()
    if result is None:
        result = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    if any(letter not in inputs or result.count(letter) > 1 for letter in result.replace(".", "")):
        raise InvalidArgumentError(f"the result of {equation!r} repeats a letter, or has one that no input has.")
    return inputs.split(","), result


def _expanded(term: str, hidden: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *(str(distance) for distance in reversed(range(hidden if ellipsis else 0))), *after]


class Operand(NamedTuple):
    """An array whose axes have distinct labels, and none of them size 1. So a label has one size in all operands."""

    array: Array
    labels: Labels

    @classmethod
    def of(cls, x: Array, labels: Labels) -> "Operand":
        """A view of `x`. A repeated label means the diagonal, whose stride is the sum of its axes' strides."""
        sizes = {label: size for label, size in zip(labels, x.shape) if size != 1}
        strides = [sum(stride for own, stride in zip(labels, x.strides) if own == label) for label in sizes]
        return cls(x.restrided(list(sizes.values()), strides), list(sizes))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, self.array.shape))

    def in_memory_order(self, chosen: Collection[str]) -> list[str]:
        return [self.labels[axis] for axis in self.array.order if self.labels[axis] in chosen]

    def arranged(self, labels: Labels) -> Array:
        """A view with one axis for each of `labels`, which include all the operand's own. Added axes have size 1."""
        sizes = self.sizes
        strides = dict(zip(self.labels, self.array.strides))
        return self.array.restrided([sizes.get(x, 1) for x in labels], [strides.get(x, 1) for x in labels])

    def merged_shape(self, *groups: Labels) -> tuple[int, ...]:
        """The shape with one axis for each group of labels."""
        return tuple(math.prod(self.sizes[label] for label in group) for group in groups)

    def summed(self, planner: Planner, kept: Collection[str]) -> "Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return Operand.of(reduce(planner, self.array, axes, "add"), self.labels) if axes else self


def _needed(operands: Sequence[Operand], pair: Collection[int], result: Labels) -> set[str]:
    """The labels that the product of two operands must not sum over."""
    return set(result).union(*(x.labels for number, x in enumerate(operands) if number not in pair))


def _product_size(operands: Sequence[Operand], pair: tuple[int, int], result: Labels) -> int:
    sizes = operands[pair[0]].sizes | operands[pair[1]].sizes
    needed = _needed(operands, pair, result)
    return math.prod(typical(size) for label, size in sizes.items() if label in needed)


def _contract(planner: Planner, a: Operand, b: Operand, needed: set[str]) -> Operand:
    """The product of two operands, summed over the labels that they share and that are not `needed`."""
    shared = set(a.labels) & set(b.labels)
    if shared <= needed or set(a.labels) == set(b.labels):
        return _multiply_elements(planner, a, b).summed(planner, needed)
    # The second operand is packed, which a constant needs only once. Its own labels fill the vectors.
    if shared.issuperset(b.labels) or a.array.is_constant and not shared.issuperset(a.labels):
        a, b = b, a
    batch = a.in_memory_order(shared & needed)
    depth = a.in_memory_order(shared - needed)
    rows = a.in_memory_order(set(a.labels) - shared)
    columns = b.in_memory_order(set(b.labels) - shared)
    x = as_rows(planner, a.arranged(batch + rows + depth), a.merged_shape(batch, rows, depth))
    weights = _matrices(planner, b.arranged(batch + depth + columns), b.merged_shape(batch, depth, columns))
    out = planner.empty((*x.shape[:2], weights.shape[2]), x.dtype)
    planner.step.algorithm = "gemm"
    planner.step.flops += 2 * out.size * x.shape[-1]
    multiply(planner, x, weights, out, Epilogue())
    labels = batch + rows + columns
    sizes = b.sizes | a.sizes
    return Operand(out.view([sizes[label] for label in labels]), labels)


def _matrices(planner: Planner, x: Array, shape: tuple[int, ...]) -> Array:
    if x.is_constant and x.reshaped(shape) is None:
        return planner.prepare(x, "dense", x.shape, lambda planner, out: copy(planner, x, out)).view(shape)
    return reshaped(planner, x, shape)


def _multiply_elements(planner: Planner, a: Operand, b: Operand) -> Operand:
    sizes = a.sizes | b.sizes
    labels = list(sizes)
    shape = tuple(sizes.values())
    factors = [a.arranged(labels), b.arranged(labels)]
    larger = max(factors, key=lambda x: typical(x.size))
    out = planner.empty(shape, larger.dtype, order_like(larger, shape) if shape and larger.shape == shape else None)
    apply(planner, Formula.of("multiply", 2), factors, out)
    return Operand(out, labels)
