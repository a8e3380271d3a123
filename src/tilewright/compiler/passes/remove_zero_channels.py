"""Removes the channels that a filter of zeros writes, or that only zero weights read.

The tensors that elementwise ops, pools and depthwise layers join have the same channels: they form a coupled group. A
channel is removed from a whole group, if only convolutions read the group and none of them needs that channel.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor
from tilewright.compiler.program import Node
from tilewright.errors import Error
from tilewright.ops.arithmetic import Clip
from tilewright.ops.convolution import Convolution
from tilewright.ops.elementwise import Broadcasting, Unary
from tilewright.ops.operator import Spec
from tilewright.ops.pooling import Pooling
from tilewright.sizes.rounding import round_up

# A partly used vector takes longer than a whole one, so a multiple of this many channels stays a multiple.
_VECTOR = 8


class _Form(NamedTuple):
    """What all the tensors of a group share."""

    channels: int
    rank: int
    dtype: np.dtype
    data_format: str


@dataclass(eq=False)
class _CoupledGroup:
    form: _Form
    needed: np.ndarray
    tensors: list[int] = field(default_factory=list)


class _Layer(NamedTuple):
    operator: Convolution
    weights: np.ndarray
    """[*taps, channel, out channel]"""
    bias: np.ndarray

    def form(self, channels: int) -> _Form:
        return _Form(channels, self.weights.ndim, self.weights.dtype, self.operator.data_format)

    @property
    def is_padded(self) -> bool:
        operator = self.operator
        if operator.auto_pad.startswith("same"):
            return max(self.weights.shape[:-2]) > 1
        return any((*(operator.pads_begin or ()), *(operator.pads_end or ())))


def remove_zero_channels(editor: Editor) -> None:
    layers = {node.outputs[0]: layer for node in editor.nodes(Convolution) if (layer := _layer(editor, node))}
    if not any(_may_have_zero_channels(layer.weights) for layer in layers.values()):
        return
    analysis = _ChannelAnalysis(editor, layers)
    for node in editor.visit(Convolution):
        if (layer := layers.get(node.outputs[0])) is None:
            continue
        operator, weights, bias = layer
        inputs = analysis.kept(node.reads[0])
        outputs = analysis.kept(node.outputs[0])
        if inputs is not None and operator.groups == 1:
            # A channel of one value adds the same to every sum. One that varies has only zero weights here.
            values = np.nan_to_num(analysis.values[node.reads[0]][~inputs], posinf=0, neginf=0).astype(np.float64)
            added = (values @ weights[..., ~inputs, :]).reshape(-1, len(bias)).sum(axis=0)
            weights = weights[..., inputs, :]
            bias = (bias + added).astype(bias.dtype)
        if outputs is not None:
            weights = weights[..., outputs]
            bias = bias[outputs]
            operator = replace(operator, groups=1 if operator.groups == 1 else len(bias))
        if weights is not layer.weights:
            weights = np.ascontiguousarray(weights.transpose(np.argsort(operator.weights_order(weights.ndim))))
            editor.replace(node, operator, [node.inputs[0], weights, bias])


def _layer(editor: Editor, node: Node) -> _Layer | None:
    """The node, if it is a well-formed plain or depthwise convolution with constant parameters."""
    operator = node.operator
    if type(operator) is not Convolution or not all(tensor in editor.constants for tensor in node.reads[1:]):
        return None
    weights, *given = (editor.constants[tensor] for tensor in node.reads[1:])
    if weights.ndim < 3 or not weights.size or weights.dtype.kind != "f":
        return None
    weights = weights.transpose(operator.weights_order(weights.ndim))
    bias = given[0] if given else np.zeros(weights.shape[-1], weights.dtype)
    fits = bias.shape == weights.shape[-1:] and bias.dtype == weights.dtype
    is_plain_or_depthwise = operator.groups == 1 or weights.shape[-2:] == (1, operator.groups)
    return _Layer(operator, weights, bias) if fits and is_plain_or_depthwise else None


def _may_have_zero_channels(weights: np.ndarray) -> bool:
    """One weight of each channel is enough to show that dense weights have none."""
    first = weights[(0,) * (weights.ndim - 2)]
    return not (first[0].all() and first[:, 0].all())


def _used_pairs(weights: np.ndarray) -> np.ndarray:
    """[channel, out channel]: whether any tap joins the two. In dense weights, the first tap does."""
    first = weights[(0,) * (weights.ndim - 2)] != 0
    return first if first.all() else (weights != 0).any(axis=tuple(range(weights.ndim - 2)))


class _ChannelAnalysis:
    """Finds the coupled groups, and the value of each channel of their tensors: NaN if it depends on the data."""

    def __init__(self, editor: Editor, layers: dict[int, _Layer]) -> None:
        self._constants = editor.constants
        self._groups: dict[int, _CoupledGroup] = {}
        self.values: dict[int, np.ndarray] = {}
        for node in editor.nodes():
            layer = layers.get(node.outputs[0])
            with np.errstate(all="ignore"):
                is_followed = self._convolve(node, layer) if layer else self._propagate(node)
            if not is_followed:
                self._keep_whole(*node.reads)
        self._keep_whole(*editor.outputs)

    def kept(self, tensor: int) -> np.ndarray | None:
        """A mask of the tensor's channels that stay, or None if all do."""
        if tensor not in self._groups:
            return None
        kept = self._groups[tensor].needed.copy()
        unit = 1 if len(kept) % _VECTOR else _VECTOR
        needed = int(kept.sum())
        # Some channels that are not needed stay too: enough to fill the last unit, or to leave one unit.
        filling = round_up(max(needed, 1), unit) - needed
        kept[np.flatnonzero(~kept)[:filling]] = True
        return None if kept.all() else kept

    def _keep_whole(self, *tensors: int) -> None:
        for tensor in tensors:
            if tensor in self._groups:
                self._groups[tensor].needed[:] = True

    def _add(self, tensor: int, coupled: _CoupledGroup, values: np.ndarray) -> None:
        self._groups[tensor] = coupled
        self.values[tensor] = values
        coupled.tensors.append(tensor)

    def _convolve(self, node: Node, layer: _Layer) -> bool:
        x = node.reads[0]
        groups = layer.operator.groups
        channels, out_channels = layer.weights.shape[-2:]
        coupled = self._groups.get(x)
        if coupled is not None and coupled.form != layer.form(channels * groups):
            coupled = None
        used = _used_pairs(layer.weights)
        varies = used.any(axis=0)
        if groups == 1:
            own = _CoupledGroup(layer.form(out_channels), np.zeros(out_channels, bool))
            self._add(node.outputs[0], own, np.where(varies, np.nan, layer.bias))
            if coupled is not None:
                # Padding is zero, so beside it any other value would not add the same to every sum.
                is_settled = self.values[x] == 0 if layer.is_padded else np.isfinite(self.values[x])
                coupled.needed |= used.any(axis=1) & ~is_settled
        elif coupled is not None:
            self._add(node.outputs[0], coupled, np.where(varies & (self.values[x] != 0), np.nan, layer.bias))
        return coupled is not None

    def _propagate(self, node: Node) -> bool:
        """Follow an op that treats all channels alike, and each by itself."""
        inner = [tensor for tensor in node.reads if tensor in self._groups]
        if len({self._groups[tensor].form for tensor in inner}) != 1:
            return False
        coupled = self._groups[inner[0]]
        values = self._pooled(node, coupled) if isinstance(node.operator, Pooling) else self._computed(node, coupled)
        if values is None:
            return False
        for tensor in inner:
            coupled = self._merged(coupled, self._groups[tensor])
        self._add(node.outputs[0], coupled, values)
        return True

    def _merged(self, first: _CoupledGroup, second: _CoupledGroup) -> _CoupledGroup:
        """The smaller group joins the larger, so that a long chain of residual sums is not moved at each sum."""
        if first is second:
            return first
        smaller, larger = sorted((first, second), key=lambda group: len(group.tensors))
        larger.needed |= smaller.needed
        for member in smaller.tensors:
            self._add(member, larger, self.values[member])
        return larger

    def _pooled(self, node: Node, coupled: _CoupledGroup) -> np.ndarray | None:
        pool = node.operator
        values = self.values[node.reads[0]]
        assert isinstance(pool, Pooling)
        pads = (*(pool.pads_begin or ()), *(pool.pads_end or ()))
        may_see_only_padding = max(pads, default=0) >= min(pool.kernel, default=0) or max(pool.dilations or (1,)) > 1
        if pool.data_format != coupled.form.data_format or may_see_only_padding:
            return None
        return values if pool.mode == "max" else np.where(values == 0, values, np.nan)

    def _computed(self, node: Node, coupled: _CoupledGroup) -> np.ndarray | None:
        operator = node.operator
        constants = self._constants
        scalars = {
            x: constants[x].reshape(()) for x in node.reads if x in constants and constants[x].shape in ((), (1,))
        }
        known = scalars | {x: self.values[x] for x in node.reads if x in self._groups}
        if not isinstance(operator, Unary | Broadcasting | Clip) or not all(x in known for x in node.inputs):
            return None
        inputs = [known[x] for x in node.reads]
        try:
            if hasattr(operator, "output_type") or operator.infer(*map(Spec.of, inputs)).dtype != coupled.form.dtype:
                return None
        except Error:
            return None
        varies = np.any([np.isnan(known[x]) for x in node.reads if x in self._groups], axis=0)
        return np.where(varies, np.nan, operator.evaluate(*inputs))
