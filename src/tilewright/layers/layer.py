"""A convolution that keeps its weights, packed, between calls."""

from copy import deepcopy
from typing import Any

import numpy as np

from tilewright.compiler.program import Node, Program
from tilewright.convolution.describing import described
from tilewright.convolution.problem import Problem
from tilewright.dtypes import computed_type, narrowed, widened
from tilewright.errors import blame
from tilewright.layers.candidates import LayerExplanation, explain_layer
from tilewright.layers.functions import common_attributes
from tilewright.layers.options import Padding, Sizes, kernel_size, layer_settings, window_attributes
from tilewright.layers.padding import WindowPad
from tilewright.layers.stack import Stack, StackLayer, float_array, weight_array
from tilewright.ops.convolution import Convolution
from tilewright.ops.operator import Spec
from tilewright.runtime.array import Array
from tilewright.runtime.threads import resolve_threads
from tilewright.support.pickling import check_version, versioned


class Conv:
    """`conv` with fixed weights, dense or sparse, which it copies. `tune` picks the algorithm by timing."""

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        stride: Sizes = 1,
        padding: Padding = 0,
        padding_mode: str = "zeros",
        dilation: Sizes = 1,
        groups: int = 1,
        activation: str | None = None,
        data_format: str = "NCX",
        weights_format: str = "OIX",
        algorithm: str = "auto",
        exact: bool = False,
        precision: str = "float32",
        threads: int | None = None,
        tune: bool = False,
    ) -> None:
        weight = weight_array("weight", weight)
        self._dtype = weight.dtype
        parameters = [weight] if bias is None else [weight, weight_array("bias", bias, self._dtype)]
        taps = kernel_size("weight", weight.shape, weights_format)
        window = window_attributes(taps, stride, padding, dilation)
        common = common_attributes(groups, data_format, weights_format, algorithm)
        layer = StackLayer.of("Convolution", "Conv", bias is not None, activation, **window, **common)
        copies = [np.array(array, computed_type(self._dtype), order="C") for array in parameters]
        self._settings = layer_settings(threads, exact, precision, tune)
        self._stack = Stack([layer.padded_by(padding_mode, taps)], self._settings, copies)
        self._options = {"stride": window["strides"], "dilation": window["dilations"], "padding": deepcopy(padding)}
        self._options |= common | {
            "padding_mode": padding_mode,
            "activation": activation,
            "exact": bool(exact),
            "tune": bool(tune),
            "precision": precision,
        }
        self._options["threads"] = None if threads is None else resolve_threads(threads)
        # An empty input of the right rank and channels lets the op check the weights now.
        channels = weight.shape[1 if common["weights_format"].upper() == "OIX" else -2] * common["groups"]
        space = (0,) * (weight.ndim - 2)
        self._problem((0, channels, *space) if common["data_format"] == "NCX" else (0, *space, channels))

    def __call__(self, x: Any, *, out: np.ndarray | None = None) -> np.ndarray:
        return self._stack.run((float_array("x", x, self._dtype),), out)

    def explain(self, x: Any, *, measure: bool = False) -> LayerExplanation:
        """The algorithm for finite inputs of this shape, and each candidate's cost. `measure` times them as well."""
        x = float_array("x", x, self._dtype)
        executable = self._stack.executable(x)
        problem, algorithm = self._problem(self._padded(x.shape))
        variables = executable.builder.variables(*executable.classifier.classify([widened(x)]))
        typical_problem = self._problem(self._padded(variables.specs[0].shape))[0].typical()
        node = _convolution_of(executable.program)
        on_planes = isinstance(node.operator, Convolution) and node.operator.planes
        with blame(node):
            return explain_layer(problem, typical_problem, executable.settings, algorithm, bool(measure), on_planes)

    def __getstate__(self) -> dict[str, Any]:
        parameters = [narrowed(array, self._dtype) for array in self._stack.program.constants.values()]
        return versioned(parameters=parameters, options=self._options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("layer", state)
        Conv.__init__(self, *state["parameters"], **state["options"])

    def _padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the convolution sees of an input, after any `padding_mode`."""
        node = self._stack.program.nodes[0]
        if not isinstance(node.operator, WindowPad):
            return shape
        with blame(node):
            return node.operator.infer(Spec(computed_type(self._dtype), shape)).shape

    def _problem(self, shape: tuple[int, ...]) -> tuple[Problem, str]:
        """The problem for a `_padded` input of this shape, and the algorithm that was asked for."""
        node = _convolution_of(self._stack.program)
        constants = self._stack.program.constants
        assert isinstance(node.operator, Convolution)
        specs = [Spec(computed_type(self._dtype), shape), *(Spec.of(constants[tensor]) for tensor in node.reads[1:])]
        with blame(node):
            node.operator.infer(*specs)
            weights = node.operator.by_group(Array.of(constants[node.reads[1]]))
            algorithm = node.operator.algorithm
            return described(node.operator.problem(*specs[:2]), weights, self._settings, algorithm), algorithm


def _convolution_of(program: Program) -> Node:
    return next(node for node in program.nodes if isinstance(node.operator, Convolution))
