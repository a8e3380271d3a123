"""The rules for ops that view, copy, cut, join and pad tensors."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from tilewright.frontends.torch.call import Call, Operand, Rule, TorchSize, require, symbols_in
from tilewright.logical_tensor import LogicalTensor

_RESHAPES = "_unsafe_view.default squeeze.default squeeze.dim squeeze.dims unsqueeze.default view.default".split()
_COPIES = "_to_copy alias clone detach".split()
_END = 2**63 - 1


def _transpose(call: Call, x: Operand, first: int = 0, second: int = -1) -> LogicalTensor:
    order = list(range(x.rank))
    if order:
        order[first], order[second] = order[second], order[first]
    return call.op("StaticTranspose", x, order=order)


def _slice(
    call: Call, x: Operand, axis: int, start: TorchSize | None, stop: TorchSize | None, step: TorchSize = 1
) -> LogicalTensor:
    numbers = (0 if start is None else start, _END if stop is None else stop, axis, step)
    return call.op("Slice", x, *(call.integers([number]) for number in numbers))


def _select(call: Call, x: Operand, axis: int, index: TorchSize) -> LogicalTensor:
    return call.reshaped(_slice(call, x, axis, index, None, _END), call.shape)


def _split(call: Call, x: Operand, sizes: Sequence[TorchSize], axis: int) -> list[LogicalTensor]:
    edges = [0, *accumulate(sizes)]
    return [_slice(call, x, axis, start, stop) for start, stop in zip(edges, edges[1:])]


def _split_evenly(call: Call, x: Operand, size: TorchSize, axis: int) -> list[LogicalTensor]:
    require(not symbols_in([size, x.shape[axis]]), "the size of its parts changes from call to call")
    return [_slice(call, x, axis, start, start + size) for start in range(0, x.shape[axis], size)]


def _pad(mode: str, call: Call, x: Operand, pads: Sequence[TorchSize], value: float = 0.0) -> LogicalTensor:
    """The rule for pads. torch gives a pair of pads for each axis, from the last axis back."""
    # torch reflects before it crops, and Pad crops first.
    require(mode == "constant" or all(isinstance(pad, int) and pad >= 0 for pad in pads), "it may crop")
    axes = call.integers([-1 - axis for axis in range(len(pads) // 2)])
    return call.op("Pad", x, call.integers([*pads[::2], *pads[1::2]]), None, axes, mode=mode, value=value)


def _restride(
    call: Call, x: Operand, shape: Sequence[TorchSize], strides: Sequence[TorchSize], offset: TorchSize | None
) -> LogicalTensor:
    """An `as_strided` that changes only the strides of axes of size 1, as a channels-last global pool ends with."""
    moves = any(size != 1 and old != new for size, old, new in zip(shape, x.strides, strides))
    require(tuple(shape) == x.shape and not moves and offset is None, "it moves elements")
    return call.op("Identity", x)


def _repeat(call: Call, x: Operand, counts: Sequence[TorchSize]) -> LogicalTensor:
    return call.op("Tile", call.reshaped(x, [*[1] * (len(counts) - x.rank), *x.shape]), call.integers(counts))


RULES: dict[str, Rule] = {
    **{f"aten.{name}": lambda call, x, *_: call.reshaped(x, call.shape) for name in _RESHAPES},
    **{f"aten.{name}.default": lambda call, x, *_: call.op("Identity", x) for name in _COPIES},
    **{f"aten.reflection_pad{rank}d.default": partial(_pad, "reflect") for rank in (1, 2, 3)},
    **{f"aten.replication_pad{rank}d.default": partial(_pad, "edge") for rank in (1, 2, 3)},
    "aten.as_strided.default": _restride,
    "aten.cat.default": lambda call, parts, axis: call.op("Concat", *parts, axis=axis),
    "aten.constant_pad_nd.default": partial(_pad, "constant"),
    "aten.expand.default": lambda call, x, *_: call.op("Expand", x, call.integers(call.shape)),
    "aten.permute.default": lambda call, x, order: call.op("StaticTranspose", x, order=order),
    "aten.pixel_shuffle.default": lambda call, x, side: call.op("DepthToSpace", x, blocksize=side, mode="CRD"),
    "aten.pixel_unshuffle.default": lambda call, x, side: call.op("SpaceToDepth", x, blocksize=side, mode="CRD"),
    "aten.repeat.default": _repeat,
    "aten.select.int": _select,
    "aten.slice.Tensor": _slice,
    "aten.split.Tensor": _split_evenly,
    "aten.split_with_sizes.default": _split,
    "aten.t.default": _transpose,
    "aten.transpose.int": _transpose,
}
