"""Applies a formula to strided tensors of one shape."""

from enum import Enum

import numpy as np

from tilewright.jit import TABLE, Builder, Value, View
from tilewright.kernels.elementwise.formula import Formula, result_type
from tilewright.kernels.elementwise.vector_math import VectorMath
from tilewright.kernels.loops import pieces, share, walk, whole_and_ragged


class Access(Enum):
    """How an input lies along the last axis."""

    CONTIGUOUS, CONSTANT, STRIDED = range(3)


def elementwise(k: Builder, formula: Formula, inputs: tuple[tuple[np.dtype, Access], ...], rank: int) -> None:
    """out = formula(x0, x1, ...). A task takes `rows` lines along the last axis, or `columns` elements of them."""
    dtypes = tuple(dtype for dtype, _ in inputs)
    out = k.tensor("out", result_type(formula, dtypes), rank)
    views = [
        k.tensor(f"x{number}", dtype, rank, contiguous=access is Access.CONTIGUOUS)
        for number, (dtype, access) in enumerate(inputs)
    ]
    rows = k.size("rows")
    columns = k.size("columns")
    total_rows = k.size("total_rows")
    lanes = k.target.vector_bytes // max(4, *(dtype.itemsize for dtype in (out.dtype, *dtypes) if dtype != TABLE))

    def read(line: View, access: Access, column: Value, count: Value | None) -> Value:
        if access is Access.CONSTANT:
            return line.broadcast(0, lanes=lanes)
        return (line.vector if access is Access.CONTIGUOUS else line.gather)(column, count=count, lanes=lanes)

    row_piece, column_piece = k.unravel(k.task, (0, pieces(out.shape[-1], columns)))
    left, right = share(k, column_piece, columns, out.shape[-1])
    with walk(k, *share(k, row_piece, rows, total_rows), out.shape[:-1]) as (index, _):
        lines = [view[tuple(index)] for view in views]
        for strip_loop in whole_and_ragged(k, right - left, lanes):
            with strip_loop as (start, count):
                values = [read(line, access, left + start, count) for line, (_, access) in zip(lines, inputs)]
                out.store(*index, left + start, value=formula.evaluate(VectorMath(k), values), count=count)
