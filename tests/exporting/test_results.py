"""An exported library gives the bits that `tw.load` gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import tilewright as tw
from tests.compiler.test_loops import LAYERS
from tests.exporting.harness import export, needs
from tests.models import build, either, node
from tests.quantised import levels
from tests.service.harness import image, network
from tilewright.jit import current_target
from tilewright.loading import saving
from zoo.c_library import CLibrary, StatusError

pytestmark = needs("cc")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_same(found, expected):
    for own, wanted in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert (own.dtype, own.shape) == (wanted.dtype, wanted.shape) and own.tobytes() == wanted.tobytes()


def check(source, folder, cases, *options, threads=(1, 3), **load_options):
    export(source, folder, *options)
    model = tw.load(source.SerializeToString(), **load_options)
    library = CLibrary(folder, len(model.outputs))
    for count in threads:
        opened = library.open(count)
        for inputs in cases * 2:
            assert_same(library.run(opened, inputs), model(*inputs))
        library.close(opened)
    return model, library


def spoilt(size):
    x = image(size)
    x[0, 0, 5, 5] = np.nan
    return x


def test_a_range_of_sizes_on_any_threads_also_by_direct_sums(tmp_path):
    cases = [[image(24)], [spoilt(24)], [image(30)], [image(35)], [spoilt(33)]]
    model, library = check(network(), tmp_path, cases, "--shape=1,32,24:36,24:36", threads=(0, 1, 2, 5, 70))
    expected = [model(*inputs) for inputs in cases]
    opened = library.open(3)
    with ThreadPoolExecutor(8) as callers:
        for found, wanted in zip(callers.map(lambda inputs: library.run(opened, inputs), cases * 40), expected * 40):
            assert_same(found, wanted)
    library.close(opened)


def test_fast_precision(tmp_path):
    x = normal(64, 256)
    source = build([node("MatMul", "x w")], {"x": x}, {"w": normal(256, 256)}, fixed=True)
    check(source, tmp_path, [[x], [np.where(x > 3, np.inf, x)]], "--precision=fast", precision="fast")


def test_weights_that_fast_precision_cannot_round_are_found_when_they_are_packed(tmp_path, monkeypatch):
    x = normal(64, 256)
    weights = normal(256, 256)
    weights[3, 5] = np.inf
    source = build([node("MatMul", "x w")], {"x": x}, {"w": weights}, fixed=True)
    monkeypatch.setattr(saving, "_runs_here", lambda target: False)
    check(source, tmp_path, [[x]], "--precision=fast", precision="fast")


def test_a_quantised_convolution(tmp_path):
    x = levels(1, 16, 12, 12)
    constants = {"s": np.float32(0.02), "z": np.uint8(120), "w": levels(16, 16, 3, 3, dtype=np.int8), "o": np.int8(0)}
    source = build([node("QLinearConv", "x s z w s o t z")], {"x": x}, {**constants, "t": np.float32(1)}, fixed=True)
    check(source, tmp_path, [[x], [levels(1, 16, 12, 12, seed=1)]])


def test_both_branches_of_an_if(tmp_path):
    x = normal(4, 8)
    nodes = [either("c", node("MatMul", "x w", "a"), node("Transpose", "x", "b"))]
    source = build(nodes, {"x": x, "c": np.array(True)}, {"w": normal(8, 8)}, fixed=True)
    check(source, tmp_path, [[x, np.array(True)], [x, np.array(False)]])


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_detectors_own_suppression(is_foreign, tmp_path, monkeypatch):
    """The exporter need not be able to run the target."""
    monkeypatch.setattr(saving, "_runs_here", lambda target: not is_foreign)
    boxes = np.abs(normal(1, 40, 4))
    scores = RANDOM.random((1, 1, 40), np.float32)
    nodes = [
        node("NonMaxSuppression", "boxes scores most overlap least", "kept"),
        node("Gather", "kept two", "numbers", axis=1),
        node("Gather", "boxes numbers", axis=1),
    ]
    constants = {"most": [40], "overlap": np.float32([0.5]), "least": np.float32([0.5]), "two": 2}
    source = build(nodes, {"boxes": boxes, "scores": scores}, constants, "y kept", fixed=True)
    check(source, tmp_path, [[boxes, scores * np.float32(scale)] for scale in (1, 0, 0.55, 100)])


def test_a_loop_with_a_scan_output_of_unstated_shape(tmp_path, capsys):
    x = normal(4, 8)
    source = build([LAYERS], {"x": x, "n": np.array(1)}, {"w": normal(8, 8)}, "y all", fixed=True)
    _, library = check(source, tmp_path, [[x, np.array(count)] for count in (1, 40, 3)])
    assert "no iteration gives TW_NO_PLAN" in capsys.readouterr().err
    opened = library.open(1)
    with pytest.raises(StatusError, match="not exported for"):
        library.run(opened, [x, np.array(0)])
    library.close(opened)


def test_a_loop_may_have_no_iteration(tmp_path):
    x = normal(4, 8)
    source = build([LAYERS], {"x": x, "n": np.array(1)}, {"w": normal(8, 8)}, "y all", fixed=True)
    source.graph.node[0].attribute[0].g.output[2].CopyFrom(helper.make_tensor_value_info("m", 1, x.shape))
    check(source, tmp_path, [[x, np.array(count)] for count in (0, 2)])


def test_noise_differs_between_runs_and_between_opens(tmp_path):
    export(build([node("RandomUniform", "", shape=[8])], {}), tmp_path)
    library = CLibrary(tmp_path, 1)
    models = [library.open(1), library.open(1)]
    assert len({library.run(model, [])[0].tobytes() for model in models * 2}) == 4
    for model in models:
        library.close(model)


def test_outputs_that_are_an_input_a_constant_or_one_tensor_twice(tmp_path):
    x = normal(2, 3)
    nodes = [
        node("Identity", "x", "same"),
        node("Identity", "w", "fixed"),
        node("Relu", "x"),
        node("Identity", "y", "z"),
    ]
    check(build(nodes, {"x": x}, {"w": np.arange(5)}, "same fixed y z"), tmp_path, [[x], [x[:0]]], "--shape=0:2,3")


def test_open_takes_the_best_target_and_more_targets_add_no_weights(tmp_path):
    x = normal(1, 512)
    weights = normal(512, 128)
    source = build([node("MatMul", "x w")], {"x": x}, {"w": weights}, fixed=True)
    export(source, tmp_path, targets=["baseline", current_target().name])
    assert (tmp_path / "net.weights").stat().st_size < 1.05 * weights.nbytes
    library = CLibrary(tmp_path, 1)
    opened = library.open(1)
    assert_same(library.run(opened, [x]), tw.load(source.SerializeToString())(x))
    library.close(opened)
