"""Seeded problems that vary all the parameters at once. Each costs a compile or two, so there are few.

For a longer search, set `TILEWRIGHT_TEST_EXAMPLES`.
"""

import os
from dataclasses import replace

import numpy as np
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.convolution import cases
from tests.convolution.cases import ACTIVATIONS, GENERAL, Case, as_data, as_weights, tolerance
from tests.reference import assert_close, conv

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("TILEWRIGHT_TEST_EXAMPLES", 10)),
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)


@st.composite
def problems(draw, taps=range(1, 6), strides=(1, 1, 2, 3), channels=(1, 2, 3, 8, 17), groups=(1, 1, 2, 5)):
    # Hypothesis begins with many near copies of its simplest example, which would use up a short run.
    pick = draw(st.randoms(use_true_random=True)).choice
    rank = pick([1, 2, 2, 3])

    def each(choices):
        return tuple(pick(choices) for _ in range(rank))

    kernel, dilation, pads = each(taps), each([1, 1, 2, 3]), tuple(zip(each([0, 0, 1, 2, 6]), each([0, 0, 1, 3, 6])))
    padding = pick([pads, pads, "same", "same_lower", "valid"])
    spans = (np.array(kernel) - 1) * dilation + 1
    least = spans - np.sum(pads, axis=1) if padding == pads else spans if padding == "valid" else np.ones(rank, int)
    return Case(
        size=tuple((np.maximum(least, 1) + each(range(30 // rank))).tolist()),
        taps=kernel,
        channels=pick(channels),
        out_channels=pick([1, 2, 3, 8, 17, 32]),
        groups=pick(groups),
        batch=pick([1, 2, 3]),
        stride=each(strides),
        dilation=dilation,
        padding=padding,
        activation=pick([None, None, *ACTIVATIONS]),
        has_bias=pick([True, False]),
        dtype=pick(["float32", "float32", "float64", "float16", "bfloat16"]),
        data_format=pick(["NCX", "NXC"]),
        weights_format=pick(["OIX", "XIO"]),
    )


@seeded
@given(problems())
def test_auto_direct_and_im2col_run_any_problem(case):
    case.check("auto", *GENERAL)


@seeded
@given(problems(taps=[1]))
def test_pointwise_runs_any_problem_of_one_tap(case):
    case.check("pointwise")


@seeded
@given(problems(taps=[1, 2, 3, 5, 7, 8], channels=[1, 1, 1, 2, 4], groups=[2, 3, 16, 19]))
def test_depthwise_runs_any_problem_of_small_groups(case):
    case.check("depthwise")


@seeded
@given(problems(taps=[2, 3, 3, 4, 5], strides=[1]))
def test_winograd_runs_any_problem_of_stride_one(case):
    case.check("winograd")


@seeded
@given(problems(strides=[1, 2, 2, 3, 4]), st.randoms(use_true_random=True))
def test_conv_transpose_runs_any_problem(case, random):
    case = replace(case, size=tuple(min(n, 7) for n in case.size), activation=None, has_bias=False)
    x, weight, _ = case.arrays()
    weight = weight.reshape(-1, case.out_channels, *case.taps)
    extra = [random.randrange(max(pair)) for pair in zip(case.stride, case.dilation)]
    whole = (np.array(case.size) - 1) * case.stride + (np.array(case.taps) - 1) * case.dilation + 1
    padding = [(random.randint(0, (n - 1) // 2), random.randint(0, (n - 1) // 2)) for n in whole.tolist()]
    options = {
        "stride": case.stride,
        "dilation": case.dilation,
        "groups": case.groups,
        "padding": padding,
        "output_padding": extra,
    }
    expected = as_data(cases.conv_transpose(x, weight, **options), case.data_format)
    formats = {"data_format": case.data_format, "weights_format": {"OIX": "IOX", "XIO": "XOI"}[case.weights_format]}
    result = tw.conv_transpose(
        as_data(x, case.data_format), as_weights(weight, case.weights_format), **options, **formats
    )
    assert result.dtype == x.dtype
    assert_close(result, expected, tolerance(dtype=case.dtype))


@seeded
@given(problems(channels=[1], groups=[1, 3, 16, 19]), st.sampled_from([24, 7, 1]))
def test_separable_conv_runs_any_problem(case, out_channels):
    case = replace(case, out_channels=min(case.out_channels, 3))
    (x, depthwise, depthwise_bias), options = case.arrays(), case.keywords()
    second = replace(case, taps=(1,) * len(case.size), groups=1, channels=len(depthwise), out_channels=out_channels)
    _, pointwise, bias = second.arrays()
    expected = conv(cases.activate(case.activation, case.sums()), pointwise, bias)
    options |= {"depthwise_bias": depthwise_bias, "depthwise_activation": options.pop("activation")}
    del options["groups"]
    weights = (as_weights(each, case.weights_format) for each in (depthwise, pointwise))
    result = tw.separable_conv(as_data(x, case.data_format), *weights, bias, **options)
    assert result.dtype == x.dtype
    assert_close(result, as_data(expected, case.data_format), tolerance(dtype=case.dtype))
