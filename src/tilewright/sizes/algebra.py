"""Normal forms of integer expressions, so that two ways of computing one size are seen to be equal.

A form is a constant times a product of factors. Shapes and strides are products, so they multiply and divide exactly
in this form. A sum, a quotient, a minimum and the like each count as one factor.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

Factors = tuple[int, ...]
"""The sorted numbers of the factors of a product. The empty product is 1."""
Terms = dict[Factors, int]
"""A sum of products, with the coefficient of each."""

# A longer sum counts as one term of the next, so that adding up n sizes takes time in proportion to n.
_MOST_TERMS = 16


class Form(NamedTuple):
    """`scale` times the product of the `factors`."""

    scale: int
    factors: Factors = ()


class Algebra:
    """Numbers the factors that it meets. Equal forms have equal values, though equal values may differ in form."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._sums: dict[int, Terms] = {}
        """The terms of each factor that is a short sum."""

    def opaque(self, *definition: Hashable) -> Form:
        """A factor that the algebra cannot simplify. Equal definitions give the same factor."""
        return Form(1, (self._numbers.setdefault(definition, len(self._numbers)),))

    def multiply(self, a: Form, b: Form) -> Form:
        scale = a.scale * b.scale
        return Form(scale, tuple(sorted(a.factors + b.factors))) if scale else Form(0)

    def add(self, a: Form, b: Form) -> Form:
        terms = self._terms(a)
        for factors, coefficient in self._terms(b).items():
            terms[factors] = terms.get(factors, 0) + coefficient
        return self._sum(terms)

    def subtract(self, a: Form, b: Form) -> Form:
        return self.add(a, Form(-b.scale, b.factors))

    def floor_divide(self, a: Form, b: Form) -> Form:
        if (quotient := exact_quotient(a, b)) is not None:
            return quotient
        if b.factors or b.scale < 0:
            return self.opaque("floor_divide", a, b)
        # (d * q + r) // d is q + r // d, so only the remainders of the coefficients stay under the division.
        terms = self._terms(a)
        whole = self._sum({factors: coefficient // b.scale for factors, coefficient in terms.items()})
        rest = self._sum({factors: coefficient % b.scale for factors, coefficient in terms.items()})
        return self.add(whole, self.opaque("floor_divide", rest, b)) if rest.factors else whole

    def remainder(self, a: Form, b: Form) -> Form:
        return self.opaque("remainder", a, b) if exact_quotient(a, b) is None else Form(0)

    def minimum(self, a: Form, b: Form) -> Form:
        return a if a == b else self.opaque("minimum", *sorted((a, b)))

    def maximum(self, a: Form, b: Form) -> Form:
        return a if a == b else self.opaque("maximum", *sorted((a, b)))

    def _terms(self, form: Form) -> Terms:
        if len(form.factors) == 1 and form.factors[0] in self._sums:
            return {factors: form.scale * each for factors, each in self._sums[form.factors[0]].items()}
        return {form.factors: form.scale}

    def _sum(self, terms: Terms) -> Form:
        kept = sorted(term for term in terms.items() if term[1])
        if not kept:
            return Form(0)
        if len(kept) == 1:
            factors, coefficient = kept[0]
            return Form(coefficient, factors)
        scale = math.gcd(*(coefficient for _, coefficient in kept)) * (1 if kept[-1][1] > 0 else -1)
        reduced = {factors: coefficient // scale for factors, coefficient in kept}
        factors = self.opaque("sum", *reduced.items()).factors
        if len(reduced) <= _MOST_TERMS:
            self._sums[factors[0]] = reduced
        return Form(scale, factors)


def exact_quotient(a: Form, b: Form) -> Form | None:
    """a / b, if every factor of b is one of a."""
    if a.scale % b.scale:
        return None
    left = list(a.factors)
    for factor in b.factors:
        if factor not in left:
            return None
        left.remove(factor)
    return Form(a.scale // b.scale, tuple(left))
