"""Products of a few rows with matrices that are not packed, alone and as the attention of a decoder's step."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.jit import FLOAT32, FLOAT64, INT32, Target
from tilewright.kernels.elementwise.epilogue import EpilogueOptions
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.products.few_queries import FewQueriesOptions, few_queries
from tilewright.kernels.products.few_rows import Form, few_rows, strip_channels
from tilewright.routines.elementwise import apply, with_rows
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, is_always_one
from tilewright.runtime.planner import Planner
from tilewright.sizes.rounding import ceil_div, round_up
from tilewright.sizes.size import always_equal, minimum, typical

BoundEpilogue = tuple[EpilogueOptions, dict[str, Any]]
"""An epilogue's options, and the record of its operands."""

# On a Zen 5, four queries over 1,500 keys ran 1.5 times as fast as with one in each lane, and eight ran 0.9 times.
_MOST_ROWS = 4
# A head of attention has at most so many channels. The kernels walk that axis whole for each row, within L1.
_MOST_SHORT_AXIS = 256
# More rows in a unit would save few readings of the keys, and their scores would push those out of the cache.
_MOST_UNIT_ROWS = 16
# Which inputs of each function may be the score, if the function is to rise or fall steadily with it.
_MONOTONIC_INPUTS = {
    **dict.fromkeys(("add", "subtract", "multiply", "maximum", "minimum"), (0, 1)),
    **dict.fromkeys(("identity", "negate", "divide", "affine", "tanh", "at_least", "at_most", "clamp"), (0,)),
    "where": (1, 2),
}


def are_few(rows: int) -> bool:
    """Whether so many rows would leave most lanes idle, if each took one."""
    return typical(rows) <= _MOST_ROWS


def suits_few_rows(x: Array, matrices: Array) -> bool:
    """Whether x @ matrices is like a product of attention: a few rows by a narrow matrix that changes in each run."""
    is_narrow = 0 < min(typical(matrices.shape[-2:])) <= _MOST_SHORT_AXIS
    return x.dtype == FLOAT32 and not matrices.is_constant and is_narrow and are_few(x.shape[-2])


def multiply_few_rows(planner: Planner, x: Array, matrices: Array, out: Array, epilogue: Epilogue) -> None:
    """out = epilogue(x @ matrices). All three have the same batch axes, and `out` has contiguous rows."""
    rows, depth = x.shape[-2:]
    columns = out.shape[-1]
    form: Form = "deep"
    if typical(depth) <= typical(columns):
        matrices, is_transposed = _as_keys(planner, swapped(matrices))
        form = "shallow, transposed" if is_transposed else "shallow"
    else:
        matrices = with_rows(planner, matrices)
    has_epilogue = bool(epilogue.formula.terms)
    products = planner.empty(out.shape, FLOAT32) if has_epilogue else out
    x = with_rows(planner, x)
    count = math.prod(out.shape[:-2])
    each = planner.share(count, _cycles(planner.target, rows, depth * columns))
    planner.call(
        planner.kernel(few_rows, form, (x.rank, matrices.rank, out.rank)),
        ceil_div(count, each),
        x=x,
        matrix=matrices,
        out=products,
        totals=_totals(planner, rows, columns if form == "deep" else 1),
        each=each,
    )
    if has_epilogue:
        apply(planner, epilogue.formula, [products, *epilogue.operands], out)


