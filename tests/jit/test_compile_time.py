"""What shortens a compile changes no result."""

import numpy as np
import pytest

from tilewright.jit import FLOAT32, INT64, Effort, compile_kernel
from tilewright.jit.kernel import trace
from tilewright.kernels.elementwise.formula import Formula, Term
from tilewright.runtime.immediate import call_now


def test_a_pure_instruction_is_written_once_and_a_load_each_time(target):
    def squares(k):
        out = k.tensor("out", INT64, 1)
        x = out.load(0)
        out.store(0, value=x * x)
        with k.when(x > 0):
            out.store(1, value=x * x + out.load(0))

    out = np.array([3, 0])
    call_now(target, compile_kernel(target, squares), out)
    assert out.tolist() == [9, 18]
    if not target.checked:
        assert trace(target, squares).module().count(" = mul ") == 1


@pytest.mark.parametrize(("x", "expected"), [(2, [4, 4, 4, 4]), (-3, [0, 0, 0, 9])])
def test_an_instruction_that_may_have_been_skipped_is_written_again(target, x, expected):
    def squares(k):
        out = k.tensor("out", INT64, 1)
        x = out.load(3)
        with k.when(x > 0):
            out.store(0, value=x * x)
        with k.loop(x):
            out.store(1, value=x * x)
        with k.subroutine(), k.when(x > 0):
            out.store(2, value=x * x)
        out.store(3, value=x * x)

    out = np.array([0, 0, 0, x])
    call_now(target, compile_kernel(target, squares), out)
    assert out.tolist() == expected


def test_every_effort_gives_the_same_bits(target):
    def polynomial(k, effort):
        k.effort = effort
        x = k.tensor("x", FLOAT32, 1)
        total = k.variable(k.zeros(FLOAT32))
        with k.subroutine(effort), k.loop(5):
            total.value = k.fma(total.value, x.vector(0), 0.3)
        x.store(0, value=k.fma(total.value, total.value, x.vector(0)) * total.value + 0.1)

    x = np.random.default_rng(0).standard_normal(target.lanes(FLOAT32), np.float32)
    results = {effort: x.copy() for effort in Effort}
    for effort, out in results.items():
        call_now(target, compile_kernel(target, polynomial, effort), out)
    total = np.polyval([0.3] * 5, x.astype(float))
    np.testing.assert_allclose(results[Effort.FULL], (total * total + x) * total + 0.1, rtol=1e-4, atol=1e-6)
    assert len({out.tobytes() for out in results.values()}) == 1


@pytest.mark.parametrize(("function", "is_shared"), [("add", True), ("multiply", True), ("subtract", False)])
def test_only_commutative_operands_lose_their_order(function, is_shared):
    forward, backward = (Formula(2, (Term(function, order),)) for order in [(0, 1), (1, 0)])
    assert (forward.canonical() == backward.canonical()) == is_shared
