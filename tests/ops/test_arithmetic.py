"""Arithmetic, reductions and quantisers: their types, their folding, their fusion and what they refuse."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import tilewright as tw
from tests.models import check, load, node, run, steps
from tests.reference import assert_close, random

REDUCTIONS = {
    "L1": lambda x, axes: np.abs(x).sum(axes),
    "L2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "LogSum": lambda x, axes: np.log(x.sum(axes)),
    "LogSumExp": special.logsumexp,
    "Max": np.max,
    "Mean": np.mean,
    "Min": np.min,
    "Prod": np.prod,
    "Sum": np.sum,
    "SumSquare": lambda x, axes: (x * x).sum(axes),
}


def both_ways(op, x, constants=None, **options):
    """The op's result by a kernel, and folded at load."""
    constants = constants or {}
    return run([op], {"x": x}, constants, **options), run([op], {}, {"x": x, **constants}, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_is_the_same_run_or_folded(name, dtype):
    x = (np.abs(random(3, 4, 19)) * 2 + 1).astype(dtype)
    for axes in ((1,), (2,)):
        expected = REDUCTIONS[name](x.astype(np.float64), axes).astype(dtype)
        for y in both_ways(node(f"Reduce{name}", "x c", keepdims=0), x, {"c": axes}):
            assert y.dtype == dtype
            assert_close(y, expected, 2e-5 if dtype is np.float32 else 0)


def test_a_long_constant_folds_as_accurately_as_it_runs():
    x = random(200_000, 2) + np.float32(100)
    for y in both_ways(node("ReduceMean", "x c", keepdims=0), x, {"c": [0]}):
        assert_close(y, x.mean(0, np.float64))


def test_log_sum_exp_bears_huge_and_infinite_terms():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    for y in both_ways(node("ReduceLogSumExp", "x c", keepdims=0), x, {"c": [1]}):
        assert_close(y, [1000 + np.log(2), -np.inf, np.inf, np.nan])


@pytest.mark.parametrize("axis", [0, 1])
def test_booleans_reduce(target, axis):
    x = random(70, 70) > 2
    assert_array_equal(run([node("ReduceMax", "x c", keepdims=0)], {"x": x}, {"c": [axis]}, opset=20), x.any(axis))


@pytest.mark.parametrize(("kind", "last", "dtype"), [("ArgMax", 0, np.float32), ("ArgMin", 1, np.int8)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_position_of_an_extreme_minds_ties_tails_and_nan(target, axis, kind, last, dtype):
    op, find = node(kind, "x", axis=axis, keepdims=0, select_last_index=last), getattr(np, kind.lower())
    for shape in [(1, 1), (3, 16), (17, 35), (300, 5)]:
        x = (np.round(random(*shape)) + (9 if last else -9)).astype(dtype)
        if dtype is np.float32:
            x[-1, -1] = np.nan
        for y in both_ways(op, x):
            assert_array_equal(y, shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis))


@pytest.mark.parametrize("axis", [0, 2])
def test_a_running_sum_goes_either_way(target, axis):
    x = (random(4, 3, 7) * 100).astype(np.int32)
    for y in both_ways(node("CumSum", "x c"), x, {"c": axis}):
        assert_array_equal(y, x.cumsum(axis))
    for y in both_ways(node("CumSum", "x c", exclusive=1, reverse=1), x, {"c": axis}):
        assert_array_equal(y, x.sum(axis, keepdims=True) - x.cumsum(axis))


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_products_of_integers_are_exact(target, dtype):
    a, b = (np.abs(random(*shape) * 3000).astype(dtype) for shape in ((7, 20), (20, 19)))
    assert_array_equal(run([node("MatMul", "a b")], {"a": a}, {"b": b}), a @ b, strict=True)
    y = run([node("Gemm", "a b c", alpha=2.0, beta=0.5)], {"a": a}, {"b": b, "c": b[0]})
    assert_array_equal(y, 2 * (a @ b) + b[0] // 2, strict=True)


def test_a_chain_with_comparisons_is_one_epilogue():
    x, constants = random(1, 4, 5, 5), {"w": random(6, 4, 1, 1), "slope": random(6, 1, 1)}
    constants |= {"zero": np.float32(0), "three": np.float32(3), "six": np.float32(6)}
    nodes = [
        node("Conv", "x w", "a"),
        node("PRelu", "a slope", "b"),
        node("Clip", "b zero six", "c"),
        node("Pow", "c three", "d"),
        node("Less", "a zero", "e"),
        node("Where", "e a d"),
    ]
    assert steps(check(nodes, {"x": x}, constants), x) == ["Convolution+PReLU+Clip+Power+Less+Select"]


def test_a_cast_to_float16_rounds_even_inside_a_model():
    y = run([node("Cast", "x", "h", to=10), node("Cast", "h", to=1)], {"x": np.float32([2049, 1e5])})
    assert_array_equal(y, np.float32([2048, np.inf]), strict=True)


def test_a_short_last_block_is_quantised_by_its_own_scale():
    x, scales, zeros = random(2, 7, 3) * 9, np.abs(random(2, 3, 3)) + 0.1, (random(2, 3, 3) * 9).astype(np.int8)
    scale, zero = (y.repeat(3, 1)[:, :7] for y in (scales, zeros))
    levels, constants = np.clip(np.rint(x / scale) + zero, -128, 127), {"s": scales, "z": zeros}
    for y in both_ways(node("QuantizeLinear", "x s z", block_size=3), x, constants, opset=21):
        assert_array_equal(y, levels.astype(np.int8), strict=True)
    for y in both_ways(node("DequantizeLinear", "x s z", block_size=3), levels.astype(np.int8), constants, opset=21):
        assert_array_equal(y, (levels - zero) * scale, strict=True)


def test_quantising_and_back_is_one_kernel():
    x, constants = random(2, 3, 20), {"s": np.float32([0.1, 0.2, 0.01]), "z": np.uint8([128, 0, 7])}
    nodes = [node("QuantizeLinear", "x s z", "q"), node("DequantizeLinear", "q s z")]
    assert steps(check(nodes, {"x": x}, constants), x) == ["QuantizeLinear+DequantizeLinear"]


def test_zeros_quantise_dynamically():
    check([node("DynamicQuantizeLinear", "x", "y s z")], {"x": np.zeros(5, np.float32)}, outputs="y s z")


def test_shape_arithmetic_leaves_nothing_to_run():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=1),
        node("ReduceProd", "real", "size"),
        node("CastLike", "size shape", "flat"),
        node("Reshape", "x flat", "a"),
        node("Neg", "a"),
    ]
    x = random(2, 3, 4)
    model = load(nodes, {"x": x})
    assert_array_equal(model(x), -x.ravel())
    assert steps(model, x) == ["Negate"]


@pytest.mark.parametrize(
    ("op", "constant", "cause"),
    [
        (node("And", "x x"), 0, "works on booleans, and not on float32"),
        (node("Where", "x x x"), 0, "condition must be boolean"),
        (node("PRelu", "x c"), random(2, 2, 3), "does not broadcast to the input"),
        (node("Mod", "x x", fmod=2), 0, "fmod is 2"),
        (node("Gelu", "x", approximate="fast"), 0, "approximate is 'fast'"),
        (node("Cast", "x", to=8), 0, "STRING is not supported"),
        (node("ArgMax", "c"), random(0, 2), "is empty"),
        (node("CumSum", "x c"), [0, 1], "must be one number"),
        (node("QuantizeLinear", "x c"), random(2), "has size 3"),
        (node("QuantizeLinear", "x c", block_size=2), random(2, 1), "each block"),
        (node("QuantizeLinear", "x c c"), np.float32(1), "not to float32"),
        (node("DequantizeLinear", "x c"), np.float32(1), "works on integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(op, constant, cause):
    with pytest.raises(tw.Error, match=cause):
        run([op], {"x": random(2, 3)}, {"c": constant}, opset=21)


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("kind", ["Max", "Min", "Sum"])
def test_a_reduction_of_a_broadcast_tensor(kind, keepdims):
    feeds = {"x": np.broadcast_to(random(1, 5, 1, 3), (4, 5, 6, 3))}
    for axes in ([0], [1], [2, 3], [0, 1, 2, 3]):
        check([node(f"Reduce{kind}", "x axes", keepdims=keepdims)], feeds, {"axes": axes})
