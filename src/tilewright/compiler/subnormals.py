"""Decides what may run with subnormal numbers flushed to zero.

Some CPUs take over a hundred cycles for each operation on a subnormal, so products flush them. The mode holds for a
whole kernel, so it also meets the product's epilogue, which may take only the ops that flushing does not harm.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.compiler.program import Node
from tilewright.compiler.shape_arithmetic import without_sizes
from tilewright.jit import FLOAT32, FLOAT64
from tilewright.kernels.elementwise.derivatives import DERIVATIVES
from tilewright.kernels.elementwise.formula import Term
from tilewright.ops.attention import Attention
from tilewright.ops.blocked_weights import NarrowMatMul
from tilewright.ops.convolution import Convolving
from tilewright.ops.elementwise import Elementwise
from tilewright.ops.integer_products import IntegerProduct
from tilewright.ops.matmul import MatMul
from tilewright.ops.movement.shapes import Reshaping
from tilewright.ops.movement.views import StaticTranspose
from tilewright.ops.normalisation import BatchNormInference
from tilewright.ops.operator import Spec
from tilewright.ops.recurrent import Recurrent
from tilewright.ops.sampling.blocks import DeformConv

# The product of two numbers that are larger than this is a normal float32.
_TINY = 2.0**-63
# A batch norm's scale stays below this. A larger factor is there to bring small numbers back into range.
_LARGEST_FACTOR = 2.0**12

_GENTLE = frozenset(
    "identity zero one negate abs add subtract maximum minimum at_least at_most clamp where "
    "relu relu6 leaky_relu elu selu celu softsign tanh erf silu swish mish gelu gelu_tanh hardsigmoid hardswish "
    "quantise dequantise nearest_level nearest_level_between flip_sign look_up".split()
)
"""Functions that flushing changes by no more than it changes a sum: a bias, a residual, an activation, a quantiser."""
_GRADIENTS = frozenset(name for name in DERIVATIVES if not name.startswith("sqrt"))
"""These scale a sum by a bounded slope, and find the sign of the activation's input from its bits."""
_SCALING = frozenset({"multiply", "divide", "affine", "multiply_add", "scale_and_add"})
_COMPARING = frozenset({"equal", "less", "less_equal", "greater", "greater_equal"})
_EXPONENTIAL = frozenset({"exp", "sigmoid"})
"""In float32 these build their subnormal results from bits, so only later arithmetic would lose them."""


def is_float_product(node: Node) -> bool:
    """Whether the node's operands and sums may count as 0 where they are subnormal."""
    is_product = isinstance(node.operator, Attention | Convolving | MatMul | NarrowMatMul | DeformConv | Recurrent)
    return is_product and not isinstance(node.operator, IntegerProduct)


def with_viewed_constants(nodes: Sequence[Node], specs: Mapping[int, Spec]) -> dict[int, Spec]:
    """The specs, with a constant's value given to each view of it too. That value is not reshaped or transposed."""
    known = dict(specs)
    for node in nodes:
        if isinstance(node.operator, Reshaping | StaticTranspose):
            known[node.outputs[0]] = known[node.outputs[0]]._replace(value=known[node.reads[0]].value)
    return known


def bears_flushing(group: Sequence[Node], specs: Mapping[int, Spec], feeds_only_products: bool) -> bool:
    """Whether the elementwise nodes of a group may run in a kernel that flushes.

    They must not tell a subnormal from 0, unless it is the product's sum. They may give one only to products, which
    count it as 0 anyway.
    """
    own_tensors = {node.outputs[0] for node in group}
    sums = {node.outputs[0] for node in group if is_float_product(node)}
    for node in group:
        inputs = _inputs(node, specs)
        variables = [tensor for tensor, x in zip(node.reads, inputs) if x.value is None]
        for term in _terms(node, inputs):
            if term.function in _COMPARING and sums.issuperset(variables) and not reads_tiny_constants([node], specs):
                continue
            if _tells_subnormals_from_zero(term, inputs):
                return False
            makes_subnormals = _makes_subnormals(term, inputs, variables, own_tensors, is_last=node is group[-1])
            if makes_subnormals and not feeds_only_products:
                return False
    return True


