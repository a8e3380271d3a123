"""Applies a formula to strided tensors of one shape."""

from enum import Enum

import numpy as np

from tilewright.jit import INT8, TABLE, UINT8, Builder, Value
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

    # Levels go four vectors at a time, which fill one vector of bytes. Strided loads would only make the code long.
    is_joined = out.dtype in (UINT8, INT8) and all(access is not Access.STRIDED for _, access in inputs)
    wide = k.target.lanes(UINT8) if is_joined and lanes == k.target.vector_bytes // 4 else None

    def compute(start: Value, width: int, count: Value | None) -> None:
        values = []
        for number, (line, (_, access)) in enumerate(zip(lines, inputs)):
            if access is Access.CONSTANT:
                values.append(numbers[number].splat(width))
            else:
                read = line.vector if access is Access.CONTIGUOUS else line.gather
                values.append(read(start, count=count, lanes=width))
        out.store(*index, start, value=formula.evaluate(VectorMath(k), values), count=count)

    row_piece, column_piece = k.unravel(k.task, (0, pieces(out.shape[-1], columns)))
    left, right = share(k, column_piece, columns, out.shape[-1])
    with walk(k, *share(k, row_piece, rows, total_rows), out.shape[:-1]) as (index, _):
        lines = [view[tuple(index)] for view in views]
        numbers = {n: lines[n].load(0) for n, (_, access) in enumerate(inputs) if access is Access.CONSTANT}
        rest = left
        if wide is not None:
            rest = right - (right - left) % wide
            with k.loop(left, rest, wide) as start:
                compute(start, wide, None)
        for strip_loop in whole_and_ragged(k, right - rest, lanes):
            with strip_loop as (start, count):
                compute(rest + start, lanes, count)
