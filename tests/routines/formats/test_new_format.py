"""A format needs one class and an entry in `FORMATS`. This one is the example in CONTRIBUTING."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.models import load, node
from tests.reference import random
from tilewright.jit import FLOAT32, INT8
from tilewright.jit.products import OperandTypes
from tilewright.kernels.elementwise.formula import Formula
from tilewright.kernels.products.sums import Sums
from tilewright.routines import formats
from tilewright.routines.elementwise import apply
from tilewright.routines.formats.base import NumberFormat
from tilewright.routines.weight_facts import is_known, remembered


class WideningSums(Sums):
    def load_weights(self, panel, c, j):
        return panel.vector(c, j * self.lanes, lanes=self.lanes).astype(FLOAT32)


@dataclass(frozen=True)
class SmallWeights(NumberFormat):
    """Float weights that are all small integers are kept as int8, and widened in registers."""

    @classmethod
    def offer(cls, product):
        def fits(values):
            return np.array_equal(values, values.astype(INT8))

        if product.dtype == FLOAT32 and is_known(product.weights) and remembered(product.weights, "fits int8", fits):
            return cls(FLOAT32, OperandTypes(left=FLOAT32, weights=INT8, sums=FLOAT32, terms=1))
        return None

    def encode(self, planner, layout, plain, out):
        apply(planner, Formula.of("cast", 1, INT8), [plain], out)

    def start_sums(self, conversion, panel, number):
        return WideningSums(conversion.k, self.types, conversion.tile)


@pytest.mark.parametrize(
    ("kind", "x_shape", "weights_shape"),
    [("MatMul", (1, 300), (300, 70)), ("MatMul", (2, 9001), (9001, 70)), ("Conv", (1, 64, 3, 3), (70, 64, 3, 3))],
)
def test_a_new_format_is_chosen_where_it_gains_and_gives_the_plain_sums(monkeypatch, kind, x_shape, weights_shape):
    # Small integers add up exactly, whichever algorithm is chosen.
    x = np.rint(3 * random(*x_shape))
    weights = np.rint(9 * random(*weights_shape))

    def precision_and_result(weights):
        model = load([node(kind, "x w")], {"x": x}, {"w": weights}, fixed=True, exact=True)
        (precision,) = {step.precision for step in model.explain(x).steps if step.flops}
        return precision, model(x)

    _, expected = precision_and_result(weights)
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, SmallWeights])
    precision, result = precision_and_result(weights)
    assert precision == "int8"
    np.testing.assert_array_equal(result, expected)
    assert precision_and_result(weights + np.float32(0.3))[0] == "float32"
