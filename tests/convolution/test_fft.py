"""The algorithm `fft`, against the float64 reference."""

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.reference import assert_close, random
from tilewright.convolution.algorithm import NotApplicable, Operands
from tilewright.convolution.fft import Fft
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.selector import select
from tilewright.jit import FLOAT32, current_target
from tilewright.routines.epilogue import Epilogue
from tilewright.runtime.array import Array, dense_strides
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace

CASES = {
    "many tiles": ((2, 3, 70, 45), (5, 3, 7, 6), {"padding": 3}),
    "one tile": ((1, 3, 9, 9), (5, 3, 9, 9), {}),
    "several vectors": ((1, 35, 20, 21), (19, 35, 5, 5), {"padding": [(0, 4), (3, 1)]}),
    "one tap down": ((1, 3, 5, 60), (5, 3, 1, 9), {"padding": [2, 4]}),
    "one tap across": ((1, 3, 60, 5), (5, 3, 9, 1), {}),
    "padding wider than the kernel": ((1, 3, 4, 3), (5, 3, 3, 2), {"padding": [(9, 0), (5, 7)]}),
    "dilation": ((1, 3, 41, 30), (5, 3, 4, 5), {"dilation": (3, 2), "padding": 2}),
    "dilation beyond the output": ((1, 3, 20, 20), (5, 3, 3, 3), {"dilation": 9}),
    "stride": ((1, 3, 50, 43), (5, 3, 7, 3), {"stride": (2, 5), "padding": 3}),
    "stride and dilation": ((1, 3, 61, 70), (5, 3, 4, 3), {"stride": (2, 4), "dilation": (3, 6)}),
    "groups": ((2, 9, 20, 20), (15, 3, 5, 5), {"groups": 3}),
    "channel multiplier": ((1, 3, 20, 20), (6, 1, 5, 5), {"groups": 3}),
    "depthwise": ((2, 19, 40, 33), (19, 1, 9, 7), {"groups": 19, "padding": 4}),
    "one channel": ((1, 1, 40, 33), (1, 1, 9, 7), {}),
    "1-D": ((2, 3, 700), (5, 3, 65), {"padding": 20}),
    "3-D": ((1, 3, 14, 11, 19), (5, 3, 5, 3, 4), {"padding": 1, "stride": (1, 2, 1)}),
}


@pytest.fixture(autouse=True)
def plain_form(take_form):
    """The form for few channels has tests of its own."""
    take_form("fft", "")


def problem_of(size, taps, channels=16, batch=1, **options):
    return Problem(FLOAT32, batch, 1, channels, channels, slide(size, taps, **options))


def plan_of(problem, weight, optimistic=True):
    """A plan from a channels-last input to a channels-last output. `weight` is [*taps, channel, out channel]."""
    planner = Planner(Settings(threads=1), optimistic=optimistic)
    x = planner.port((problem.batch, *problem.window.size, problem.channels), FLOAT32)
    out = planner.port((problem.batch, *problem.window.out_size, problem.out_channels), FLOAT32)
    operands = Operands(x, Array.of(weight[None]), out, Epilogue(), 0, dense_strides(out.shape[:-1]))
    Fft(problem, planner.target).lower(planner, operands)
    return planner.finish()


@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(target, case):
    shape, weight_shape, options = CASES[case]
    x, weight, bias = random(*shape), random(*weight_shape), random(weight_shape[0])
    result = tw.Conv(weight, bias, algorithm="fft", **options)(x)
    assert_close(result, reference.conv(x, weight, bias, **options))


def test_whole_vectors_with_an_activation(target):
    x, weight, bias = random(1, 32, 30, 30), random(16, 32, 7, 7), random(16)
    result = tw.Conv(weight, bias, activation="relu", algorithm="fft")(x)
    assert_close(result, np.maximum(reference.conv(x, weight, bias), 0))


@pytest.mark.parametrize("case", ["many tiles", "depthwise"])
def test_float64_is_computed_in_float64(case):
    shape, weight_shape, options = CASES[case]
    x, weight = random(*shape, dtype=np.float64), random(*weight_shape, dtype=np.float64)
    assert_close(tw.conv(x, weight, algorithm="fft", **options), reference.conv(x, weight, **options), 1e-13)


