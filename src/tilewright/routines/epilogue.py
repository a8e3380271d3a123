"""The elementwise work that follows a kernel's sums, and how it becomes that kernel's epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.kernels.elementwise.epilogue import EpilogueOperand, EpilogueOptions
from tilewright.kernels.elementwise.formula import IDENTITY, Formula
from tilewright.routines.elementwise import reordered
from tilewright.routines.in_place import overwrite_spent_input
from tilewright.runtime.array import Array, Shape, is_always_one
from tilewright.runtime.planner import Planner

_ADD = Formula.of("add", 2)


class Epilogue(NamedTuple):
    """formula(result, *operands). The operands broadcast to the result's shape."""

    formula: Formula = IDENTITY
    operands: tuple[Array, ...] = ()

    def after(self, formula: Formula, *operands: Array) -> Epilogue:
        """This epilogue, applied to formula(result, *operands)."""
        return Epilogue(formula.then(self.formula), (*operands, *self.operands))

    def after_adding(self, bias: Array | None) -> Epilogue:
        return self if bias is None else self.after(_ADD, bias)

    def transposed(self, shape: Shape, order: Sequence[int]) -> Epilogue:
        """The epilogue of a result of `shape`, once that is transposed."""
        return Epilogue(self.formula, tuple(x.broadcast(shape).transposed(order) for x in self.operands))

    def bind(self, planner: Planner, out: Array, *sources: Array) -> tuple[EpilogueOptions, dict[str, Any]]:
        """The epilogue and the argument `out`, for a kernel that reads `sources` and writes `out` as a matrix."""
        epilogue, operands = self.bind_operands(planner, out.shape)
        result = out.view(_as_matrix(out.shape))
        overwrite_spent_input(result, list(operands.values()), sources)
        return epilogue, {"out": {"values": result, **operands}}

    def bind_operands(self, planner: Planner, shape: Shape) -> tuple[EpilogueOptions, dict[str, Array]]:
        """The epilogue of an `Output` of this shape, and the fields that hold its operands."""
        matrix = _as_matrix(shape)
        arguments = {}
        kinds = []
        for number, operand in enumerate(self.operands):
            whole = operand.broadcast(shape)
            rows = whole.reshaped(matrix)
            if rows is None or (rows.strides[1] not in (0, 1) and matrix[1] > 1):
                rows = reordered(planner, whole).view(matrix)
            arguments[f"operand{number}"] = rows
            # An axis of size 1 may have any stride, though nothing changes along it.
            by_row, by_channel = (stride != 0 and not is_always_one(size) for size, stride in zip(matrix, rows.strides))
            kinds.append(EpilogueOperand(rows.dtype, by_row, by_channel))
        return EpilogueOptions(self.formula.canonical(), tuple(kinds)), arguments


def _as_matrix(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]
