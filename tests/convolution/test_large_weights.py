"""The forms that spare the cache and the memory: Winograd's weights on the fly, and `direct` in passes."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.convolution.cases import Case
from tilewright.convolution import selector, winograd_on_the_fly
from tilewright.convolution.direct import Direct
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.winograd import Winograd
from tilewright.jit import FLOAT32
from tilewright.jit.target import AVX2, AVX512
from tilewright.jit.timings import on_xeon

XEON = replace(AVX512, l2_bytes=1 << 20, timings=on_xeon(AVX512.timings))
# No other test has these sizes, so no plan of another form is found in a cache.
SMALL = Case((7, 13), (3, 3), 32, 75, batch=3, padding=1, activation="silu", data_format="NXC")


def square_layer(size, channels, stride=1):
    return Problem(FLOAT32, 1, 1, channels, channels, slide((size,) * 2, (3, 3), (stride,) * 2, None, (1, 1), (1, 1)))


@pytest.fixture
def on_the_fly(monkeypatch):
    """Makes `winograd4` take this form, and checks that a kernel was planned in it."""
    lowered, lower = [], Winograd.lower

    def force(outputs_down):
        form = partial(winograd_on_the_fly.OnTheFly, outputs_down=outputs_down)
        monkeypatch.setitem(selector.ALGORITHMS, "winograd4", form)
        monkeypatch.delitem(selector.OTHER_FORMS, "winograd4")
        selector.select.cache_clear()

    monkeypatch.setattr(Winograd, "lower", lambda self, *given: lowered.append(self.on_the_fly) or lower(self, *given))
    yield force
    selector.select.cache_clear()
    assert lowered and all(lowered)


def test_weights_on_the_fly_with_every_tail_of_patches(target, on_the_fly):
    on_the_fly(4)
    for batch in range(21, 25):
        replace(SMALL, size=(3, 9), batch=batch).check("winograd4")
    for change in ({"groups": 2}, {"dilation": (2, 3)}, {"size": (5, 7, 13), "taps": (2, 3, 3)}):
        replace(SMALL, **change).check("winograd4", threads=2)


@pytest.mark.parametrize(
    ("outputs_down", "change"),
    [
        (2, {"batch": 1}),
        (4, {"stride": 2}),
        (2, {"stride": (1, 2), "taps": (3, 5)}),
        (4, {"size": (45,), "taps": (3,)}),
        (4, {"taps": (3, 1)}),
        (2, {"dtype": "float64"}),
    ],
)
def test_weights_on_the_fly_with_other_patches(on_the_fly, outputs_down, change):
    on_the_fly(outputs_down)
    replace(SMALL, **change).check("winograd4")


def test_weights_are_transformed_on_the_fly_only_for_few_patches_and_with_enough_registers():
    small, large = square_layer(7, 512), square_layer(56, 256)
    chosen = selector.select(small, XEON).algorithm
    assert chosen.on_the_fly and chosen.weight_bytes == small.weight_bytes * 4 // 3
    assert not selector.select(large, XEON).algorithm.on_the_fly
    assert not selector.select(square_layer(14, 256), AVX2, "winograd4").algorithm.on_the_fly


def test_only_a_panel_that_crowds_the_cache_is_taken_in_depth_blocks():
    assert Direct(square_layer(14, 512, stride=2), XEON).depth_block_taps == 1
    assert Direct(square_layer(14, 64, stride=2), XEON).depth_block_taps == 0


@pytest.mark.parametrize("change", [{}, {"stride": 2, "groups": 2}, {"dilation": 2, "padding": 3}])
def test_depth_blocks_give_the_bits_of_one_sum(target, monkeypatch, change):
    case, results = replace(SMALL, size=(9, 14), activation=None, **change), []
    # Each number of threads has a plan of its own.
    for threads, taps in enumerate((0, 2, 4), 1):
        monkeypatch.setattr(Direct, "_depth_block_taps", lambda self, taps=taps: taps)
        case.check("direct", threads=threads)
        results.append(case.run(algorithm="direct", threads=threads))
    selector.select.cache_clear()
    assert all(np.array_equal(result, results[0]) for result in results)
