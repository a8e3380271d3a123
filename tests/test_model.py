"""The promises of `tw.load` and `Model`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright as tw
from tests import reference
from tests.models import build, check, load, node
from tests.reference import assert_close, random

X = random(2, 3, 24, 20)
NODES = [
    node("Conv", "x w", "stem", pads=[1] * 4),
    node("Conv", "stem v", "inner", pads=[1] * 4),
    node("Add", "inner stem", "sum"),
    node("Relu", "sum", "features"),
    node("GlobalAveragePool", "features", "pooled"),
    node("Flatten", "pooled", "flat"),
    node("Gemm", "flat f", "logits"),
    node("Softmax", "logits"),
]
WEIGHTS = {"w": random(32, 3, 3, 3) / 5, "v": random(32, 32, 3, 3) / 17, "f": random(32, 10)}


@pytest.fixture(scope="module")
def source():
    model = build(NODES, {"x": X}, WEIGHTS)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, None, None]))
    return model.SerializeToString()


@pytest.fixture(scope="module")
def model(source):
    return tw.load(source)


def awkward_forms(x):
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    channels_last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    broadcast = np.broadcast_to(x[:1, :, :1], x.shape)
    return [np.asfortranarray(x), channels_last, x[:, ::-1], x[..., ::2], broadcast, unaligned, x.astype(">f4")]


def test_a_small_resnet_matches_onnx_runtime():
    check(NODES, {"x": X}, WEIGHTS, "y features", tolerance=1e-4)


def test_an_input_of_any_strides_gives_the_bits_of_its_contiguous_copy(model):
    mean = load([node("Relu", "x", "a"), node("GlobalAveragePool", "a")], {"x": X})
    for x in awkward_forms(X):
        plain = np.array(x, np.float32, order="C")
        np.testing.assert_array_equal(model(x), model(plain))
        np.testing.assert_array_equal(mean(x), mean(plain))
        np.testing.assert_array_equal(x, plain)


def test_the_bits_depend_on_neither_threads_nor_earlier_calls(source, model):
    model(random(1, 3, 9, 31))
    model(np.full_like(X, np.nan))
    model.release()
    for threads in (1, 2, 3):
        np.testing.assert_array_equal(tw.load(source, threads=threads)(X), model(X))


def test_empty_batches_harm_no_later_call(model):
    expected = model(X)
    for batch in (0, 2, 0, 2):
        np.testing.assert_array_equal(model(X[:batch]), expected[:batch], strict=True)


def test_many_threads_may_call_one_model(model):
    inputs = [random(1, 3, 24, 20, seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model, inputs)), [model(x) for x in inputs])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_windows(value):
    x, w = np.ones((1, 64, 24, 24), np.float32), np.ones((64, 64, 3, 3), np.float32)
    x[0, 5, 10, 11] = value
    y = load([node("Conv", "x w", pads=[1] * 4)], {"x": x}, {"w": w})(x)
    assert (~np.isfinite(y)).sum((0, 2, 3)).tolist() == [9] * 64
    assert_close(y, reference.conv(x, w, padding=1))


def test_outputs_are_fresh_even_if_they_are_inputs_constants_or_repeated():
    model = load([node("Identity", "x"), node("Relu", "x", "r")], {"x": X}, {"c": X}, "y x c r r")
    for _ in range(2):
        for result, expected in zip(model(X), [X, X, X, X.clip(0), X.clip(0)], strict=True):
            np.testing.assert_array_equal(result, expected)
            assert result.flags.c_contiguous and not np.shares_memory(result, X)
            result[...] = 7


def test_outputs_may_name_inner_tensors(source):
    results = tw.load(source, outputs=["stem", "y"]).run({"x": X})
    assert list(results) == ["stem", "y"]
    assert_close(results["stem"], reference.conv(X, WEIGHTS["w"], padding=1))


def test_an_initializer_that_is_listed_as_an_input_may_be_fed():
    w, other = WEIGHTS["w"], random(32, 3, 3, 3, seed=1)
    model = load([node("Conv", "x w")], {"x": X, "w": w}, {"w": w})
    assert [info.name for info in model.inputs] == ["x"]
    assert_close(model.run({"x": X, "w": other})["y"], reference.conv(X, other))
    assert_close(model.run({"x": X})["y"], reference.conv(X, w))


def test_half_precision_goes_in_and_comes_out():
    x = X.astype(np.float16)
    model = build([node("Add", "x x")], {"x": x})
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    np.testing.assert_array_equal(tw.load(model.SerializeToString())(x), x + x, strict=True)


def test_lists_and_dlpack_objects_are_arrays(model):
    class Foreign:
        def __dlpack__(self, **options):
            return X.__dlpack__(**options)

        def __dlpack_device__(self):
            return X.__dlpack_device__()

    np.testing.assert_array_equal(model(Foreign()), model(X))
    np.testing.assert_array_equal(model(X.tolist()), model(X))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"image": X}, "no input named 'image'"),
        ({}, "'x' is missing"),
        ({"x": X[0]}, "rank 3, but the model takes rank 4"),
        ({"x": X[:, :2]}, "axis 1 must have size 3, not 2"),
        ({"x": X.astype(np.float64)}, "dtype float64, but the model takes float32"),
        ({"x": None}, "is a NoneType"),
        ({"x": [[1], [1, 2]]}, "cannot be read as an array"),
        ([X], "a dict of arrays"),
    ],
)
def test_a_wrong_input_is_refused_with_its_cause(model, inputs, cause):
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        model.run(inputs)


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="a long double is a double here")
def test_long_doubles_are_refused_even_if_the_file_states_no_type():
    model = build([node("Relu", "x")], {"x": X})
    model.graph.input[0].ClearField("type")
    with pytest.raises(tw.UnsupportedError, match="widest supported is float64"):
        tw.load(model.SerializeToString())(X.astype(np.longdouble))


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"threads": 0}, "threads"), ({"outputs": "y"}, "a list"), ({"outputs": ["logit"]}, "Did you mean 'logits'")],
)
def test_a_wrong_option_is_refused_with_its_cause(source, options, cause):
    with pytest.raises(tw.InvalidArgumentError, match=cause):
        tw.load(source, **options)


def test_explain_lists_fused_steps_and_exact_rules_out_winograd(source, model):
    explanation = model.explain(X)
    fused = next(step for step in explanation.steps if step.ops == ("Convolution", "Add", "ReLU"))
    assert fused.algorithm.startswith("winograd") and fused.reason and not fused.is_host
    assert "Conv+Add+Relu" in str(explanation)
    assert "winograd" not in " ".join(step.algorithm for step in tw.load(source, exact=True).explain(X).steps)


def modules_loaded_by(statement):
    code = f"import sys; old = set(sys.modules); {statement}; print(*set(sys.modules) - old)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()


def test_importing_the_package_loads_no_library_and_no_compiler():
    names = modules_loaded_by("import tilewright; assert {'load', 'Conv'} < set(dir(tilewright))")
    assert not {"numpy", "llvmlite", "tilewright.model", "tilewright.sparse", "tilewright.jit"}.intersection(names)


def test_importing_loads_only_numpy():
    names = modules_loaded_by("from tilewright import *")
    assert {name for name in names if name.startswith("tilewright.sparse.")} <= {"tilewright.sparse.weights"}
    packages = {name.partition(".")[0] for name in names if not name.startswith("_")} - sys.stdlib_module_names
    assert packages - {"cython_runtime"} <= {"numpy", "tilewright"}


def test_explain_takes_inputs_by_name():
    feeds = {"b": random(4, 3), "a": random(2, 4)}
    model = load([node("MatMul", "a b")], dict(sorted(feeds.items())))
    assert [step.shape for step in model.explain(feeds).steps] == [(2, 3)]
    with pytest.raises(tw.InvalidArgumentError, match="The input 'a' is missing"):
        model.explain({"b": feeds["b"]})
