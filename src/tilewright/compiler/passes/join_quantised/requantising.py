"""Folds the arithmetic between levels and the next quantiser into one multiply-add for each tensor that it reads.

A layer's scale, its bias, a residual sum and the division by the next scale are all linear, and ReLU and Clip only
narrow the quantiser's own limits. Folding moves a result by one step at most, and only if it lies next to a tie. A
quantiser of floats that come from no levels, such as a model's input, keeps its division.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.compiler.editor import Editor, Input
from tilewright.compiler.passes.join_quantised.levels import QuantiserParameters, parameters_of
from tilewright.compiler.program import Node
from tilewright.jit import FLOAT32, FLOAT64, UINT8
from tilewright.op import Op
from tilewright.ops.arithmetic import Select
from tilewright.ops.casts import TypeCast
from tilewright.ops.elementwise import Binary, Elementwise
from tilewright.ops.integer_products import IntegerProduct
from tilewright.ops.movement.shapes import Identity
from tilewright.ops.operator import KINDS
from tilewright.ops.quantisation import DequantizeLinear, MultiplyAdd, QuantizeLinear, RoundToLevels

_TOP_LEVEL = 255
# Deep enough for a scale, a bias and two residuals. It bounds the recursion and the length of a formula.
_MOST_DEPTH = 4
# A level's term and its zero point's cancel. Up to this factor, float32 holds each to a sixteenth of a step.
_MOST_FACTOR = 2**13
# Half of int32's range, which leaves ample room for the rounding of floats and for a zero point.
_MOST_INT32_STEPS = 2**30


class LinearForm(NamedTuple):
    """shift + the sum of factor * tensor over the terms. A factor or the shift is one number, or one a channel."""

    terms: tuple[tuple[int, np.ndarray], ...]
    shift: float | np.ndarray = 0.0
    ops: tuple[Op, ...] = ()

    @classmethod
    def of(cls, tensor: int) -> "LinearForm":
        return cls(((tensor, np.ones(())),))

    def plus(self, other: "LinearForm") -> "LinearForm":
        return LinearForm(self.terms + other.terms, self.shift + other.shift, self.ops + other.ops)

    def times(self, number: float | np.ndarray) -> "LinearForm":
        return LinearForm(tuple((x, factor * number) for x, factor in self.terms), self.shift * number, self.ops)

    def over(self, number: float) -> "LinearForm":
        return LinearForm(tuple((x, factor / number) for x, factor in self.terms), self.shift / number, self.ops)


def fold_requantising(editor: Editor) -> None:
    from_levels = _computed_from_levels(editor)
    bounds = _integer_bounds(editor)
    for node in editor.visit(QuantizeLinear):
        if node.reads[0] in from_levels:
            _fold(editor, node, bounds)


def _computed_from_levels(editor: Editor) -> set[int]:
    """The float32 tensors that elementwise ops compute from levels, or from an integer product."""
    tensors = set()
    for node in editor.nodes():
        operator = node.operator
        if isinstance(operator, DequantizeLinear):
            is_computed = operator.output_type == FLOAT32
        elif isinstance(operator, Elementwise) and not isinstance(operator, QuantizeLinear | TypeCast | Select):
            same_type = node.reads if isinstance(operator, Binary) else node.reads[:1]
            is_computed = isinstance(operator, MultiplyAdd) or any(x in tensors for x in same_type)
        else:
            is_computed = False
        if is_computed:
            tensors.add(node.outputs[0])
    return tensors


def _fold(editor: Editor, node: Node, bounds: Mapping[int, float]) -> None:
    wanted = parameters_of(editor, node)
    if wanted is None or wanted.dtype != UINT8:
        return
    x, low, high, clipping_ops = _unclipped(editor, node.reads[0])
    dequantiser = editor.writer(x, DequantizeLinear)
    if dequantiser and parameters_of(editor, dequantiser) == wanted and (low, high) == (-math.inf, math.inf):
        editor.add(Identity(), dequantiser.reads[:1], node.ops, node.outputs[0])
        return
    form = _linear_form(editor, x, _MOST_DEPTH).over(wanted.scale)
    if all(np.abs(factor).max(initial=0) <= _MOST_FACTOR for _, factor in form.terms):
        steps = form._replace(ops=form.ops + clipping_ops + node.ops)
        _round(editor, node, steps, wanted, (low, high), _fits_int32(editor, steps, bounds))


def _round(
    editor: Editor,
    node: Node,
    steps: LinearForm,
    wanted: QuantiserParameters,
    clipping: tuple[float, float],
    fits_int32: bool,
) -> None:
    """Add the nodes that quantise `steps`, which counts steps of the scale, within the float limits given."""
    assert isinstance(node.operator, QuantizeLinear)
    # An even zero point may be added before rounding, where it costs nothing. An odd one would move the ties.
    zero_before = wanted.zero if node.operator.rounds_last or wanted.zero % 2 == 0 else 0
    zero_after = wanted.zero - zero_before
    limits = np.clip(np.rint(np.array(clipping) / wanted.scale + zero_before) + zero_after, 0, _TOP_LEVEL)
    inputs: list[Input] = [_add_form(editor, steps._replace(shift=steps.shift + zero_before))]
    if zero_after or limits.tolist() != [0, _TOP_LEVEL]:
        inputs += [np.array(number, FLOAT32) for number in (*(limits - zero_after), zero_after)]
    editor.add(RoundToLevels(fits_int32=fits_int32), inputs, node.ops, node.outputs[0])


def _integer_bounds(editor: Editor) -> dict[int, float]:
    """A bound on the magnitude of each tensor of levels, and of each integer product with constant weights."""
    bounds: dict[int, float] = {}
    for node in editor.nodes():
        if isinstance(node.operator, DequantizeLinear) and parameters_of(editor, node):
            bounds[node.reads[0]] = _TOP_LEVEL
        elif isinstance(node.operator, IntegerProduct) and node.reads[1] in editor.constants:
            # No sum has more terms than there are weights.
            bounds[node.outputs[0]] = editor.constants[node.reads[1]].size * _TOP_LEVEL**2
    return bounds


def _fits_int32(editor: Editor, form: LinearForm, bounds: Mapping[int, float]) -> bool:
    """Whether int32 holds the form's value, whatever the model's input."""
    largest = _magnitude(form.shift)
    for x, factor in form.terms:
        bound = _magnitude(editor.constants[x]) if x in editor.constants else bounds.get(x, math.inf)
        largest += _magnitude(factor) * bound
    return largest < _MOST_INT32_STEPS


def _magnitude(values: float | np.ndarray) -> float:
    return float(np.abs(values, dtype=FLOAT64).max(initial=0))


def _add_form(editor: Editor, form: LinearForm) -> Input:
    """Add the form as a chain of multiply-adds. Constant terms come first, so that they fold into one bias."""
    total: Input = np.array(form.shift, FLOAT32)
    for x, factor in sorted(form.terms, key=lambda term: term[0] not in editor.constants):
        total = editor.add(MultiplyAdd(), [x, np.asarray(factor, FLOAT32), total], form.ops)
    return total


def _unclipped(editor: Editor, tensor: int) -> tuple[int, float, float, tuple[Op, ...]]:
    """The tensor that was clipped to give `tensor`, the low and the high limit, and the ops that clip it."""
    node = editor.writer(tensor)
    limits = _limits(editor, node) if node is not None and editor.only_reader(tensor) else None
    if node is None or limits is None or not limits[0] <= limits[1]:
        return tensor, -math.inf, math.inf, ()
    return node.reads[0], *limits, node.ops


def _limits(editor: Editor, node: Node) -> tuple[float, float] | None:
    kind = type(node.operator)
    numbers = [_number(editor, x) for x in node.reads[1:]]
    limits = [number for number in numbers if number is not None]
    if len(limits) < len(numbers):
        return None
    by_kind = {
        "ReLU": (0, math.inf),
        "ReLU6": (0, 6),
        "Clamp": tuple(vars(node.operator).values()),
        "Clip": limits,
        "Maximum": (*limits, math.inf),
        "Minimum": (-math.inf, *limits),
    }
    return next(((pair[0], pair[1]) for name, pair in by_kind.items() if kind is KINDS[name]), None)


def _number(editor: Editor, tensor: int) -> float | None:
    """The value of a float32 constant of rank 0. Any other constant could change a result's shape."""
    value = editor.constants.get(tensor)
    return value.item() if value is not None and value.ndim == 0 and value.dtype == FLOAT32 else None


