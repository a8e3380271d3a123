"""The parts of ONNX Runtime's transformer ops whose meaning depends on a rank, which no front end knows."""

import numpy as np

from tilewright.errors import InvalidArgumentError, UnsupportedError
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.ops.checks import INTEGERS, common_type
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, reshaped
from tilewright.runtime.array import Array, Shape

_OUTSIDE_THE_SPAN = Formula(3, (Term("greater_equal", (0, 1)), Term("less", (0, 2)), Term("or", (3, 4))))


class RowsBehindBatch(StaticTranspose, kind="RowsBehindBatch"):
    """[rows, batch..., columns] as [batch..., rows, columns]."""

    order: Shape = ()

    def axes(self, rank: int) -> Shape:
        if rank < 3:
            raise InvalidArgumentError(f"transBatch needs at least 3 axes, but its input has {rank}.")
        return (*range(1, rank - 1), 0, rank - 1)


class SplitHeads(Operator, kind="SplitHeads"):
    """[batch, token, heads * depth] as [batch, head, token, depth]. A tensor that is already split is unchanged."""

    heads: int

    def infer(self, x: Spec) -> Spec:
        if x.rank == 4 and x.shape[1] == self.heads:
            return Spec(x.dtype, x.shape)
        if x.rank != 3 or self.heads < 1 or x.shape[2] % self.heads:
            raise InvalidArgumentError(f"a tensor of shape {x.shape} cannot be split into {self.heads} heads.")
        batch, tokens, hidden = x.shape
        return Spec(x.dtype, (batch, self.heads, tokens, hidden // self.heads))

    def lower(self, site: Site, x: Array) -> Array:
        if x.rank == 4:
            return x
        batch, heads, tokens, depth = site.specs[0].shape
        return x.view((batch, tokens, heads, depth)).transposed((0, 2, 1, 3))


class ProjectionBias(Operator, kind="ProjectionBias"):
    """The part of the joint bias of queries, keys and values that belongs to `x`.

    A tensor that comes split into heads holds its bias already, and gets a zero.
    """

    part: int
    """0 for the queries, 1 for the keys and 2 for the values."""

    def infer(self, bias: Spec, x: Spec) -> Spec:
        if x.rank != 3:
            return Spec.of(np.zeros((), x.dtype))
        start, stop = self._span(bias.shape, x.shape[2])
        return Spec(bias.dtype, (stop - start,)) if bias.value is None else Spec.of(bias.value[start:stop])

    def lower(self, site: Site, bias: Array, x: Array) -> Array:
        return bias.sliced(0, *self._span(bias.shape, x.shape[2]))

    def _span(self, shape: Shape, hidden: int) -> tuple[int, int]:
        """The range of this part in the bias. Queries and keys have the same width, and the values come last."""
        if len(shape) != 1 or shape[0] < (1 if self.part == 2 else 2) * hidden:
            raise InvalidArgumentError(f"the bias has shape {shape}, which is too short for a width of {hidden}.")
        start = shape[0] - hidden if self.part == 2 else self.part * hidden
        return start, start + hidden


class HiddenKeys(Operator, kind="HiddenKeys"):
    """Which keys a mask hides, as [batch, 1, query or 1, key]. `positions` numbers the keys.

    A mask of rank 2 or 3 holds 0 for a hidden key. A mask of rank 1 holds each sequence's end, optionally followed by
    each sequence's start.
    """

    def infer(self, mask: Spec, positions: Spec, queries: Spec) -> Spec:
        common_type(INTEGERS, mask, positions)
        (keys,) = positions.shape
        batch, _, tokens, _ = queries.shape
        if mask.shape in ((batch,), (2 * batch,), (batch, keys)):
            shape: Shape = (batch, 1, 1, keys)
        elif mask.shape in ((batch, tokens, keys), (batch, 1), (1, 1)):
            shape = (mask.shape[0], 1, *mask.shape[1:]) if mask.rank == 3 else (mask.shape[0], 1, 1, 1)
        else:
            kind = UnsupportedError if mask.rank == 4 or mask.shape == (3 * batch + 2,) else InvalidArgumentError
            raise kind(
                f"the mask has shape {mask.shape}, but must have one of {(batch,)}, {(2 * batch,)}, {(batch, keys)} "
                f"and {(batch, tokens, keys)}. Optimise the model for CPUs, or use the original."
            )
        return Spec(np.dtype(bool), shape)

    def lower(self, site: Site, mask: Array, positions: Array, queries: Array) -> Array:
        planner = site.planner
        out = site.output()
        if mask.rank > 1:
            zero = Array.of(np.zeros((), mask.dtype))
            apply(planner, Formula.of("less_equal", 2), [reshaped(planner, mask, out.shape), zero], out)
            return out
        batch = out.shape[0]
        ends = mask.sliced(0, 0, batch).view((batch, 1, 1, 1))
        if mask.shape[0] == batch:
            apply(planner, Formula.of("greater_equal", 2), [positions, ends], out)
        else:
            starts = mask.sliced(0, batch, 2 * batch).view((batch, 1, 1, 1))
            apply(planner, _OUTSIDE_THE_SPAN, [positions, ends, starts], out)
        return out
