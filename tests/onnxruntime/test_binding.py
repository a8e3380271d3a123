"""OrtValue, IOBinding and the other ways to run, held against the real ONNX Runtime's."""

import queue

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright.onnxruntime as ours
from tests.models import build, node

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
SOURCE = build([node("Relu", "x"), node("Neg", "x", "z")], {"x": X}, outputs="y z").SerializeToString()


@pytest.fixture
def session(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    return ort.InferenceSession(SOURCE, options)


def test_a_value_shares_its_array_and_describes_it(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.data_ptr(), value.tensor_size_in_bytes(), value.device_name()) == (x.ctypes.data, 24, "cpu")
    assert value.is_tensor() and value.has_value() and not value.is_sparse_tensor() and not value.is_tensor_sequence()
    value.update_inplace(X + 1)
    for seen in (x, value.numpy(), np.asarray(value), ort.OrtValue.from_dlpack(x).numpy()):
        assert_array_equal(seen, X + 1, strict=True)


def test_a_value_is_made_from_a_shape_or_from_bits(ort):
    for element_type in (np.int64, 7):
        value = ort.OrtValue.ortvalue_from_shape_and_type([4, 0], element_type)
        assert (value.shape(), value.data_type()) == ([4, 0], "tensor(int64)")
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint16), 16)
    assert (bits.data_type(), bits.element_type()) == ("tensor(bfloat16)", 16)


@pytest.mark.parametrize("arguments", [([1.0],), (np.array(["a"]),), (X, "cuda")])
def test_a_value_needs_numbers_on_the_cpu(ort, arguments):
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(*arguments)


def test_values_are_fed_and_returned(ort, session):
    value = ort.OrtValue.ortvalue_from_numpy(X)
    (negated,) = session.run_with_ort_values(["z"], {"x": value})
    assert_array_equal(negated.numpy(), -X, strict=True)
    assert_array_equal(session.run(["z"], {"x": negated})[0], X)


def test_later_runs_fill_the_first_runs_output_again(session):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    value = binding.get_outputs()[0]
    array = value.numpy()
    binding.bind_cpu_input("x", X + 1)
    session.run_with_iobinding(binding)
    assert_array_equal([value.numpy(), array], [-X - 1] * 2)

    binding.bind_cpu_input("x", X + 2)
    binding.bind_output("z")
    session.run_with_iobinding(binding)
    assert_array_equal([array, binding.get_outputs()[0].numpy()], [-X - 1, -X - 2])


@pytest.mark.parametrize("view", [np.asarray, np.transpose, np.fliplr, lambda x: x[:, ::2]])
def test_only_a_contiguous_input_is_read_after_it_is_bound(session, view):
    binding, x = session.io_binding(), view(X.copy())
    binding.bind_cpu_input("x", x)
    binding.bind_output("z")
    x += 1
    session.run_with_iobinding(binding)
    assert_array_equal(binding.copy_outputs_to_cpu()[0], -x if x.flags.c_contiguous else 1 - x)


def test_bound_memory_is_read_and_written_at_each_run(session):
    binding, x, z = session.io_binding(), X.copy(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, np.float32, z.shape, z.ctypes.data)
    binding.bind_output("y")
    assert [value.has_value() for value in binding.get_outputs()] == [True, False]
    for _ in range(2):
        x += 1
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_array_equal(z, -x)
        assert_array_equal(binding.copy_outputs_to_cpu(), [-x, np.maximum(x, 0)])
    assert not np.shares_memory(binding.copy_outputs_to_cpu()[0], z)


def test_an_output_may_be_bound_to_its_input(ort, session):
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X.copy())
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("z", state)
    session.run_with_iobinding(binding)
    assert_array_equal(state.numpy(), -X)


@pytest.mark.parametrize(
    ("name", "buffer", "words"),
    [("q", X, "Invalid output name"), ("y", X.astype("i4"), "Unexpected output data type"), ("y", X.T, "has shape")],
)
def test_a_wrong_output_is_a_runtime_error(ort, session, name, buffer, words):
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(buffer.copy()))
    with pytest.raises(RuntimeError, match=words):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    with pytest.raises(RuntimeError, match="At least one output"):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="the session that created it"):
        ort.InferenceSession(SOURCE).run_with_iobinding(binding)


@pytest.mark.parametrize(("shape", "address"), [([2, 3], 0), ([2, -3], 64), ([2, 3], -8)])
def test_an_impossible_buffer_is_refused(shape, address):
    with pytest.raises(RuntimeError, match="buffer_ptr is|negative"):
        ours.InferenceSession(SOURCE).io_binding().bind_input("x", "cpu", 0, np.float32, shape, address)


def test_an_asynchronous_run_calls_back_with_its_results_or_its_error(session):
    calls = queue.Queue()
    session.run_async(["z"], {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    results, user_data, error = calls.get(timeout=120)
    assert (user_data, error) == ("mine", "")
    assert_array_equal(results, [-X])
    session.run_async(None, {"x": X[0]}, lambda *arguments: calls.put(arguments), None)
    results, _, error = calls.get(timeout=120)
    assert results == [] and "Invalid rank for input: x" in error
    with pytest.raises(ValueError, match="Required inputs"):
        session.run_async(None, {}, print, None)
