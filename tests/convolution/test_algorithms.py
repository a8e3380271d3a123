"""Each algorithm on each target, with every size of tail. A test's sizes share kernels, because compiles are slow."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests import reference
from tests.convolution.cases import ACTIVATIONS, FOR_3X3, GENERAL, WINOGRAD, Case, activate, tolerance
from tilewright.convolution.depthwise import Depthwise

# Ragged on both sides for every width of vector, and with enough pixels to get the tallest register tile.
RAGGED = Case((9, 10), (3, 3), 19, 29, batch=2, padding=1, data_format="NXC")


@pytest.mark.parametrize("algorithm", [*GENERAL, "pointwise", *WINOGRAD])
def test_every_tail_of_pixels_and_of_channels(target, algorithm):
    case = replace(RAGGED, taps=(1, 1), padding=0) if algorithm == "pointwise" else RAGGED
    lanes = target.lanes(np.dtype(np.float32))
    for n in range(1, lanes + 2):
        replace(case, size=(2, 3), batch=120, channels=n, out_channels=31 - n % (lanes - 1)).check(algorithm)
    for n in range(1, 9):
        replace(case, size=(n, 9 - n), batch=200 + n, channels=3).check(algorithm)


@pytest.mark.parametrize("algorithm", GENERAL)
def test_any_window_and_groups(target, algorithm):
    for change in (
        {"stride": (2, 3), "size": (19, 28)},
        {"dilation": (3, 2), "padding": ((0, 5), (4, 1))},
        {"padding": 5},
        {"groups": 3},
        {"taps": (11, 12), "padding": "same", "channels": 2},
        {"taps": (1, 1), "stride": 2, "size": (19, 20)},
    ):
        replace(RAGGED, **change).check(algorithm)


def test_pointwise_with_stride_padding_or_groups(target):
    for change in ({"stride": (2, 3), "size": (19, 28)}, {"padding": ((0, 2), (1, 0))}, {"groups": 3}):
        replace(RAGGED, **{"taps": (1, 1), "padding": 0, **change}).check("pointwise")


@pytest.mark.parametrize("algorithm", WINOGRAD)
def test_winograd_with_dilation_groups_wide_padding_and_depth(target, algorithm):
    case = replace(RAGGED, size=(7, 8), batch=120)
    for change in (
        {"dilation": (2, 3)},
        {"groups": 2},
        {"padding": ((0, 9), (4, 0))},
        {"size": (5, 7, 8), "taps": (2, 3, 3), "stride": (2, 1, 1), "dilation": (3, 1, 1)},
    ):
        # Fewer channels than one vector take a path of their own.
        for channels in (3, 17):
            replace(case, channels=channels, **change).check(algorithm)


@pytest.mark.parametrize(
    ("algorithm", "taps", "stride"),
    [
        ("winograd2", (3,), 1),
        ("winograd4", (3,), 1),
        ("winograd6", (3,), 1),
        ("winograd2", (5,), 1),
        ("winograd2", (5, 5), 1),
        ("winograd4", (5, 5), 1),
        ("winograd2", (1, 7), 1),
        ("winograd2", (7, 1), 1),
        ("winograd4", (2, 4), 1),
        ("winograd4", (9, 3), (3, 1)),
        ("winograd4", (3, 3), 2),
        ("winograd4", (7, 7), 2),
        ("winograd2", (4, 5), (1, 2)),
        ("winograd2", (1, 3), 2),
        ("winograd6", (5,), 2),
    ],
)
def test_winograd_of_other_sizes(algorithm, taps, stride):
    replace(RAGGED, size=(41, 43)[: len(taps)], batch=5, taps=taps, stride=stride, padding=2).check(algorithm)


def test_depthwise_with_every_tail_of_pixels_and_of_channels(target):
    for count in range(1, 18):
        Case((3, count), (3, 3), 1, 1, groups=count + 1, batch=2, padding=1, data_format="NXC").check("depthwise")


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_by_columns_with_every_tail_of_lines_and_any_padding(target, stride):
    case = Case((), (3, 3), 1, 1, groups=19, batch=2, stride=stride, data_format="NXC")
    for size in [(7, 1), (9, 2), (11, 7), (13, 131)]:
        for padding in [1, ((0, 1), (0, 2)), ((5, 4), (4, 3))]:
            replace(case, size=size, padding=padding).check("depthwise", threads=3)


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_by_columns_has_the_bits_of_the_general_tile(stride, take_form, monkeypatch):
    case = Case((11, 9), (3, 3), 1, 1, groups=19, stride=stride, padding=1, data_format="NXC")
    take_form("depthwise", "")
    by_columns = case.run(algorithm="depthwise")
    monkeypatch.setattr(Depthwise, "suits_columns", lambda _: False)
    take_form("depthwise", "")
    np.testing.assert_array_equal(case.run(algorithm="depthwise"), by_columns)


@pytest.mark.parametrize(
    "change",
    [
        {"out_channels": 3, "stride": 2},
        {"out_channels": 21, "dilation": (3, 2), "padding": ((0, 7), (6, 1))},
        {"channels": 4, "out_channels": 4, "taps": (3, 2)},
        {"channels": 3, "out_channels": 2, "size": (30,), "taps": (16,)},
    ],
    ids=["multiplier", "wide multiplier", "groups of four", "narrowing groups and a long kernel"],
)
def test_depthwise_with_multipliers_and_small_groups(target, change):
    replace(Case((7, 19), (3, 3), 1, 1, groups=7, batch=2, padding=1, data_format="NXC"), **change).check("depthwise")


def test_dot_with_every_tail_of_pixels_and_of_channels(target):
    for count in range(1, 18):
        Case((3, count), (3, 3), 2 * count - 1, 1 + count % 8, batch=2, padding=1, data_format="NXC").check("dot")


@pytest.mark.parametrize(
    "change",
    [
        {"groups": 3, "stride": 2, "activation": "sigmoid"},
        {"dilation": (3, 2), "padding": ((0, 7), (6, 1)), "dtype": "float64"},
        {"size": (30,), "taps": (16,), "channels": 32},
        {"size": (4, 5, 6), "taps": (1, 1, 1), "padding": 0, "activation": "gelu"},
    ],
)
def test_dot_with_any_window_and_groups(change):
    replace(Case((7, 19), (3, 3), 21, 2, batch=2, padding=1), **change).check("dot")


@pytest.mark.parametrize("channels", [15, 16, 17, 33])
def test_every_height_and_width_up_to_26(channels):
    # NCX layers may run on planes, and so by other kernels.
    data_format = "NCX" if channels == 15 else "NXC"
    for n in range(1, 27):
        for size in ((n, n), (n, 27 - n)):
            Case(size, (3, 3), channels, channels, padding=1, data_format=data_format).check("auto", *FOR_3X3)
            Case(size, (3, 3), 1, 1, groups=channels, padding=1, data_format=data_format).check("depthwise")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_activation_is_as_torch_defines_it(activation, dtype):
    x = np.append(np.linspace(-8, 8, 257), np.nan).astype(dtype).reshape(1, 1, -1)
    result = tw.conv(x, np.ones((1, 1, 1), dtype), activation=activation)
    reference.assert_close(result, activate(activation, x), tolerance(dtype=dtype))


@pytest.mark.parametrize("algorithm", [*GENERAL, "pointwise", "depthwise", "winograd4"])
def test_every_algorithm_applies_the_activation_and_computes_in_float64(algorithm):
    change = {"pointwise": {"taps": (1, 1), "padding": 0}, "depthwise": {"groups": 5, "channels": 1}}.get(algorithm, {})
    replace(RAGGED, activation="hardswish", dtype="float64", **change).check(algorithm)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([1, 2, 3, 4, 5, 6], {"dilation": 2, "padding": "same"}, [310, 420, 531, 642, 53, 64]),
        ([1, 2, 3, 4], {"stride": 2, "padding": "same"}, [321, 43]),
        ([1, 2, 3, 4], {"stride": 2, "padding": "same_lower"}, [210, 432]),
    ],
)
def test_same_padding_puts_the_odd_zero_at_the_right_end(x, options, expected):
    assert tw.conv(np.float32([[x]]), np.float32([[[1, 10, 100]]]), **options).tolist() == [[expected]]


@pytest.mark.parametrize("algorithm", ["auto", *GENERAL, "pointwise", "depthwise"])
def test_a_window_that_sees_only_padding_gives_the_bias(algorithm):
    x, weight = np.float32([[[[1, 2], [3, 4]]]]), np.ones((1, 1, 1, 1), np.float32)
    result = tw.conv(x, weight, [5], padding=[(0, 2), (1, 0)], algorithm=algorithm)
    assert result.tolist() == [[[[5, 6, 7], [5, 8, 9], [5, 5, 5], [5, 5, 5]]]]


@pytest.mark.parametrize(
    ("algorithm", "change", "reason"),
    [
        ("pointwise", {}, r"one tap, not \(3, 3\)"),
        ("depthwise", {}, "groups=1 of 19"),
        ("dot", {}, "up to 8 output channels in each group, not 29"),
        ("winograd", {"stride": 3}, r"stride \(3, 3\)"),
        ("winograd", {"taps": (1, 1)}, r"taps \(1, 1\)"),
        ("winograd2", {"taps": (8, 8)}, "2 to 7 taps"),
        ("winograd6", {"taps": (5, 5)}, "2 to 3 taps"),
    ],
)
def test_forcing_an_algorithm_that_does_not_apply_says_why(algorithm, change, reason):
    with pytest.raises(tw.UnsupportedError, match=f"'{algorithm}' does not apply: .*{reason}"):
        replace(RAGGED, **change).run(algorithm=algorithm)