def attend_with_few_queries(
    planner: Planner,
    queries: Array,
    keys: Array,
    values: Array,
    out: Array,
    epilogues: Sequence[BoundEpilogue],
    masked_rows_are_zero: bool,
) -> None:
    """As `attend`. All but the keys have contiguous channels, and the epilogues' operands are [..., query, key]."""
    on_queries, on_scores, on_weights = (options for options, _ in epilogues)
    keys, has_transposed_keys = _as_keys(planner, keys)
    has_mask = any(operand.by_channel for operand in on_scores.operands)
    skips_hidden_keys = has_mask and _is_monotonic(on_scores.formula) and not planner.settings.exact
    ranks = (queries.rank, keys.rank, values.rank, out.rank)
    options = FewQueriesOptions(
        ranks, has_transposed_keys, on_queries, on_scores, on_weights, masked_rows_are_zero, skips_hidden_keys
    )

    query_count, depth = queries.shape[-2:]
    key_count, channels = values.shape[-2:]
    group, spacing = _sharing(keys, values)
    groups = math.prod(out.shape[:-2]) // group
    group_rows = group * query_count
    # The rows of a group are cut up only as far as the threads need.
    unit_rows = minimum(ceil_div(group_rows, ceil_div(planner.threads, max(typical(groups), 1))), _MOST_UNIT_ROWS)
    units = groups * ceil_div(group_rows, unit_rows)
    each = planner.share(units, _cycles(planner.target, unit_rows, key_count * (depth + channels)))

    lanes = planner.target.lanes(FLOAT32)
    scores_shape = (unit_rows, round_up(key_count, lanes))
    skipping_shape = scores_shape if skips_hidden_keys else (1, 1)
    planner.call(
        planner.kernel(few_queries, options),
        ceil_div(units, each),
        queries=queries,
        keys=keys,
        values=values,
        out=out,
        **{name: record for name, (_, record) in zip(("on_queries", "on_scores", "on_weights"), epilogues)},
        scratch={
            "queries": planner.scratch((unit_rows, round_up(depth, lanes)), FLOAT32),
            "scores": planner.scratch(scores_shape, FLOAT32),
            "hidden": planner.scratch(skipping_shape, FLOAT32),
            "needed": planner.scratch(skipping_shape, INT32),
            "totals": _totals(planner, unit_rows, channels),
        },
        group=group,
        spacing=spacing,
        unit_rows=unit_rows,
        units=units,
        each=each,
    )


def swapped(x: Array) -> Array:
    """`x` with each of its matrices transposed."""
    return x.transposed((*range(x.rank - 2), x.rank - 1, x.rank - 2))


def _as_keys(planner: Planner, keys: Array) -> tuple[Array, bool]:
    """keys[..., key, channel] with one of those axes contiguous, and whether that is the keys' axis."""
    if keys.strides[-1] != 1 and keys.strides[-2] == 1:
        return keys, True
    return with_rows(planner, keys), False


def _totals(planner: Planner, rows: int, channels: int) -> Array:
    return planner.scratch((rows, round_up(channels, strip_channels(planner.target.lanes(FLOAT32)))), FLOAT64)


def _cycles(target: Target, rows: int, elements: int) -> float:
    """The time to read a matrix from the last cache, and to multiply some rows by it."""
    reading = FLOAT32.itemsize / target.timings.last_cache_bytes_per_cycle
    return typical(elements) * (reading + typical(rows) / target.lanes(FLOAT32))


class _Sharing(NamedTuple):
    """`group` matrices, whose numbers lie `spacing` apart, are one matrix in memory."""

    group: int = 1
    spacing: int = 1


def _sharing(keys: Array, values: Array) -> _Sharing:
    """The innermost batch axis along which both the keys and the values repeat."""

    def repeats(x: Array) -> list[_Sharing]:
        batch = x.shape[:-2]
        axes = [axis for axis, size in enumerate(batch) if always_equal(x.strides[axis], 0) and not is_always_one(size)]
        return [_Sharing(batch[axis], math.prod(batch[axis + 1 :])) for axis in reversed(axes)]

    common = (own for own in repeats(keys) for other in repeats(values) if all(map(always_equal, own, other)))
    return next(common, _Sharing())


def _is_monotonic(formula: Formula) -> bool:
    """Whether the formula only rises, or only falls, with its first input."""
    from_first = {0}
    for number, term in enumerate(formula.terms, formula.arity):
        positions = [position for position, operand in enumerate(term.operands) if operand in from_first]
        allowed = (0,) if term.function == "cast" and term.parameters == (FLOAT32,) else None
        if positions:
            if len(positions) > 1 or positions[0] not in (allowed or _MONOTONIC_INPUTS.get(term.function, ())):
                return False
            from_first.add(number)
    return True