def attention_bears_flushing(nodes: Sequence[Node], specs: Mapping[int, Spec]) -> bool:
    """Whether an attention may run as one kernel, which flushes. A bias such as log(p + 1e-38) rules that out."""
    has_logarithm = any(term.function == "log" for node in nodes for term in _terms(node, _inputs(node, specs)))
    return not has_logarithm and not reads_tiny_constants(nodes, specs)


def reads_tiny_constants(nodes: Sequence[Node], specs: Mapping[int, Spec]) -> bool:
    """Whether the elementwise nodes among these have weights or guards that are subnormal, or lead to subnormals."""
    elementwise = [node for node in nodes if isinstance(node.operator, Elementwise)]
    return any(_has_tiny_values(constant) for node in elementwise for constant in _constants(_inputs(node, specs)))


def _tells_subnormals_from_zero(term: Term, inputs: Sequence[Spec]) -> bool:
    """Whether flushing could change the term by far more than a subnormal, as it does a logarithm or a comparison."""
    constants = _constants(inputs, term.parameters)
    if any(constant.size == 1 and _has_tiny_values(constant) for constant in constants):
        return True  # One tiny number is no weight, but a guard or a scale that is meant to count.
    if term.function == "cast":
        return inputs[0].dtype == FLOAT64 or term.parameters[0] == np.dtype(bool)
    if term.function == "divide":
        divisor = inputs[1].value
        return divisor is None or bool((np.abs(divisor) < 1 / _LARGEST_FACTOR).any())
    if term.function in _SCALING:
        return any((np.abs(constant) > _LARGEST_FACTOR).any() for constant in constants)
    return not (term.function in _GENTLE | _GRADIENTS | _EXPONENTIAL or _is_integer_power(term))


def _makes_subnormals(
    term: Term, inputs: Sequence[Spec], variables: Sequence[int], own_tensors: set[int], is_last: bool
) -> bool:
    """Whether a normal sum could give the term a subnormal result.

    `variables` are the node's inputs that are not constant, and `own_tensors` are the results of its group's nodes.
    """
    if any(map(_has_tiny_values, _constants(inputs, term.parameters))):
        return True
    if term.function in _EXPONENTIAL:
        return not is_last or inputs[0].dtype != FLOAT32
    multiplies_variables = term.function in _SCALING and len(variables) > 1
    if multiplies_variables and not own_tensors.issuperset(variables):
        return True
    # A function of the sum alone, such as x * hardsigmoid(x), is an activation, unless it ends in a bare power.
    return is_last and (_is_integer_power(term) or (multiplies_variables and len(set(variables)) == 1))


def _is_integer_power(term: Term) -> bool:
    return term.function == "square" or (term.function == "fixed_power" and term.parameters[0] in (2, 3))


def _inputs(node: Node, specs: Mapping[int, Spec]) -> list[Spec]:
    return [without_sizes(specs[tensor]) for tensor in node.reads]


def _terms(node: Node, inputs: Sequence[Spec]) -> Sequence[Term]:
    """The terms of the node's formula that a subnormal could reach."""
    if not isinstance(node.operator, Elementwise):
        return ()
    if isinstance(node.operator, BatchNormInference) and node.operator.epsilon > _TINY:
        return ()  # Epsilon keeps them from its root and its division, and the rest is a scale and a bias.
    return node.operator.formula(*inputs).terms if any(x.dtype.kind == "f" for x in inputs) else ()


def _constants(inputs: Sequence[Spec], parameters: Sequence[object] = ()) -> list[np.ndarray]:
    """The floats that are known in advance."""
    tensors = [x.value for x in inputs if x.value is not None and x.dtype.kind == "f"]
    return tensors + [np.array(number) for number in parameters if isinstance(number, float)]


def _has_tiny_values(constant: np.ndarray) -> bool:
    return bool(((np.abs(constant) < _TINY) & (constant != 0)).any())
