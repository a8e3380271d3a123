"""The loop that skips zero inputs gives the bits of the dense loop, on any data."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.models import load, node, steps
from tests.reference import assert_close, conv, random
from tilewright.convolution import band_choice
from tilewright.convolution.algorithm import Operands
from tilewright.convolution.direct import Direct
from tilewright.convolution.geometry import slide
from tilewright.convolution.pointwise import Pointwise
from tilewright.convolution.problem import Problem
from tilewright.jit import FLOAT32
from tilewright.kernels.products.skipping import Rates
from tilewright.routines import tiling
from tilewright.routines.epilogue import Epilogue
from tilewright.routines.skipping import Skipping
from tilewright.runtime.array import dense_strides
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace

# A NaN with a payload of its own shows which of two NaNs a sum has kept.
OTHER_NAN = np.uint32(0xFFC01234).view(np.float32)
ODDITIES = [np.nan, OTHER_NAN, np.inf, -np.inf, -0.0, 1e-41, -1e-41, 3e38, -3e38]


class Layer(NamedTuple):
    """x is [1, height, width, channel], and the weights are [group, tap, tap, channel, column]."""

    x: np.ndarray
    weights: np.ndarray
    stride: int = 1
    threads: int = 1
    may_flush: bool = True

    def run(self, target):
        """The result, and the share of the products that were skipped. The weights arrive with the call."""
        groups, *taps, channels, columns = self.weights.shape
        padding = (taps[0] // 2,) * 2
        window = slide(self.x.shape[1:3], tuple(taps), (self.stride,) * 2, None, padding, padding)
        problem = Problem(FLOAT32, 1, groups, channels, columns, window)
        arrays = [self.x, self.weights, np.full((1, *window.out_size, groups * columns), 7, np.float32)]
        planner = Planner(Settings(self.threads, target=target), reports=True)
        step = planner.begin("layer", may_flush=self.may_flush)
        x, weights, out = (planner.port(array.shape, FLOAT32) for array in arrays)
        algorithm = Pointwise if taps[0] == 1 else Direct
        operands = Operands(x, weights, out, Epilogue(), 0, dense_strides(out.shape[:-1]))
        algorithm(problem, target).lower(planner, operands)
        planner.finish().run(arrays, Workspace())
        return arrays[2], 0 if step.tally is None else 2 * step.tally[0] / problem.flops

    def check(self, target):
        """Assert that both loops give the same bits, and return the share skipped."""
        with mock.patch.object(tiling, "plan_skipping", return_value=None):
            expected, none_skipped = self.run(target)
        result, skipped = self.run(target)
        assert none_skipped == 0
        np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32))
        return skipped


def with_zeros(share, *shape, seed=0, run=1):
    """Numbers of both signs, with zeros of both signs. `run` neighbouring pixels have theirs in the same channels."""
    *pixels, channels = shape
    count = int(np.prod(pixels))
    is_kept = np.random.default_rng(seed).random((count, channels)) >= share
    return random(*shape, seed=seed) * np.repeat(is_kept, run, axis=0)[:count].reshape(shape)


@st.composite
def layers(draw):
    seed = draw(st.integers(0, 1000))
    taps = draw(st.sampled_from([1, 1, 3]))
    groups = draw(st.sampled_from([1, 1, 2]))
    channels = draw(st.sampled_from([47, 64, 65, 130, 1100] if taps == 1 else [47, 64, 130]))
    columns = draw(st.sampled_from([61, 125, 317]))
    size = (draw(st.integers(16, 19)), draw(st.integers(15, 18)))
    share = draw(st.sampled_from([0.3, 0.6, 0.8, 0.95, 1]))
    x = with_zeros(share, 1, *size, groups * channels, seed=seed, run=draw(st.sampled_from([1, 12])))
    weights = random(groups, taps, taps, channels, columns, seed=seed)
    if draw(st.booleans()):
        # These columns' sums underflow, to zeros of either sign.
        x *= np.float32(1e-10)
        weights[..., draw(st.integers(0, columns - 1)) :: 97] *= np.float32(1e-37)
    for array in (x, weights):
        for value in draw(st.lists(st.sampled_from(ODDITIES), max_size=3 if array is x else 1)):
            array.flat[draw(st.integers(0, array.size - 1))] = value
    return Layer(x, weights, draw(st.sampled_from([1, 2])), draw(st.sampled_from([1, 2])), draw(st.booleans()))


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(layers())
def test_both_loops_give_equal_bits(target, layer):
    layer.check(target)


@pytest.mark.parametrize(("taps", "channels"), [(1, 130), (1, 1100), (3, 130)])
@pytest.mark.parametrize("run", [1, 12])
def test_most_zeros_are_skipped(target, taps, channels, run):
    layer = Layer(with_zeros(0.8, 1, 16, 15, channels, run=run), random(1, taps, taps, channels, 125))
    assert 0.55 < layer.check(target) < 0.85
    expected = conv(layer.x.transpose(0, 3, 1, 2), layer.weights[0].transpose(3, 2, 0, 1), padding=taps // 2)
    assert_close(layer.run(target)[0].transpose(0, 3, 1, 2), expected)


def test_a_direct_layer_in_depth_blocks_skips_them_all_at_once(target):
    small_l2 = replace(target, l2_bytes=64 << 10)
    layer = Layer(with_zeros(0.8, 1, 16, 15, 130), random(1, 3, 3, 130, 125))
    assert layer.check(small_l2) > 0.55
    layer.x[0, 7, 7, 7] = np.nan
    layer.check(small_l2)


def test_each_block_takes_its_own_loop(target):
    x = random(1, 64, 16, 130)
    layer = Layer(x, random(1, 1, 1, 130, 125))
    assert layer.check(target) == 0
    x[0, 32:] = 0
    assert 0.4 < layer.check(target) < 0.52


@pytest.mark.parametrize("weight", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_reaches_every_row_through_a_channel_of_zeros(target, weight):
    layer = Layer(with_zeros(0.8, 1, 16, 15, 130), random(1, 1, 1, 130, 125))
    layer.x[..., 70] = 0
    layer.weights[..., 70, 5] = weight
    result, _ = layer.run(target)
    assert np.isnan(result[..., 5]).all() and np.isnan(result).sum() == 16 * 15


@pytest.mark.parametrize("may_flush", [False, True])
def test_a_sum_that_underflows_has_the_sign_that_the_skipped_products_give_it(target, may_flush):
    x = np.zeros((1, 16, 15, 130), np.float32)
    # The first row skips nothing, and so shows nothing.
    x[0, 1:, :, 3] = 1e-30
    weights = np.ones((1, 1, 1, 130, 125), np.float32)
    weights[..., 3, :] = -1e-30
    result, _ = Layer(x, weights, may_flush=may_flush).run(target)
    assert not result.view(np.uint32).any()


def run_with_tile(number, nodes, inputs, constants, threads):
    """The model and its result, if every block takes the skipping tile of this number, or with None the dense tile."""
    arguments = Skipping.arguments

    def rigged(self, *given):
        chosen = None if number is None else number % len(self.tiles)
        rates = {f"rates{each}": Rates(1 if each == chosen else -1, 0, 0, 0) for each in range(len(self.tiles))}
        return arguments(self, *given) | rates

    with mock.patch.object(Skipping, "arguments", autospec=True, side_effect=rigged) as planned:
        model = load(nodes, inputs, constants, threads=threads)
        result = model(*inputs.values())
    assert planned.called
    return model, result


def check_model(nodes, inputs, constants):
    """Assert that each tile gives the dense tile's bits, also on other counts of threads. Returns the dense model."""
    model, expected = run_with_tile(None, nodes, inputs, constants, threads=1)
    assert np.isnan(expected).any() and np.isfinite(expected).mean() > 0.9
    for number, threads in [(0, 1), (1, 3)]:
        _, result = run_with_tile(number, nodes, inputs, constants, threads)
        np.testing.assert_array_equal(result.view(np.uint32), expected.view(np.uint32))
    return model


