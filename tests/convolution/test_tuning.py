"""`tune=True`: what it times, what it takes, and what it remembers. No test depends on a real time."""

import gc
import io
import json
import sys
import weakref

import numpy as np
import pytest

import tilewright as tw
from tests import models, reference
from tests.reference import assert_close, random
from tilewright.convolution import tuning
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.jit import cache, current_target
from tilewright.layers.stack import Stack, StackLayer
from tilewright.runtime import memory, planner

X, WEIGHT = random(1, 24, 12, 12), random(24, 24, 3, 3)


def tuned(**options):
    return tw.Conv(WEIGHT, **{"padding": 1, "threads": 1, "tune": True, **options})


def restart():
    """Forget what a new process would not know."""
    tuning._known.cache_clear()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_TURN_SECONDS", 0)
    restart()
    yield tmp_path / "cache"
    restart()


class Race:
    """Stands in for the stopwatch. The earlier an algorithm is in `order`, the faster it is."""

    def __init__(self):
        self.order = ["im2col"]
        self.heats = []
        self.layout_heats = []

    def __call__(self, problem, algorithms, settings, constant=True, on_planes=False):
        (self.layout_heats if on_planes else self.heats).append(set(algorithms))
        return {name: 1.0 + self.order.index(name) if name in self.order else 10.0 for name in algorithms}


@pytest.fixture
def race(monkeypatch):
    monkeypatch.setattr(tuning, "measure", race := Race())
    return race


@pytest.mark.parametrize("winner", ["direct", "im2col", "winograd2"])
def test_the_measured_winner_runs(race, winner):
    race.order = [winner]
    layer = tuned()
    np.testing.assert_array_equal(layer(X), tw.conv(X, WEIGHT, padding=1, algorithm=winner))
    explanation = layer.explain(X)
    assert explanation.algorithm == winner
    assert explanation.reason.startswith("measured 10.00x as fast as")
    assert len(race.heats) == 1


def test_nothing_is_timed_or_recalled_without_tune(race):
    race.order = ["direct"] if tuned(tune=False).explain(X).algorithm != "direct" else ["im2col"]
    before = tuned(tune=False)(X)
    tuned(algorithm="direct")(X)
    assert race.heats == []
    tuned()(X)
    np.testing.assert_array_equal(tuned(tune=False)(X), before)
    assert tuned(tune=False).explain(X).reason.startswith("estimated")


def test_only_what_auto_may_take_is_timed(race):
    explanation = tuned(tune=False).explain(X.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2))
    listed = [*explanation.candidates, *explanation.other_forms]
    assert any(each.applies and each.reason for each in listed)
    tuned()(X)
    tuned(exact=True)(X)
    assert race.heats == [{each.label for each in listed if not each.reason}, {"direct", "im2col"}]


@pytest.mark.parametrize("form", ["winograd4", "winograd4 (on the fly)", "winograd4 (on the fly, 2 rows)"])
def test_any_form_of_an_algorithm_can_win(race, form):
    race.order = [form]
    x = random(1, 12, 12, 32)
    weight = random(8, 32, 3, 3)
    layer = tw.Conv(weight, data_format="NXC", tune=True)
    assert (layer.explain(x).algorithm, layer.explain(x).form) == ("winograd4", form)
    assert_close(layer(x), tw.conv(x, weight, data_format="NXC", algorithm="direct"), 2e-5)


@pytest.mark.parametrize("winner", ["pointwise", "pointwise (int16)"])
def test_any_type_of_an_algorithm_can_win(race, winner):
    race.order = [winner]
    weight = random(24, 24, 1, 1)
    result = tw.Conv(weight, precision="fast", tune=True)(X)
    assert np.array_equal(result, tw.Conv(weight, algorithm="pointwise")(X)) == (winner == "pointwise")


@pytest.mark.parametrize("layout", ["direct (on planes)", "direct (with reorders)"])
def test_either_layout_can_win_and_gives_the_same_bits(race, layout):
    race.order = ["direct", layout]
    layer = tuned()
    assert layer.explain(X).form == layout
    assert race.layout_heats == [{"direct (on planes)", "direct (on planes, as patches)", "direct (with reorders)"}]
    np.testing.assert_array_equal(layer(X), layer(X.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)))


def test_a_matmul_times_only_the_forms_that_it_can_run(race):
    race.order = ["pruned"]
    weight = random(64, 8) * (random(64, 8, seed=1) > 0.5)
    inputs = {"x": random(20, 64)}
    model = models.check([models.node("MatMul", "x w")], inputs, {"w": weight}, tune=True)
    assert race.heats[0] == {"pointwise", "pruned"}
    assert "pruned" in [step.algorithm for step in model.explain(*inputs.values()).steps]


def test_one_product_is_timed_against_the_phases(monkeypatch):
    timed = []
    measure = tuning.measure
    monkeypatch.setattr(tuning, "measure", lambda *given: timed.extend(given[1]) or measure(*given))
    inputs = {"x": random(1, 5, 7, 9)}
    models.check([models.node("ConvTranspose", "x w", strides=[2, 2])], inputs, {"w": random(5, 1, 2, 2)}, tune=True)
    assert "pointwise (all phases at once)" in timed
    assert any(label.endswith("(by phases)") for label in timed)


