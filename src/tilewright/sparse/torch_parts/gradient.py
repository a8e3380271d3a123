"""The transpose under torch's autograd.

Its gradient is a linear map, whose own gradient is the same map the other way, so derivatives of any order work.
"""

from typing import Any, NamedTuple

import torch

from tilewright.sparse.torch_parts.patterns import Axes, Pattern
from tilewright.sparse.torch_parts.sampling import values_at
from tilewright.sparse.torch_parts.sorting import Move, sorted_with_order


class Carry(NamedTuple):
    """Takes any tensor's elements at the entries of `source`, and moves them to those of `target`."""

    source: Pattern
    move: Move
    target: Pattern

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        values = self.move(values_at(tensor, self.source, self.move.threads))
        # torch edits indices in place, as in `t_()` and `zero_()`, so no two tensors may share them.
        return self.target.copy().holding(values)

    def adjoint(self) -> "Carry":
        return Carry(self.target, self.move.adjoint(), self.source)


class Linear(torch.autograd.Function):
    """Applies a linear map to a tensor."""

    @staticmethod
    def forward(ctx: Any, mapping: Move | Carry, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.mapping = mapping
        ctx.layout = tensor.layout
        return mapping(tensor)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: torch.Tensor) -> torch.Tensor:
        return Linear.apply(ctx.mapping, tangent)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor | None) -> tuple[None, torch.Tensor | None]:
        if upstream is None:
            return None, None
        if isinstance(ctx.mapping, Move):
            upstream = upstream.to_dense()
        gradient = Linear.apply(ctx.mapping.adjoint(), upstream)
        if gradient.layout != ctx.layout:
            gradient = gradient.to_sparse_coo() if ctx.layout == torch.sparse_coo else gradient.to_dense()
        return None, gradient


class Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, perm: Axes, sort: bool, threads: int | None) -> torch.Tensor:
        pattern, values, move, was_coalesced = sorted_with_order(x, perm, sort, threads)
        result = pattern.holding(values)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        # These arrays count the result's edits. `result.t_()` would rewrite its indices where they lie.
        ctx.pattern = Pattern.of(result, pattern.is_coalesced)
        ctx.version = ctx.pattern.arrays[0]._version
        ctx.move = move
        ctx.is_sorted = sort
        ctx.was_coalesced = was_coalesced
        return result

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None, None]:
        """The upstream gradient where `x` has entries. A sparse one may have any pattern."""
        if upstream is None:
            return None, None, None, None
        (x,) = ctx.saved_tensors
        pattern = ctx.pattern
        move = ctx.move
        is_distinct = not x.is_sparse or ctx.was_coalesced
        if pattern.arrays[0]._version != ctx.version or not (ctx.is_sorted or is_distinct):
            pattern, _, move, _ = sorted_with_order(x.detach(), move.perm, True, move.threads)
        if is_distinct or pattern.is_coalesced:
            carry = Carry(pattern, move.adjoint(), Pattern.of(x, ctx.was_coalesced))
        else:
            carry = _without_repeats(pattern, move, tuple(x.shape))
        if not (upstream.requires_grad and torch.is_grad_enabled()):
            return carry(upstream), None, None, None
        # The second derivative must outlast any edit of `x` or of the result.
        lasting = Carry(carry.source.copy(), carry.move, carry.target.copy())
        return Linear.apply(lasting, upstream), None, None, None


def _without_repeats(result: Pattern, move: Move, shape: Axes) -> Carry:
    """The gradient's map for a sorted result that repeats indices. The gradient stays in the result's order.

    Each repeat of an index gets that index's whole gradient, so the index must appear only once in the gradient.
    """
    (indices,) = result.arrays
    is_first = indices.new_zeros(result.entries, dtype=torch.bool)
    is_first[:1] = True
    for row in indices:
        is_first[1:] |= row[1:] != row[:-1]
    (firsts,) = is_first.nonzero(as_tuple=True)
    distinct = indices.new_empty((len(indices), len(firsts)))
    unpermuted = torch.empty_like(distinct)
    for row, out, axis in zip(indices, distinct, move.perm):
        unpermuted[axis] = torch.index_select(row, 0, firsts, out=out)
    in_place = move._replace(order=torch.arange(len(firsts), device=indices.device), is_inverse=True)
    return Carry(Pattern((distinct,), result.shape, is_coalesced=True), in_place, Pattern((unpermuted,), shape))
