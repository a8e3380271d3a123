"""Weights of 16 bits or fewer stay at that width, and give the results of their float32 values."""

import gc
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.models import build, check, load, node
from tests.reference import assert_close, random
from tilewright.model import program_of

COLUMNS = 70


def formats(model, *inputs):
    return [step.precision for step in model._runner.traced(list(inputs))[1] if step.algorithm == "gemm"]


def n_bits(depth, bits=4, block_size=32, has_zeros=False, **attributes):
    """The nodes and constants of a MatMulNBits, and its weights [depth, column] in float32."""
    generator = np.random.default_rng(0)
    blocks = -(-depth // block_size)
    levels = generator.integers(0, 1 << bits, (COLUMNS, blocks * block_size), np.uint8)
    zeros = generator.integers(0, 1 << bits, (COLUMNS, blocks, 1)) if has_zeros else 1 << (bits - 1)
    scales = generator.uniform(-1, 1, (COLUMNS, blocks)).astype(np.float32)
    weights = (levels.reshape(COLUMNS, blocks, -1) - np.float32(zeros)) * scales[..., None]
    packed = sum(levels[:, part :: 8 // bits] << bits * part for part in range(8 // bits))
    constants = {"w": packed.reshape(COLUMNS, blocks, -1), "s": scales, "b": random(COLUMNS)}
    constants |= {"z": np.float32(zeros[..., 0])} if has_zeros else {}
    sizes = {"K": depth, "N": COLUMNS, "bits": bits, "block_size": block_size}
    nodes = [node("com.microsoft.MatMulNBits", f"x w s {'z' if has_zeros else '_'} _ b", **sizes, **attributes)]
    return nodes, constants, weights.reshape(COLUMNS, -1)[:, :depth].T


@pytest.mark.parametrize("accuracy_level", [0, 4])
def test_levels_on_each_target(target, accuracy_level):
    nodes, constants, weights = n_bits(1104, has_zeros=True, accuracy_level=accuracy_level)
    x = random(1, 1104)
    model = load(nodes, {"x": x}, constants)
    assert_close(model(x), x.astype(float) @ weights + constants["b"], 5e-5 if accuracy_level else 2e-6)
    assert formats(model, x) == ["int16, 4-bit weights" if accuracy_level else "4-bit weights"]


@pytest.mark.parametrize(("bits", "block_size", "rows"), [(2, 16, 1), (4, 64, 5), (8, 256, 1), (8, 256, 45)])
def test_levels_give_the_bits_of_float32_unless_the_model_allows_rounding(bits, block_size, rows):
    nodes, constants, weights = n_bits(2576, bits, block_size, accuracy_level=4)
    x = random(rows, 2576)
    plain = load([node("Gemm", "x w b")], {"x": x}, {"w": weights, "b": constants["b"]})(x)
    exact = load(nodes, {"x": x}, constants, exact=True)(x)
    # Depth blocks end at whole blocks of levels.
    assert_close(exact, plain, 2e-6)
    rounded = [load(nodes, {"x": x}, constants, threads=threads)(x) for threads in (1, 3)]
    assert_close(rounded[0], plain, 5e-5)
    np.testing.assert_array_equal(*rounded)


def test_rounding_keeps_rows_and_blocks_apart():
    nodes, constants, weights = n_bits(512, accuracy_level=4)
    constants["b"][:] = 0
    x = random(6, 512) * np.float32([[1e-25], [1e25], [0], [1], [1], [1]])
    x[3, 7] = np.nan
    x[4, 500] = np.inf
    y = load(nodes, {"x": x}, constants)(x)
    assert not np.isfinite(y[3:5]).any()
    for row in (0, 1, 2, 5):
        assert_close(y[row], x[row].astype(float) @ weights, 5e-5)


@pytest.mark.parametrize(
    ("dtype", "top", "attributes", "shape", "name"),
    [
        (np.uint8, 256, {}, (), "8-bit weights"),
        (np.int8, 128, {"axis": 1}, (COLUMNS,), "8-bit weights"),
        (np.int8, 8, {"axis": 0, "block_size": 32}, (17, COLUMNS), "4-bit weights"),
        (np.int8, 128, {"axis": 0}, (528,), "float32"),
    ],
)
def test_dequantised_weights_stay_narrow(dtype, top, attributes, shape, name):
    generator = np.random.default_rng(0)
    low = 0 if dtype == np.uint8 else -top
    constants = {
        "q": generator.integers(low, top, (528, COLUMNS), dtype),
        "z": generator.integers(low, top, shape, dtype),
    }
    constants["s"] = np.float32(generator.uniform(0.5, 1, shape))
    nodes = [node("DequantizeLinear", "q s z", "w", **attributes), node("MatMul", "x w")]
    x = random(1, 528)
    assert formats(check(nodes, {"x": x}, constants, opset=21), x) == [name]


@pytest.mark.parametrize("rows", [1, 40])
def test_float16_values_give_the_bits_of_float32_on_each_target(target, rows):
    weights = np.float32(np.float16(random(1100, COLUMNS) * 10.0 ** np.linspace(-7, 4, COLUMNS)))
    x = random(rows, 1100)
    model = load([node("MatMul", "x w")], {"x": x}, {"w": weights})
    feeds = {"x": x, "w": weights}
    np.testing.assert_array_equal(model(x), load([node("MatMul", "x w")], feeds, fixed=True).run(feeds)["y"])
    assert formats(model, x) == ["float32" if target.name == "baseline" else "float16 weights"]


@pytest.mark.parametrize(
    ("outlier", "name"), [(65536, "bfloat16 weights"), (2**-25, "bfloat16 weights"), (1 + 2**-11, "float32")]
)
def test_one_weight_that_does_not_fit_rules_a_type_out(outlier, name):
    weights = np.float32(np.rint(random(1000, COLUMNS) * 20))
    weights[-1, -1] = outlier
    x = np.eye(1, 1000, 999, np.float32)
    model = load([node("MatMul", "x w")], {"x": x}, {"w": weights})
    np.testing.assert_array_equal(model(x), weights[-1:])
    assert formats(model, x) == [name]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("depth", [512, 1100])
def test_a_16_bit_file_keeps_one_narrow_copy_which_gives_its_weights_back(dtype, depth):
    weights = random(depth, 192).astype(dtype)
    feeds = {"x": random(1, depth).astype(dtype)}
    source = build([node("MatMul", "x w")], feeds, {"w": weights}).SerializeToString()
    tw.load(source).run(feeds)
    tracemalloc.start()
    model = tw.load(source)
    y = model.run(feeds)["y"]
    gc.collect()
    held = sum(trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > weights.nbytes // 2)
    tracemalloc.stop()
    assert held < 1.5 * weights.nbytes
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).run(feeds)["y"], y)


def test_levels_run_from_a_compiled_file_for_several_targets(tmp_path):
    nodes, constants, _ = n_bits(1104, has_zeros=True)
    x = random(1, 1104)
    model = load(nodes, {"x": x}, constants, fixed=True)
    model.save(tmp_path / "model.tw", targets=["baseline"])
    assert_close(tw.load(tmp_path / "model.tw", jit=False)(x), model(x))


@pytest.mark.parametrize(("dtype", "bits"), [(ml_dtypes.int4, 4), (ml_dtypes.uint4, 4), (np.uint8, 4), (np.uint8, 2)])
def test_an_embedding_table_stays_packed(dtype, bits):
    generator = np.random.default_rng(0)
    in_bytes = dtype == np.uint8
    width = 128 * bits // 8 if in_bytes else 128
    constants = {"table": generator.integers(0, 256, (50, width)).astype(dtype), "s": random(50, 4)}
    constants["z"] = generator.integers(0, 256, (50, bits // 2 if in_bytes else 4)).astype(dtype)
    nodes = [node("com.microsoft.GatherBlockQuantized", "table ids s z", block_size=32, bits=bits)]
    model = check(nodes, {"ids": np.array([[3, 49, 0], [-1, 7, 7]])}, constants, opset=21)
    assert max(value.nbytes for value in program_of(model)[0].constants.values()) == 50 * 128 * bits // 8
