"""Chains of elementwise functions as data, so that one chain can be fused into any kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.elementwise.functions import FUNCTIONS
from tilewright.kernels.elementwise.vector_math import NumpyMath

_COMMUTATIVE = ("add", "multiply")


class Term(NamedTuple):
    function: str
    operands: tuple[int, ...]
    parameters: tuple[Hashable, ...] = ()


class Formula(NamedTuple):
    """A straight-line program. Its values are numbered: the `arity` inputs, then the terms. The last is the result."""

    arity: int = 1
    terms: tuple[Term, ...] = ()

    @classmethod
    def of(cls, function: str, arity: int = 1, *parameters: Hashable) -> Formula:
        return cls(arity, (Term(function, tuple(range(arity)), parameters),))

    def then(self, other: Formula) -> Formula:
        """Feed this formula's value to the first input of `other`, whose other inputs follow this one's."""
        return _then(self, other)

    def canonical(self) -> Formula:
        """The same formula with the operands of sums and products in order, so that x + y and y + x share a kernel."""
        terms = (
            term._replace(operands=tuple(sorted(term.operands))) if term.function in _COMMUTATIVE else term
            for term in self.terms
        )
        return Formula(self.arity, tuple(terms))

    def evaluate(self, primitives: Any, inputs: Sequence[Any]) -> Any:
        values = list(inputs)
        for function, operands, parameters in self.terms:
            values.append(FUNCTIONS[function](primitives, *(values[number] for number in operands), *parameters))
        return values[-1]

    def compute(self, *inputs: np.ndarray) -> np.ndarray:
        """The formula's value by NumPy."""
        with np.errstate(all="ignore"):
            return np.asarray(self.evaluate(NumpyMath(), inputs))


class FormulaBuilder:
    """Joins formulas into one."""

    def __init__(self, arity: int) -> None:
        self.arity = arity
        self._terms: list[Term] = []

    def apply(self, formula: Formula, inputs: Sequence[int]) -> int:
        """Add `formula` of the values numbered `inputs`, and return the number of its value."""
        numbers = list(inputs)
        for term in formula.terms:
            self._terms.append(term._replace(operands=tuple(numbers[number] for number in term.operands)))
            numbers.append(self.arity + len(self._terms) - 1)
        return numbers[-1]

    def formula(self) -> Formula:
        return Formula(self.arity, tuple(self._terms))


IDENTITY = Formula()


@lru_cache(maxsize=1024)
def _then(first: Formula, second: Formula) -> Formula:
    builder = FormulaBuilder(first.arity + second.arity - 1)
    builder.apply(second, [builder.apply(first, range(first.arity)), *range(first.arity, builder.arity)])
    return builder.formula()


@lru_cache(maxsize=4096)
def result_type(formula: Formula, dtypes: tuple[np.dtype, ...]) -> np.dtype:
    return formula.compute(*(np.ones(1, dtype) for dtype in dtypes)).dtype
