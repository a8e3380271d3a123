"""Packed weights replace their source, and everything that needs the source still gets it."""

import gc
import logging
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from tests.models import build, check, check_each, either, load, node
from tests.reference import assert_close, random
from tilewright.model import fingerprint, program_of

IMAGE = random(1, 64, 12, 12)
ROWS = random(5, 256)
FILTERS = random(75, 64, 3, 3, seed=1)
MATRIX = random(256, 203, seed=2)
PRODUCT = [node("MatMul", "x w")]
LAYERS = {
    "matrix": (PRODUCT, ROWS, MATRIX),
    "transposed": ([node("Gemm", "x w", transB=1)], ROWS, MATRIX.T.copy()),
    "folded view": ([node("Transpose", "w", "t"), node("MatMul", "x t")], ROWS, MATRIX.T.copy()),
    "depth blocks": (PRODUCT, random(3, 9001), random(9001, 21, seed=3)),
    "stack": (PRODUCT, random(3, 5, 256), random(3, 256, 67, seed=4)),
    "winograd": ([node("Conv", "x w", pads=[1] * 4)], IMAGE, FILTERS),
    "stride": ([node("Conv", "x w", strides=[2, 2])], IMAGE, FILTERS),
    "groups": ([node("Conv", "x w", group=2)], IMAGE, random(150, 32, 3, 3, seed=5)),
}


def bytes_held(*files):
    """The live bytes that were allocated by these files of the source."""
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"*{name}") for name in files])
    return sum(trace.size for trace in snapshot.traces)


@pytest.fixture
def traced():
    yield tracemalloc.start
    tracemalloc.stop()


@pytest.fixture
def unpackings(caplog):
    caplog.set_level(logging.DEBUG, "tilewright")
    return lambda: sum(message.startswith("Unpacked") for message in caplog.messages)


@pytest.mark.parametrize("name", LAYERS)
def test_the_source_is_freed_once_packed_and_comes_back_with_every_bit(name, traced, unpackings):
    nodes, x, weights = LAYERS[name]
    check(nodes, {"x": x}, {"w": weights})
    odd = weights.copy()
    # -0, a subnormal number and a signalling NaN.
    odd.reshape(-1).view(np.uint32)[[0, 700, -1]] = 1 << 31, 5, 0x7F800123
    for values in (weights, odd):
        traced()
        model = load(nodes, {"x": x}, {"w": values})
        before = fingerprint(model)
        assert bytes_held("streaming.py", "storage.py") >= weights.nbytes
        model(x)
        assert bytes_held("streaming.py", "storage.py") < weights.nbytes / 4
        tracemalloc.stop()
        assert fingerprint(model) == before
    assert unpackings() >= 2


def test_weights_with_a_folded_batch_norm_are_freed_too(traced):
    nodes = [node("Conv", "x w", "c"), node("BatchNormalization", "c s s s s")]
    constants = {"w": FILTERS, "s": 1 + np.abs(random(75))}
    check(nodes, {"x": IMAGE}, constants)
    traced()
    model = load(nodes, {"x": IMAGE}, constants)
    assert bytes_held("fold_batch_norm.py") >= FILTERS.nbytes
    model(IMAGE)
    assert bytes_held("fold_batch_norm.py") < FILTERS.nbytes / 4


def test_later_sizes_and_both_branches_unpack_nothing(unpackings):
    nodes = [either("c", node("MatMul", "x w", "a"), node("Gemm", "x w", "b"))]
    cases = [{"x": random(rows, 256), "c": np.array(rows % 2 == 0)} for rows in (1, 2, 9, 300)]
    model = check_each(nodes, cases, {"w": MATRIX})
    assert unpackings() == 0
    fingerprint(model)
    assert unpackings() == 1


def test_weights_that_another_op_reads_too_stay(unpackings):
    nodes = [node("Gather", "w i", "e"), node("Gemm", "e w", transB=1)]
    model = check_each(nodes, [{"i": np.arange(count)} for count in (1, 40)], {"w": MATRIX})
    fingerprint(model)
    assert unpackings() == 0


def test_a_product_that_follows_from_a_shape_is_still_folded():
    ones = helper.make_tensor("", 1, [1], [1])
    nodes = [node("Shape", "x", "s"), node("ConstantOfShape", "s", "o", value=ones), node("MatMul", "o w", "p")]
    check([*nodes, node("MatMul", "x w", "q"), node("Add", "p q")], {"x": ROWS}, {"w": MATRIX}, fixed=True)


def test_all_that_needs_the_source_works_after_the_file_is_gone(tmp_path):
    nodes, x, weights = LAYERS["winograd"]
    source = build([*nodes, node("Add", "y b", "z")], {"x": x}, {"w": weights, "b": np.float32(1)}, "z")
    source.graph.input.extend(helper.make_tensor_value_info(name, 1, None) for name in "wb")
    path = tmp_path / "model.onnx"
    path.write_bytes(source.SerializeToString())
    with_nan = x.copy()
    with_nan[0, 0, 0, 0] = np.nan

    def saved(model):
        model.save(tmp_path / "model.tw", {"x": x.shape})
        return tw.load(tmp_path / "model.tw")(x)

    uses = [
        lambda model: model(random(1, 64, 40, 33)),
        lambda model: model(with_nan),
        lambda model: model.run({"x": x, "b": np.float32(2)})["z"],
        lambda model: model.run({"x": x, "w": 2 * weights})["z"],
        lambda model: pickle.loads(pickle.dumps(model))(x),
        lambda model: len(model.explain(x).steps),
        saved,
    ]
    expected = [use(tw.load(path)) for use in uses]
    model = tw.load(path)
    model(x)
    path.write_bytes(bytes(path.stat().st_size))
    path.unlink()
    for use, result in zip(uses, expected):
        np.testing.assert_array_equal(use(model), result)


def test_threads_may_read_the_source_while_others_pack_it():
    model = load(PRODUCT, {"x": ROWS}, {"w": MATRIX})

    def work(rows):
        x = random(rows, 256)
        assert_close(model(x), x.astype(float) @ MATRIX)
        return [value.tobytes() for value in program_of(model)[0].constants.values()]

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(work, [1, 7, 70, 700] * 3)) == [[MATRIX.tobytes()]] * 12


def test_the_panels_are_freed_with_the_model_and_need_no_cycle_collector():
    model = load(PRODUCT, {"x": ROWS}, {"w": MATRIX})
    model(ROWS)
    (block,) = map(weakref.ref, model._source.storage.blocks.data.values())
    gc.disable()
    try:
        del model
        assert block() is None
    finally:
        gc.enable()
