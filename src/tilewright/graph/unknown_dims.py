"""Deduces what is certain about an op's output dims while some of its inputs' dims are unknown.

The op's own shape rule runs with a `Size` for each unknown dim. An output dim that comes out as a plain int depends
on none of them. The others stay unknown, and are checked when the sizes arrive.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.logical_tensor import Dims, known
from tilewright.ops.operator import Operator, Spec, as_list
from tilewright.sizes.size import is_open, settled
from tilewright.sizes.unknown import NeedsValueError, UnknownTrace
from tilewright.support.arrays import MAX_RANK


class PartialSpec(NamedTuple):
    """An input whose dims, or whose rank too, may be unknown."""

    dtype: np.dtype
    dims: Dims | None


def output_dims(operator: Operator, inputs: Sequence[PartialSpec | None]) -> list[Dims] | None:
    """The dims of each output, or None if not even their ranks are certain. An input that is left out is None."""
    ranks = operator.implied_ranks([None if x is None or x.dims is None else len(x.dims) for x in inputs])
    inputs = [x and _ranked(x, rank) for x, rank in zip(inputs, ranks, strict=True)]
    unranked = [number for number, x in enumerate(inputs) if x is not None and x.dims is None]
    if not unranked:
        return _infer(operator, inputs)
    # Below, all the unknown ranks are alike. That suits an op's parameters, but not its data together with them.
    if unranked[0] == 0 and len(unranked) > 1:
        return None
    outcomes = []
    for rank in range(MAX_RANK + 1):
        with suppress(Error):
            outcomes.append(_infer(operator, [x and _ranked(x, rank) for x in inputs]))
    return _common_dims(outcomes)


def open_shape(trace: UnknownTrace, dims: Dims) -> tuple[int, ...]:
    """The dims, with a new size of `trace` for each unknown one."""
    return tuple(trace.unknown() if dim is None else dim for dim in dims)


def _common_dims(outcomes: Sequence[list[Dims] | None]) -> list[Dims] | None:
    """For each output, the dims that all the outcomes agree on. None if they do not agree on the ranks."""
    ranked = [outcome for outcome in outcomes if outcome is not None]
    if len(ranked) < len(outcomes) or len({tuple(map(len, outcome)) for outcome in ranked}) != 1:
        return None
    return [tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes)) for shapes in zip(*ranked)]


def _ranked(x: PartialSpec, rank: int | None) -> PartialSpec:
    return x._replace(dims=(None,) * rank) if x.dims is None and rank is not None else x


def _infer(operator: Operator, inputs: Sequence[PartialSpec | None]) -> list[Dims] | None:
    """`output_dims` for inputs of known ranks. It raises the rule's error if no sizes could mend that."""
    trace = UnknownTrace()
    try:
        specs = [x and _spec(trace, operator, number, x) for number, x in enumerate(inputs)]
        results = as_list(operator.infer(*specs))
    except NeedsValueError:
        return None
    except Error:
        if trace.assumed_nonempty:
            return None
        raise
    return [tuple(None if is_open(size) else settled(size) for size in result.shape) for result in results]


def _spec(trace: UnknownTrace, operator: Operator, number: int, x: PartialSpec) -> Spec:
    """The operator's input `number`. If that is a list of sizes, its elements are unknown sizes too."""
    assert x.dims is not None
    if number not in operator.value_inputs:
        return Spec(x.dtype, open_shape(trace, x.dims))
    shape = known(x.dims)
    if number not in operator.size_inputs or shape is None or math.prod(shape) > MAX_RANK:
        raise NeedsValueError
    return Spec.of_sizes([trace.unknown() for _ in range(math.prod(shape))], shape, x.dtype)