def check_band(form):
    """A band of `p` pointwise and `d` depthwise layers, in which a NaN hands the rest of a block to the dense tile."""
    nodes, constants = [], {"bias": -np.zeros(125, np.float32)}
    for number, letter in enumerate(form):
        constants[f"w{number}"] = random(125, 125, 1, 1) if letter == "p" else random(125, 1, 3, 3)
        attributes = {} if letter == "p" else {"group": 125, "pads": [1] * 4}
        nodes.append(node("Conv", f"t{number} w{number} bias", f"sums{number}", **attributes))
        nodes.append(node("Relu", f"sums{number}", f"t{number + 1}"))
    nodes[-1] = node("Identity", f"sums{len(form) - 1}")
    inputs = {"t0": with_zeros(0.7, 2, 125, 7, 19)}
    inputs["t0"][0, 3, 4, 5] = np.nan
    with mock.patch.object(band_choice, "saved_cycles", len):
        model = check_model(nodes, inputs, constants)
        assert len(steps(model, *inputs.values())) == 1


@pytest.mark.parametrize("form", ["pp", "dp", "pdp"])
def test_bands_give_equal_bits(form):
    check_band(form)


@pytest.mark.parametrize("depth", [130, 4200])
def test_a_result_in_the_place_of_its_residual_is_written_once(target, depth):
    # The rows lie far apart, as in a slice of a wider matrix.
    x = with_zeros(0.7, 53, 5 * depth)[:, :depth]
    x[31, -5] = np.nan
    nodes = [node("Softmax", "other", "residual"), node("MatMul", "x w", "sums"), node("Add", "sums residual")]
    check_model(nodes, {"x": x, "other": random(53, 253)}, {"w": random(depth, 253)})