def _linear_form(editor: Editor, tensor: int, depth: int) -> LinearForm:
    node = editor.writer(tensor)
    if node is None:
        return LinearForm.of(tensor)
    if isinstance(node.operator, DequantizeLinear) and (given := parameters_of(editor, node)):
        return LinearForm.of(node.reads[0])._replace(shift=-given.zero).times(given.scale)
    # A tensor that others read is computed in any case.
    if depth == 0 or not editor.only_reader(tensor) or getattr(node.operator, "auto_broadcast", "numpy") != "numpy":
        return LinearForm.of(tensor)
    form = _expanded(editor, node, depth - 1)
    return LinearForm.of(tensor) if form is None else form._replace(ops=form.ops + node.ops)


def _expanded(editor: Editor, node: Node, depth: int) -> LinearForm | None:
    """The result of a linear op, in terms of its inputs."""
    kind = type(node.operator)
    if kind is MultiplyAdd and node.reads[1] in editor.constants:
        x, factor, addend = node.reads
        return LinearForm(((x, editor.constants[factor].astype(FLOAT64)),)).plus(LinearForm.of(addend))
    if any(editor.constants[x].dtype != FLOAT32 for x in node.reads if x in editor.constants):
        return None
    if kind in (KINDS["Add"], KINDS["Subtract"]):
        left, right = (_linear_form(editor, x, depth) for x in node.reads)
        return left.plus(right if kind is KINDS["Add"] else right.times(-1))
    if kind is KINDS["Multiply"]:
        for x, other in (node.reads, node.reads[::-1]):
            if (factors := _finite_vector(editor, other)) is not None:
                form = _linear_form(editor, x, depth)
                return form.times(factors) if _lie_alike(factors, form) else None
    return None


def _finite_vector(editor: Editor, tensor: int) -> np.ndarray | None:
    """The value of a finite constant that changes along one axis at most."""
    value = editor.constants.get(tensor)
    is_vector = value is not None and value.size == max(value.shape, default=1)
    return value.astype(FLOAT64) if value is not None and is_vector and np.isfinite(value).all() else None


def _lie_alike(factors: np.ndarray, form: LinearForm) -> bool:
    """Whether the factors and the form's own change along the same axis, so that their products are vectors too."""
    others = [np.asarray(form.shift), *(factor for _, factor in form.terms)]
    return factors.size == 1 or all(other.size == 1 or other.shape == factors.shape for other in others)
