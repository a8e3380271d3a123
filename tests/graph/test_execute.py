"""The caller's buffers: wrapped, checked, written into, shared and cached."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.graph.building import (
    NCX,
    assert_close,
    call,
    compiled_from,
    convolved,
    convolved_ncx,
    f32,
    normal,
    one_op,
)
from tilewright.graph import LogicalTensor, Op, Tensor, set_constant_cache_capacity
from tilewright.runtime.planner import Planner

X, WEIGHTS = normal(2, 8, 6, 5), normal(8, 8, 3, 3)


def described(id, array):
    return f32(id, array.shape, strides=[stride // 4 for stride in array.strides])


def test_a_tensor_wraps_numpy_and_dlpack_memory_without_copying():
    class Foreign:
        def __dlpack__(self, **options):
            return X.__dlpack__(**options)

        def __dlpack_device__(self):
            return X.__dlpack_device__()

    assert Tensor(f32(0, X.shape), X).numpy() is X
    assert np.shares_memory(Tensor(f32(0, X.shape), Foreign()).numpy(), X)


@pytest.mark.parametrize(
    ("tensor", "array", "message"),
    [
        (f32(0, X.shape), X.astype(np.float64), "dtype float64"),
        (f32(0, X.shape), X.astype(X.dtype.newbyteorder()), "byte order"),
        (f32(0, X.shape), X[:1], r"shape \(1, 8, 6, 5\)"),
        (f32(0, X.shape), np.asfortranarray(X), "strides"),
        (f32(0, X.shape), "text", "real numbers"),
        (f32(0, X.shape, layout_type="any"), X, "query_logical_tensor"),
        (f32(0, X.shape, layout_type="opaque", layout_id=3), X, "unknown"),
        (f32(0, [None]), None, "must be known"),
    ],
)
def test_an_array_must_fit_its_description(tensor, array, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        Tensor(tensor, array)


def test_tensors_must_fit_the_compiled_ports():
    compiled, x = one_op("ReLU", [f32(0, X.shape)]), Tensor(f32(0), X)
    frozen = X.copy()
    frozen.flags.writeable = False
    for inputs, outputs, message in [
        ([X], None, "must be a Tensor"),
        ([], None, "missing"),
        ([Tensor(f32(0), X[:1])], None, "the compiled partition says"),
        ([x], [Tensor(f32(9), X[:1].copy())], "the compiled partition says"),
        ([x], [Tensor(f32(9), frozen)], "read-only"),
    ]:
        with pytest.raises(tw.InvalidArgumentError, match=message):
            compiled.execute(inputs, outputs)


VIEWS = {
    "plain": lambda whole: whole.reshape(-1)[: X.size].reshape(X.shape),
    "gapped": lambda whole: whole[:2, :8, :6, :5],
    "every other": lambda whole: whole[:4:2, :16:2, :12:2, :10:2],
    "channels last": lambda whole: (
        whole.reshape(-1)[: 2 * 6 * 5 * 11].reshape(2, 6, 5, 11)[..., :8].transpose(0, 3, 1, 2)
    ),
    "reversed axes": lambda whole: whole[:5, :6, :8, :2].T,
}
OPS = {
    "Convolution": ([WEIGHTS], NCX, convolved_ncx),
    "Add": ([X], {}, np.add),
    "MatMul": ([normal(5, 5)], {}, np.matmul),
    "SoftMax": ([], {"axis": 1}, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
    "Concat": ([], {"axis": 1}, lambda x: x),
}


@pytest.mark.parametrize("kind", OPS)
@pytest.mark.parametrize("view", VIEWS)
def test_stated_strides_are_honoured_and_gaps_left_alone(kind, view):
    others, attributes, expected = OPS[kind]
    source, target = np.full((2, 6, 16, 12, 10), np.nan, np.float32)
    x, out = VIEWS[view](source), VIEWS[view](target)
    x[...] = X
    inputs = [Tensor(described(id, array), array) for id, array in enumerate([x, *others])]
    compiled = one_op(kind, [each.logical_tensor for each in inputs], described(9, out), **attributes)
    outputs = [Tensor(described(9, out), out)]
    assert compiled.execute(inputs[::-1], outputs) == outputs
    assert_close(out, expected(X.astype(np.float64), *others))
    assert np.count_nonzero(~np.isnan(target)) == out.size


@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("f16", np.float16)])
def test_an_elementwise_op_runs_in_place(name, dtype):
    a, b, out = (LogicalTensor(id, name, X.shape) for id in (0, 1, 9))
    compiled, buffer, other = one_op("Add", [a, b], out), X.astype(dtype), (X * X).astype(dtype)
    assert compiled.inplace_ports == [(0, 9)]
    compiled.execute([Tensor(a, buffer), Tensor(b, other)], [Tensor(out, buffer)])
    assert np.array_equal(buffer, X.astype(dtype) + other)


def test_a_residual_is_added_in_place_once_even_when_winograd_has_to_start_again():
    x, weights, residual = normal(1, 28, 28, 32), normal(3, 3, 32, 32), normal(1, 28, 28, 32, seed=1)
    ports = [f32(0, x.shape), f32(1, weights.shape, property="constant"), f32(2, x.shape)]
    compiled = compiled_from(
        Op(0, "Convolution", ports[:2], [f32(3)], auto_pad="same_upper"), Op(1, "Add", [f32(3), ports[2]], [f32(9)])
    )
    inputs = [Tensor(port, array) for port, array in zip(ports, [x, weights, residual])]
    assert compiled.inplace_ports == [(2, 9)] and "winograd" in compiled.explain(inputs).steps[0].algorithm
    x[0, -1, -1, 0] = np.nan
    expected = convolved(x, weights) + residual
    compiled.execute(inputs, [Tensor(f32(9), residual)])
    assert np.array_equal(np.isnan(residual), np.isnan(expected))
    assert_close(np.nan_to_num(residual), np.nan_to_num(expected))


def test_any_other_overlap_is_refused():
    a, b, total, square = (f32(id, [4], strides=[None]) if id == 1 else f32(id, [4]) for id in range(4))
    compiled = compiled_from(Op(0, "Add", [a, b], [total]), Op(1, "Square", [b], [square]))
    memory = np.arange(24, dtype=np.float32)
    inputs = [Tensor(a, memory[:4]), Tensor(b, memory[8:20:3])]
    for starts in [(1, 20), (8, 20), (20, 0), (20, 20), (4, 6)]:
        with pytest.raises(tw.InvalidArgumentError, match="overlaps"):
            compiled.execute(inputs, [Tensor(x, memory[at : at + 4]) for x, at in zip([total, square], starts)])
    compiled.execute(inputs, [Tensor(total, memory[:4]), Tensor(square, memory[4:8])])
    assert memory[:8].tolist() == [8, 12, 16, 20, 64, 121, 196, 289]


@pytest.fixture
def packings(monkeypatch):
    """Grows by one whenever constant weights are packed."""
    calls, prepare = [], Planner.prepare

    def counting(planner, source, form, shape, fill, *more):
        return prepare(planner, source, form, shape, lambda *arguments: (calls.append(form), fill(*arguments)), *more)

    monkeypatch.setattr(Planner, "prepare", counting)
    return calls


def product(property):
    return one_op("MatMul", [f32(0, [None, 8]), f32(1, [8, 8], property=property)])


def test_constants_are_packed_once_for_each_buffer(packings):
    compiled, x, weights, other = product("constant"), normal(3, 8), normal(8, 8), normal(8, 8, seed=1)
    for each in (weights, other, weights[...], other):
        assert_close(call(compiled, x, each), x @ each)
    assert len(packings) == 2
    weights *= 2
    assert_close(call(product("constant"), x, weights), x @ weights)


@pytest.mark.parametrize(
    ("kind", "scales", "attributes"),
    [
        ("Dequantize", None, {"qtype": "per_channel", "scales": [0.1, 0.2, 0.3], "zps": [1, -2, 3]}),
        ("DynamicDequantize", normal(1), {}),
        ("DynamicDequantize", normal(2, 3), {"qtype": "per_group", "group_shape": [4, 1]}),
    ],
)
def test_quantised_constant_weights_are_dequantised_once(kind, scales, attributes):
    arrays = [
        normal(2, 8),
        np.arange(-120, 120, 10, dtype=np.int8).reshape(8, 3),
        *([] if scales is None else [scales]),
    ]
    results, steps = {}, {}
    for property in ("variable", "constant"):
        ports = [f32(0, (2, 8)), LogicalTensor(1, "s8", (8, 3), property=property), f32(2, property=property)]
        compiled = compiled_from(
            Op(0, kind, ports[1 : len(arrays)], [f32(3)], **attributes), Op(1, "MatMul", [ports[0], f32(3)], [f32(9)])
        )
        results[property] = call(compiled, *arrays)
        steps[property] = [step.ops for step in compiled.explain(list(map(Tensor, ports, arrays))).steps]
    assert (kind,) in steps["variable"] and steps["constant"] == [("MatMul",)]
    assert_close(results["constant"], results["variable"])


def test_variable_weights_are_read_on_every_call():
    compiled, x, weights = product("variable"), normal(3, 8), normal(8, 8)
    for _ in range(2):
        assert_close(call(compiled, x, weights), x @ weights)
        weights += 1


def test_the_cache_holds_buffers_until_it_is_full_or_the_partition_goes():
    compiled, x, references = product("constant"), normal(3, 8), []
    previous = set_constant_cache_capacity(1 << 20)
    try:
        for seed in range(10):
            weights = normal(8, 8, seed=seed)
            references.append(weakref.ref(weights))
            assert_close(call(compiled, x, weights), x @ weights)
        del weights
        gc.collect()
        assert [reference() is not None for reference in references] == [False] * 7 + [True] * 3
        del compiled
        gc.collect()
        assert not any(reference() is not None for reference in references)
        set_constant_cache_capacity(0)
        assert_close(call(product("constant"), x, normal(8, 8)), x @ normal(8, 8))
    finally:
        set_constant_cache_capacity(previous)


def test_many_threads_execute_one_partition():
    compiled, weights = product("constant"), [normal(8, 8, seed=seed) for seed in range(3)]
    cases = [(normal(1 + number % 5, 8), weights[number % 3]) for number in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for (x, each), result in zip(cases, pool.map(lambda case: call(compiled, *case), cases)):
            assert_close(result, x @ each)
