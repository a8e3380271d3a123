"""The algorithm `pruned` gives the dense result."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.convolution.pruned.weights import pruned
from tests.reference import assert_close, random
from tilewright import sparse
from tilewright.convolution.geometry import slide
from tilewright.convolution.problem import Problem
from tilewright.convolution.pruned.algorithm import Pruned
from tilewright.convolution.pruned.weights import sparsity_of
from tilewright.jit.target import AVX512, NEON, current_target
from tilewright.layers.stack import Stack, StackLayer
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Settings


def check(x, weight, **window):
    bias = random(len(weight), dtype=x.dtype)
    result = tw.conv(x, weight, bias, algorithm="pruned", **window)
    assert_close(result, reference.conv(x, weight, bias, **window), 2e-5 if x.dtype == np.float32 else 1e-13)


def test_every_share_of_zeros(target):
    for zeros in (0, 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.99, 1):
        check(random(1, 150, 8, 8), pruned(139, 150, 3, 3, zeros=zeros), padding=1)


def test_every_tail_of_channels(target):
    for channels in range(1, 35):
        check(random(1, channels, 8, 8), pruned(35 - channels, channels, 3, 3, zeros=0.6), padding=1)


def test_every_tail_of_pixels(target):
    weight = pruned(19, 30, 1)
    layer = tw.Conv(weight, algorithm="pruned")
    # So many strips come first that the widest is chosen for nearly every size.
    for pixels in range(6400, 6465):
        x = random(1, 30, pixels)
        assert_close(layer(x), reference.conv(x, weight))


def test_every_width_of_strip():
    for pixels in range(1, 66, 4):
        check(random(1, 30, pixels), pruned(19, 30, 1))


def test_empty_filters_and_empty_blocks(target):
    weight = pruned(139, 300, 3, 3, zeros=0.7)
    weight[::3] = weight[64:] = weight[:, :, 0] = weight[:, 100:250] = 0
    check(random(1, 300, 8, 8), weight, padding=1)


@pytest.mark.parametrize(
    ("x", "weight", "window"),
    [
        ((2, 9, 16, 16), (11, 9, 1, 1), {"stride": 2}),
        ((1, 9, 17, 16), (11, 9, 7, 5), {"stride": 2, "padding": [(3, 2), (0, 4)]}),
        ((1, 9, 8, 8), (11, 9, 3, 3), {"dilation": 3, "padding": 3}),
        ((1, 9, 2, 2), (11, 9, 1, 1), {"padding": 3}),
        ((1, 18, 8, 8), (33, 6, 3, 3), {"groups": 3, "padding": 1}),
        ((1, 6, 8, 8), (6, 1, 3, 3), {"groups": 6, "padding": 1}),
        ((1, 5, 4, 4, 4), (11, 5, 3, 3, 3), {"padding": 1}),
        ((0, 5, 8, 8), (11, 5, 3, 3), {}),
    ],
)
def test_windows(target, x, weight, window):
    check(random(*x), pruned(*weight, zeros=0.7), **window)


def test_float64(target):
    check(random(1, 131, 8, 8, dtype=np.float64), pruned(21, 131, 3, 3, dtype=np.float64), padding=1)


@pytest.mark.parametrize("block", [1, 2, 4])
def test_blocks_of_output_channels_share_their_loads(target, block):
    weight = pruned(138, 120, 3, 3, zeros=0.8, block=block)
    sparsity = sparsity_of(Array.of(weight.transpose(2, 3, 1, 0)[None]))
    problem = Problem(weight.dtype, 1, 1, 120, 138, slide((8, 8), (3, 3)), sparsity=sparsity)
    height = Pruned(problem, target).cut.height
    assert height == 1 if block == 1 else 1 < height <= block or target.timings.multiply_adds == 1
    check(random(1, 120, 8, 8), weight, padding=1)


def test_transposed_convolution():
    x, weight = random(1, 20, 8, 8), pruned(20, 11, 3, 3, zeros=0.7)
    expected = tw.conv_transpose(x.astype(np.float64), weight.astype(np.float64), stride=2, algorithm="direct")
    assert_close(tw.conv_transpose(x, weight, stride=2, algorithm="pruned"), expected)


def test_bits_do_not_depend_on_the_threads():
    x, weight = random(1, 200, 8, 8), pruned(651, 200, 3, 3)
    first, *others = (tw.conv(x, weight, padding=1, algorithm="pruned", threads=threads) for threads in (1, 2, 5))
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_nan_reaches_only_the_outputs_that_weigh_it():
    x, weight = random(1, 30, 64), pruned(19, 30, 1, zeros=0.7)
    x[0, 4, 9] = np.nan
    expected = np.zeros((1, 19, 64), bool)
    expected[0, :, 9] = weight[:, 4, 0] != 0
    np.testing.assert_array_equal(np.isnan(tw.conv(x, weight, algorithm="pruned")), expected)
    assert np.isnan(tw.Conv(weight, exact=True)(x)[0, :, 9]).all()


def test_exact_rules_it_out():
    with pytest.raises(tw.UnsupportedError, match="exact=True rules it out"):
        tw.conv(random(1, 8, 8), pruned(8, 8, 1), algorithm="pruned", exact=True)


@pytest.mark.parametrize(
    ("taps", "zeros", "is_pruned"), [(1, 0, False), (1, 0.1, False), (1, 0.7, True), (3, 0.5, False), (3, 0.95, True)]
)
def test_the_selector_weighs_it_against_the_dense_algorithms(taps, zeros, is_pruned):
    layer = tw.Conv(pruned(128, 128, taps, taps, zeros=zeros), padding=taps // 2)
    assert (layer.explain(random(1, 128, 28, 28)).algorithm == "pruned") == is_pruned


@pytest.mark.parametrize("zeros", [0.01, 0.8])
def test_the_selector_leaves_an_image_of_three_channels_to_the_dense_algorithms(zeros):
    layer = tw.Conv(pruned(8, 3, 3, 3, zeros=zeros), padding=1)
    assert layer.explain(random(1, 3, 128, 128)).algorithm != "pruned"


def test_tuning_times_it_on_weights_like_the_layers():
    x, weight = random(1, 30, 64), pruned(19, 30, 1)
    layer = tw.Conv(weight, tune=True)
    (candidate,) = [each for each in layer.explain(x, measure=True).candidates if each.name == "pruned"]
    assert candidate.measured_seconds > 0
    assert_close(layer(x), reference.conv(x, weight))


@pytest.mark.parametrize("form", ["coo", "csr", "scipy", "torch"])
def test_a_layer_takes_sparse_weights(form):
    x, weight = random(1, 64, 256), pruned(67, 64, 1)
    given = sparse.from_dense(weight, "csr" if form == "csr" else "coo")
    if form in ("scipy", "torch"):
        pytest.importorskip(form)
        given = getattr(given, f"to_{form}")()
    layer = tw.Conv(given)
    assert layer.explain(x).algorithm == "pruned"
    assert_close(layer(x), reference.conv(x, weight))


def test_the_functions_take_sparse_weights():
    x, weight, depthwise = random(1, 8, 12), pruned(8, 8, 1, zeros=0.5), pruned(8, 1, 3, zeros=0.5)
    given = sparse.from_dense(weight)
    assert_close(tw.conv(x, given, algorithm="pruned"), reference.conv(x, weight))
    assert_close(tw.conv_transpose(x, given), reference.conv(x, weight.swapaxes(0, 1)))
    expected = reference.conv(reference.conv(x, depthwise, groups=8), weight)
    assert_close(tw.separable_conv(x, sparse.from_dense(depthwise), given), expected)


def test_sparse_weights_of_a_vast_shape_are_refused():
    with pytest.raises(tw.UnsupportedError, match=r"shape \(1000000, 1000000, 1\) are too large"):
        tw.Conv(sparse.coo([[0], [0], [0]], np.ones(1, np.float32), (10**6, 10**6, 1)))


@pytest.mark.parametrize("model", [AVX512, NEON], ids=lambda model: model.name)
@pytest.mark.parametrize("block", [1, 4])
def test_the_vectors_and_registers_of_other_cpus(model, block):
    """LLVM splits or joins their vectors into this CPU's."""
    host = current_target()
    target = replace(model, instructions=host.instructions, checked=True)
    x, weight = random(1, 50, 9, 9), pruned(37, 50, 3, 3, zeros=0.8, block=block)
    attributes = {"pads_begin": (1, 1), "pads_end": (1, 1), "data_format": "NCX", "weights_format": "OIX"}
    stacked = StackLayer.of("Convolution", "conv", False, None, algorithm="pruned", **attributes)
    assert_close(Stack([stacked], Settings(1, target=target), [weight]).run([x]), reference.conv(x, weight, padding=1))