def test_nan_stays_in_its_windows_when_winograd_wins(race):
    race.order = ["winograd2"]
    x = X.copy()
    x[0, 3, 5, 5] = np.nan
    assert_close(tuned()(x), reference.conv(x, WEIGHT, padding=1))
    assert tuned().explain(x).algorithm == "winograd2"


def test_a_repeated_run_times_no_transform(race):
    problem = Problem(X.dtype, 1, 1, 24, 24, slide((12, 12), (3, 3)))
    tuning.choose(problem, planner.Settings(threads=1, tune=True), "auto", optimistic=False)
    assert race.heats[-1] == {"direct", "im2col"}


def test_a_new_process_recalls_the_winner(race):
    tuned()(X)
    restart()
    race.order = ["direct"]
    assert tuned().explain(X).algorithm == "im2col"
    assert len(race.heats) == 1


def test_another_class_of_sizes_thread_count_or_cpu_is_timed_anew(race, monkeypatch):
    tuned()(X)
    tuned()(random(1, 24, 12, 16)[..., 1:])
    assert len(race.heats) == 1
    tuned()(random(1, 24, 12, 40))
    tuned(threads=2)(X)
    monkeypatch.setattr(tuning, "cpu_name", lambda: "another")
    tuned()(X)
    assert len(race.heats) == 4


def test_a_damaged_file_is_replaced(race, folder):
    tuned()(X)
    (path,) = folder.glob("*.tuning")
    path.write_bytes(path.read_bytes()[:-9])
    for _ in range(2):
        restart()
        assert tuned().explain(X).algorithm == "im2col"
    assert len(race.heats) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda content: [],
        lambda content: content | {"format": tuning.FORMAT + 1},
        lambda content: content | {"times": 3},
        lambda content: content | {"times": dict.fromkeys(content["times"], {"unknown": 1.0})},
        lambda content: content | {"times": {key: dict.fromkeys(each, 0) for key, each in content["times"].items()}},
        lambda content: content | {"times": {key: dict.fromkeys(each, "") for key, each in content["times"].items()}},
    ],
)
def test_content_in_another_format_is_ignored(race, change):
    tuned()(X)
    name = tuning._file_name(current_target())
    cache.write(name, json.dumps(change(json.loads(cache.read(name)))).encode())
    restart()
    race.order = ["direct"]
    assert tuned().explain(X).algorithm == "direct"


def test_the_process_remembers_when_the_disk_cannot(race, folder):
    folder.write_text("a file where the folder should be")
    for _ in range(2):
        assert_close(tuned()(X), reference.conv(X, WEIGHT, padding=1))
    assert len(race.heats) == 1


def test_the_oldest_entries_make_room(race, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_ENTRIES", 2)
    # Each is of another class.
    for width in (12, 40, 600):
        tuned().explain(random(1, 24, 12, width))
    restart()
    for width, heats in ((600, 3), (40, 3), (12, 4)):
        tuned().explain(random(1, 24, 12, width))
        assert len(race.heats) == heats


def test_real_timing_leaves_the_input_alone_and_prints_nothing(target, capsys):
    x = X.copy()
    assert_close(tuned()(x), reference.conv(X, WEIGHT, padding=1))
    np.testing.assert_array_equal(x, X)
    assert capsys.readouterr() == ("", "")


def test_only_the_winner_keeps_packed_weights(monkeypatch):
    blocks, allocate = [], memory.allocate_lasting

    def watched(size):
        block = allocate(size)
        blocks.append(weakref.ref(block.base))
        return block

    monkeypatch.setattr(memory, "allocate_lasting", watched)
    # Everything is really timed, but the winner is one that packs its weights into a single block.
    measure = tuning.measure
    monkeypatch.setattr(tuning, "measure", lambda *given: measure(*given) | {"im2col": 1e-9})
    layer = tuned()
    layer(X)
    gc.collect()
    assert len(blocks) > 2
    assert sum(block() is not None for block in blocks) == 1


@pytest.mark.parametrize("constant", [True, False])
def test_a_model_is_tuned(constant):
    inputs, constants = ({"x": X}, {"w": WEIGHT}) if constant else ({"x": X, "w": WEIGHT}, {})
    model = models.check([models.node("Conv", "x w")], inputs, constants, tune=True)
    assert any(step.reason.startswith("measured") for step in model.explain(*inputs.values()).steps)


def test_the_phases_of_a_transposed_convolution_are_tuned():
    stacked = StackLayer.of("ConvTranspose", "up", False, None, strides=(2, 2), data_format="NCX", weights_format="IOX")
    (y,), steps = Stack([stacked], planner.Settings(threads=1, tune=True), [WEIGHT]).executable(X).traced([X])
    assert_close(y, tw.conv_transpose(X, WEIGHT, stride=2))
    assert any(step.reason.startswith("measured") for step in steps)


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    tuned()(X)
    # The typical size of the class is timed.
    assert "Timing 24->24 on 14x14, kernel 3x3" in terminal.getvalue()
    assert "100%" in terminal.getvalue()
