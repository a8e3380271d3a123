"""RunOptions.terminate stops a run that is under way, however long it would take."""

import queue
import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

import tilewright.onnxruntime as ours
from tests.models import build, node
from tests.reference import random
from tilewright.errors import UnsupportedError


def endless_loop(update):
    """A model that runs while its input `go` is true."""
    types = {"i": TensorProto.INT64, "on": TensorProto.BOOL, "a": TensorProto.FLOAT}
    inputs = [helper.make_tensor_value_info(name, kind, []) for name, kind in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("still", "b")]
    body = helper.make_graph([node("Identity", "on", "still"), node(update, "a", "b")], "body", inputs, outputs)
    return build([node("Loop", "_ go x", body=body)], feeds_of_loop(True)).SerializeToString()


def feeds_of_loop(go):
    return {"go": np.array(go), "x": np.array(2, np.float32)}


def assert_is_stopped(ort, session, feeds):
    options = ort.RunOptions()
    threading.Timer(0.3, setattr, [options, "terminate", True]).start()
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="terminate flag"):
        session.run(None, feeds, options)


@pytest.mark.parametrize("update", ["Neg", "Identity"])
def test_an_endless_loop_is_stopped_and_the_session_works_on(ort, update):
    session = ort.InferenceSession(endless_loop(update))
    assert_is_stopped(ort, session, feeds_of_loop(True))
    assert session.run(None, feeds_of_loop(False)) == [2]


def test_a_session_that_has_fallen_back_is_stopped(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_FALLBACK", "1")
    session = ours.InferenceSession(endless_loop("Neg"))
    with pytest.warns(ours.FallbackWarning):
        session._fall_back(UnsupportedError("It is refused for this test."))
    assert_is_stopped(ours, session, feeds_of_loop(True))


def test_a_suppression_of_many_minutes_is_stopped():
    feeds = {"boxes": random(1, 2_000_000, 4), "scores": random(1, 1, 2_000_000)}
    limits = {"most": [2**40], "overlap": np.float32([1])}
    source = build([node("NonMaxSuppression", "boxes scores most overlap")], feeds, limits)
    session = ours.InferenceSession(source.SerializeToString())
    # The first run may be stopped before its kernel starts, while that is compiled.
    assert_is_stopped(ours, session, feeds)
    assert_is_stopped(ours, session, feeds)


def test_only_the_runs_with_those_options_are_stopped():
    session, errors = ours.InferenceSession(endless_loop("Neg")), queue.Queue()
    options = {name: ours.RunOptions() for name in ("first", "second")}
    for name, own in options.items():
        session.run_async(None, feeds_of_loop(True), lambda _, name, error: errors.put((name, error)), name, own)
    for name in ("second", "first"):
        options[name].terminate = True
        stopped, error = errors.get()
        assert stopped == name and "terminate flag" in error
