"""The kernel language computes what the same Python would."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.launch import launch
from tilewright import InvalidArgumentError, UnsupportedError
from tilewright.jit import BOOL, FLOAT32, FLOAT64, INT32, INT64, Builder, Status, current_target

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.lt, operator.le, operator.gt, operator.ge]
BITWISE = [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "uint8"])
def test_operators_match_numpy(target, dtype):
    dtype = np.dtype(dtype)
    operators = ARITHMETIC + ([operator.truediv] if dtype.kind == "f" else BITWISE)

    def kernel(k):
        x, out = k.tensor("x", dtype, 2), k.tensor("out", dtype, 2)
        for row, function in enumerate(operators):
            out.store(row, 0, value=function(x.vector(0, 0, lanes=4), x.vector(1, 0, lanes=4)).astype(dtype))

    x = np.array([[-100, 3, 0, 77], [7, 3, 1, 2]]).astype(dtype)
    out = np.zeros((len(operators), 4), dtype)
    launch(kernel, x=x, out=out)
    assert_array_equal(out, [function(*x) for function in operators])


def test_integer_division_rounds_toward_zero():
    def kernel(k):
        out, number = k.tensor("out", INT64, 1), k.size("number")
        for at, value in enumerate([number // 2, number % 2, 20 // number, 1 - number, -number, ~number]):
            out.store(at, value=value)

    out = np.zeros(6, np.int64)
    launch(kernel, out=out, number=-7)
    assert out.tolist() == [-3, -1, -2, 8, 7, 6]


def test_scalars_join_vectors_in_any_position(target):
    def kernel(k):
        x, out = k.tensor("x", FLOAT32, 1), k.tensor("out", FLOAT32, 2)
        vector, scalar = x.vector(0, lanes=4), x.load(1)
        results = [scalar - vector, 12 / vector, k.fma(scalar, vector, 1), k.select(scalar > 0, scalar, vector)]
        for row, value in enumerate(results):
            out.store(row, 0, value=value)

    x, out = np.float32([1, 2, 3, 4]), np.zeros((4, 4), np.float32)
    launch(kernel, x=x, out=out)
    assert_array_equal(out, [2 - x, 12 / x, 2 * x + 1, [2] * 4])


def test_a_product_is_fused_only_when_the_source_says_so(target):
    def kernel(k):
        x = k.tensor("x", FLOAT32, 1)
        x.store(0, value=x.load(0) * x.load(0) - x.load(1))

    x = np.float32([1 + 2**-12, 1 + 2**-11])
    launch(kernel, x=x)
    assert x[0] == 0  # Fused, it would be 2^-24.


def test_loops_and_branches_follow_python():
    def kernel(k):
        out, (start, stop, step) = k.tensor("out", INT64, 1), k.sizes("bounds", 3)
        total = k.variable(0)
        with k.loop(start, stop, step) as i, k.loop(i) as j, k.when((j % 2).equals(0)):
            total.value += i * j
        out.store(0, value=total.value)

    for bounds in [(0, 0, 1), (5, 2, 1), (0, 9, 1), (-3, 20, 4)]:
        out = np.full(1, -1)
        launch(kernel, out=out, bounds=bounds)
        assert out[0] == sum(i * j for i in range(*bounds) for j in range(0, i, 2))


def test_a_task_unravels_to_its_row_major_index():
    def kernel(k):
        out = k.tensor("out", INT64, 3, contiguous=False)
        out.store(*k.unravel(k.task, out.shape), value=k.task)

    out = np.zeros((4, 3, 2), np.int64).T[:, ::-1]
    launch(kernel, tasks=24, out=out)
    assert_array_equal(out, np.arange(24).reshape(2, 3, 4))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, BOOL], ids=str)
def test_lanes_past_the_count_load_as_zero_and_are_not_stored(target, dtype):
    def kernel(k):
        x, out, count = k.tensor("x", dtype, 1), k.tensor("out", dtype, 2), k.size("count")
        out.store(0, 0, value=x.vector(0, count=count))
        out.store(1, 0, value=x.vector(0), count=count)

    lanes = target.lanes(dtype)
    x = np.arange(1, lanes + 1).astype(dtype)
    for count in [-(2**40), *range(-1, lanes + 2), 2**32]:
        out = np.zeros((2, lanes), dtype)
        launch(kernel, x=x, out=out, count=count)
        assert_array_equal(out, [x * (np.arange(lanes) < count)] * 2)


def test_a_gather_follows_any_stride_and_repeats_its_last_lane(target):
    def kernel(k):
        x, out = k.tensor("x", INT32, 1, contiguous=False), k.tensor("out", INT32, 1)
        out.store(0, value=x.gather(0, count=x.shape[0], lanes=4))

    out = np.zeros(4, np.int32)
    launch(kernel, x=np.arange(9, dtype=np.int32)[::-3], out=out)
    assert out.tolist() == [8, 5, 2, 2]


def test_conversions_match_numpy(target):
    dtypes = [np.dtype(name) for name in ("bool", "int8", "uint8", "int32", "uint32", "int64", "float32", "float64")]
    pairs = list(itertools.product(dtypes, repeat=2))

    def kernel(k):
        inputs = {dtype: k.tensor(dtype.name, dtype, 1) for dtype in dtypes}
        out = k.tensor("out", FLOAT64, 2)
        for row, (source, result) in enumerate(pairs):
            out.store(row, 0, value=inputs[source].vector(0, lanes=4).astype(result).astype(FLOAT64))

    # A float outside an integer type's range has no defined result, so only the integers are negative.
    inputs = {d.name: np.array([0, 0.5, 2.75, 127] if d.kind == "f" else [0, -1, 300, 127]).astype(d) for d in dtypes}
    out = np.zeros((len(pairs), 4))
    launch(kernel, out=out, **inputs)
    assert_array_equal(out, [inputs[source.name].astype(result) for source, result in pairs])


def test_a_failing_task_goes_no_further():
    def kernel(k):
        out = k.tensor("out", INT64, 1)
        k.fail_if(k.task.equals(2), Status.BAD_INDEX)
        out.store(k.task, value=1)

    out = np.zeros(4, np.int64)
    with pytest.raises(InvalidArgumentError, match="index is out of range"):
        launch(kernel, tasks=4, out=out)
    assert out.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k, x: bool(k.task > 0), "k.when"),
        (lambda k, x: x.load(0) + k.task, "astype"),
        (lambda k, x: x.store(0, value=k.task), "cannot store"),
        (lambda k, x: x.load(0, 0), "rank 1"),
        (lambda k, x: k.task * 0.5, "whole number"),
    ],
)
def test_mistakes_are_caught_while_tracing(mistake, message):
    k = Builder(current_target())
    with pytest.raises(TypeError, match=message):
        mistake(k, k.tensor("x", FLOAT32, 1))


def test_an_unknown_c_function_is_refused_before_it_can_be_called():
    with pytest.raises(UnsupportedError, match="no_such_function"):
        launch(lambda k: k.call_void("no_such_function", []))