def test_weights_may_change_between_runs():
    x = random(1, 3, 30, 30)
    for seed in range(2):
        weight = random(5, 3, 7, 7, seed=seed)
        assert_close(tw.conv(x, weight, algorithm="fft"), reference.conv(x, weight))


def test_one_layer_serves_every_size():
    weight = random(5, 3, 6)
    layer = tw.Conv(weight, padding=3, algorithm="fft")
    for length in range(1, 70):
        x = random(1, 3, length)
        assert_close(layer(x), reference.conv(x, weight, padding=3))
    assert layer(random(0, 3, 9)).shape == (0, 5, 10)


def test_negative_padding_crops():
    x, weight = random(1, 30, 25, 3), random(5, 4, 3, 3)
    problem = problem_of((30, 25), (5, 4), 3, pads_begin=(-2, 1), pads_end=(-3, -1))
    out = np.full((1, *problem.window.out_size, 3), np.nan, np.float32)
    plan_of(problem, weight).run([x, out], Workspace())
    cropped = x[:, 2:-3, :-1].transpose(0, 3, 1, 2)
    expected = reference.conv(cropped, weight.transpose(3, 2, 0, 1), padding=[0, (1, 0)])
    assert_close(out.transpose(0, 3, 1, 2), expected)


def test_writes_the_phases_of_a_transposed_convolution():
    x, weight = random(1, 3, 40), random(3, 5, 12)
    spaced = np.zeros((1, 3, 79))
    spaced[..., ::2] = x
    expected = reference.conv(spaced, weight.transpose(1, 0, 2)[..., ::-1], padding=11 - 4)
    assert_close(tw.conv_transpose(x, weight, stride=2, padding=4, algorithm="fft"), expected)


@pytest.mark.parametrize("case", ["many tiles", "several vectors", "groups", "depthwise"])
def test_bits_do_not_depend_on_threads(case):
    shape, weight_shape, options = CASES[case]
    x, weight = random(*shape), random(*weight_shape)
    one, *others = (tw.conv(x, weight, algorithm="fft", threads=threads, **options) for threads in (1, 2, 7))
    assert all(np.array_equal(one, other) for other in others)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_tile_whose_sums_are_not_finite_is_redone(value):
    x, weight, out = random(1, 40, 40, 3), random(5, 5, 3, 3), np.empty((1, 36, 36, 3), np.float32)
    x[0, 20:22, 20:22] = value
    problem = problem_of((40, 40), (5, 5), 3)
    plan_of(problem, weight).run([x, out], Workspace())
    expected = np.moveaxis(reference.conv(np.moveaxis(x, -1, 1), weight.transpose(3, 2, 0, 1)), 1, -1)
    holds_it = np.zeros(out.shape, bool)
    holds_it[0, 16:22, 16:22] = True
    assert_close(out[~holds_it], expected[~holds_it])
    assert not (np.abs(out[holds_it]) < 1e30).any()
    assert not np.isfinite(out).all()


def test_auto_takes_it_for_a_large_kernel_and_keeps_nan_in_its_window():
    assert select(problem_of((64, 64), (15, 15)), current_target()).name == "fft"
    x, weight = random(1, 16, 64, 64), random(16, 16, 15, 15)
    assert_close(tw.conv(x, weight), reference.conv(x, weight))
    x[0, 0, 30, 30] = np.nan
    assert np.isnan(tw.conv(x, weight)).sum() == 16 * 15 * 15


def test_auto_leaves_it_for_a_small_kernel():
    assert select(problem_of((56, 56), (3, 3), 64), current_target()).name != "fft"


def test_scratch_does_not_grow_with_batch_or_height():
    weight = random(15, 15, 16, 16)
    sizes = [(1, 2048), (8, 2048), (1, 65536)]
    plans = [plan_of(problem_of((height, 256), (15, 15), batch=batch), weight) for batch, height in sizes]
    assert len({plan.scratch_bytes for plan in plans}) == 1
    # The arena holds only the two numbers by which each task's error is judged.
    assert all(plan.arena_bytes < 8 * plan.template.words[plan.template.calls[0, 1]] + 128 for plan in plans)


def test_refuses_what_makes_no_sense():
    with pytest.raises(tw.UnsupportedError, match="one tap"):
        tw.conv(random(1, 3, 8, 8), random(5, 3, 1, 1), algorithm="fft")
    with pytest.raises(NotApplicable, match="MiB of spectra"):
        Fft(problem_of((256, 256), (100, 100), 1024), current_target())
