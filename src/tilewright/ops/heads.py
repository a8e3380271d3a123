"""The parts of transformer ops whose meaning depends on a rank or a size, which no front end knows."""

import numpy as np

from tilewright.errors import InvalidArgumentError
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.kernels.sampling.cache import PIECE_PLACES, append_to_cache
from tilewright.ops.checks import FLOATS, INTEGERS, axis_of, broadcast, common_type, integers
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.operator import Operator, Site, Spec
from tilewright.routines.elementwise import apply, copy, reshaped, with_rows
from tilewright.runtime.array import Array, Shape
from tilewright.sizes.rounding import ceil_div
from tilewright.sizes.size import maximum, typical

_OUTSIDE_THE_SPAN = Formula(3, (Term("greater_equal", (0, 1)), Term("less", (0, 2)), Term("or", (3, 4))))


class RowsBehindBatch(StaticTranspose, kind="RowsBehindBatch"):
    """[rows, batch..., columns] as [batch..., rows, columns]."""

    order: Shape = ()

    def axes(self, rank: int) -> Shape:
        if rank < 3:
            raise InvalidArgumentError(f"transBatch needs at least 3 axes, but its input has {rank}.")
        return (*range(1, rank - 1), 0, rank - 1)


class SwapWithLast(StaticTranspose, kind="SwapWithLast"):
    """Exchanges one axis with the last."""

    order: Shape = ()
    axis: int

    def axes(self, rank: int) -> Shape:
        axis = axis_of(self.axis, rank)
        order = list(range(rank))
        order[axis] = rank - 1
        order[-1] = axis
        return tuple(order)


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
        return _by_head(x, site.specs[0].shape[3])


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

    A mask of rank 2 to 4 holds 0 for a hidden key. At rank 4 it is a square for the longest sequence, in which the
    queries are the last tokens so far. A mask of rank 1 holds each sequence's end. Each sequence's start may follow, or
    else offsets that only GPUs read.
    """

    def infer(self, mask: Spec, positions: Spec, queries: Spec) -> Spec:
        common_type(INTEGERS, mask, positions)
        (keys,) = positions.shape
        batch, _, tokens, _ = queries.shape
        if mask.shape in ((batch,), (2 * batch,), (3 * batch + 2,), (batch, keys)):
            shape: Shape = (batch, 1, 1, keys)
        elif mask.shape in ((batch, tokens, keys), (batch, 1), (1, 1)):
            shape = (mask.shape[0], 1, *mask.shape[1:]) if mask.rank == 3 else (mask.shape[0], 1, 1, 1)
        elif mask.rank == 4 and mask.shape[:2] == (batch, 1) and mask.shape[2] == mask.shape[3] >= keys >= tokens:
            shape = (batch, 1, tokens, keys)
        else:
            raise InvalidArgumentError(
                f"the mask has shape {mask.shape}, but must have one such as {(batch,)}, {(2 * batch,)}, "
                f"{(batch, keys)} or {(batch, tokens, keys)}."
            )
        return Spec(np.dtype(bool), shape)

    def lower(self, site: Site, mask: Array, positions: Array, queries: Array) -> Array:
        planner = site.planner
        out = site.output()
        if mask.rank == 4:
            tokens, keys = out.shape[2:]
            mask = mask.sliced(2, keys - tokens, keys).sliced(3, 0, keys)
        if mask.rank > 1:
            zero = Array.of(np.zeros((), mask.dtype))
            apply(planner, Formula.of("less_equal", 2), [reshaped(planner, mask, out.shape), zero], out)
            return out
        batch = out.shape[0]
        ends = mask.sliced(0, 0, batch).view((batch, 1, 1, 1))
        if mask.shape[0] != 2 * batch:
            apply(planner, Formula.of("greater_equal", 2), [positions, ends], out)
        else:
            starts = mask.sliced(0, batch, 2 * batch).view((batch, 1, 1, 1))
            apply(planner, _OUTSIDE_THE_SPAN, [positions, ends, starts], out)
        return out


class TokenPositions(Operator, kind="TokenPositions"):
    """The position of each of the numbered `tokens`. It is given as [batch, token], or as one number for the first."""

    def infer(self, given: Spec, tokens: Spec) -> Spec:
        dtype = common_type(INTEGERS, given, tokens)
        if given.shape in ((), (1,)):
            return Spec(dtype, tokens.shape)
        if given.shape[1:] != tokens.shape:
            raise InvalidArgumentError(
                f"position_ids has shape {given.shape}, but must be one number, or have a column for each of the "
                f"{tokens.shape[0]} tokens."
            )
        return Spec(dtype, given.shape)

    def lower(self, site: Site, given: Array, tokens: Array) -> Array:
        if given.rank == 2:
            return given
        out = site.output()
        apply(site.planner, Formula.of("add", 2), [given, tokens], out)
        return out


class Rotate(Operator, kind="Rotate"):
    """A rotary embedding: it turns pairs of each head's channels by angles that depend on the token.

    `x` is [batch, head, token, depth] or [batch, token, heads * depth], and the tables are [batch, token, pair]. They
    may lack the batch, and have more pairs than are used.
    """

    heads: int = 0
    """The heads of an `x` of rank 3. With 0, a head has a pair of channels for each angle."""
    rotated: int | None = 0
    """How many channels turn. With 0 all do, and with None there is a pair for each angle."""
    interleaved: bool = False
    """Whether a pair is two neighbours, and not one channel from each half."""

    def infer(self, x: Spec, cosines: Spec, sines: Spec) -> Spec:
        if x.rank not in (3, 4) or cosines.rank not in (2, 3) or cosines.shape != sines.shape:
            raise InvalidArgumentError(
                f"its input has shape {x.shape} and its angles {cosines.shape} and {sines.shape}, but they must have "
                "3 or 4 axes, and equal shapes of 2 or 3."
            )
        if x.rank == 3 and self.heads > 0 and x.shape[2] % self.heads:
            raise InvalidArgumentError(f"a tensor of shape {x.shape} cannot be split into {self.heads} heads.")
        depth, rotated = self._channels(x.shape, cosines.shape[-1])
        if depth < 1 or x.shape[-1] % depth or rotated % 2 or not 0 < rotated <= min(depth, 2 * cosines.shape[-1]):
            raise InvalidArgumentError(
                f"an input of shape {x.shape} has no heads of {depth} channels, of which {rotated} turn in pairs "
                f"by {cosines.shape[-1]} angles."
            )
        tokens = (x.shape[0], x.shape[-2])
        if broadcast(tokens, cosines.shape[:-1]) != tokens:
            raise InvalidArgumentError(f"angles of shape {cosines.shape} do not fit an input of shape {x.shape}.")
        return Spec(common_type(FLOATS, x, cosines, sines), x.shape)

    def lower(self, site: Site, x: Array, cosines: Array, sines: Array) -> Array:
        planner = site.planner
        result = site.output()
        depth, rotated = self._channels(x.shape, cosines.shape[-1])
        x, out = (_by_head(array, depth) for array in (x, result))
        angles = [table.sliced(table.rank - 1, 0, rotated // 2) for table in (cosines, sines)]
        cosines, sines = (table.view((*table.shape[:-2], 1, *table.shape[-2:])) for table in angles)
        first, second = self._pairs(x, rotated)
        first_out, second_out = self._pairs(out, rotated)
        apply(planner, _two_products("subtract"), [first, cosines, second, sines], first_out)
        apply(planner, _two_products("add"), [second, cosines, first, sines], second_out)
        copy(planner, x.sliced(3, rotated, depth), out.sliced(3, rotated, depth))
        return result

    def _channels(self, shape: Shape, angles: int) -> tuple[int, int]:
        """The channels of a head, and how many of them turn."""
        depth = shape[-1]
        if len(shape) == 3:
            depth = depth // self.heads if self.heads > 0 else 2 * angles
        return depth, 2 * angles if self.rotated is None else self.rotated or depth

    def _pairs(self, x: Array, rotated: int) -> tuple[Array, Array]:
        if self.interleaved:
            return x.sliced(3, 0, rotated, 2), x.sliced(3, 1, rotated, 2)
        return x.sliced(3, 0, rotated // 2), x.sliced(3, rotated // 2, rotated)


def _two_products(function: str) -> Formula:
    """function(a * b, c * d)"""
    return Formula(4, (Term("multiply", (0, 1)), Term("multiply", (2, 3)), Term(function, (4, 5))))


def _by_head(x: Array, depth: int) -> Array:
    """`x` as [batch, head, token, depth]."""
    if x.rank == 4:
        return x
    return x.view((*x.shape[:2], x.shape[2] // depth, depth)).transposed((0, 2, 1, 3))


class AppendToCache(Operator, kind="AppendToCache"):
    """A cache [batch, head, place, depth] with the `new` tokens from each item's start on, and zeros after them.

    The result has the places of `past`, or `length` of them if that is more. `last_places` [batch, 1] says where each
    item's tokens end, which must be within `length`.
    """

    value_inputs = size_inputs = (3,)

    def infer(self, new: Spec, starts: Spec, last_places: Spec, length: Spec, past: Spec | None = None) -> Spec:
        batch, heads, _, depth = new.shape
        if past is not None and (past.rank != 4 or (*past.shape[:2], past.shape[3]) != (batch, heads, depth)):
            raise InvalidArgumentError(f"a past of shape {past.shape} does not fit new heads of shape {new.shape}.")
        if starts.shape != (batch,):
            raise InvalidArgumentError(f"it has {starts.shape[0]} lengths for a batch of {batch}.")
        (total,) = integers(length, "total_sequence_length")
        if total < max(new.shape[2], 1):
            raise InvalidArgumentError(f"total_sequence_length is {total}, but there are {new.shape[2]} new tokens.")
        places = total if past is None else maximum(total, past.shape[2])
        return Spec(common_type(FLOATS, new, past), (batch, heads, places, depth))

    def lower(
        self, site: Site, new: Array, starts: Array, last_places: Array, length: Array, past: Array | None = None
    ) -> Array:
        planner = site.planner
        out = site.output()
        new = with_rows(planner, new)
        past = new.sliced(2, 0, 0) if past is None else with_rows(planner, past)
        batch, heads, places, depth = out.shape
        pieces = batch * heads * ceil_div(places, PIECE_PLACES)
        row_cycles = 4 + 2 * typical(depth) / planner.target.lanes(out.dtype)
        each = planner.share(pieces, min(typical(places), PIECE_PLACES) * row_cycles)
        (total,) = integers(Spec.of_array(length), "total_sequence_length")
        planner.call(
            planner.kernel(append_to_cache, out.dtype),
            ceil_div(pieces, each),
            past=past,
            new=new,
            starts=starts,
            last_places=last_places,
            out=out,
            total=total,
            each=each,
        )
        return out
