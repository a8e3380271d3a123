"""`tilewright conv`, as a user calls it."""

import numpy as np
import pytest

import tilewright as tw

LAYER = ("conv", "--input", "1,16,20,20", "--weight", "16x16x3x3")


@pytest.mark.parametrize(
    "arguments, options",
    [
        ([], {}),
        (["--stride", "2,1", "--dilation", "2"], {"stride": (2, 1), "dilation": 2}),
        (["--padding", "same", "--exact"], {"padding": "same", "exact": True}),
        (["--padding", "4"], {"padding": 4}),
        (["--padding", "0:5"], {"padding": [(0, 5), (0, 5)]}),
        (["--padding", "1,0:7"], {"padding": [1, (0, 7)]}),
    ],
)
def test_it_prints_the_explanation_of_that_layer(command, arguments, options):
    layer = tw.Conv(np.ones((16, 16, 3, 3), np.float32), threads=1, **options)
    table = layer.explain(np.ones((1, 16, 20, 20), np.float32))
    heading = "input float32[1, 16, 20, 20], weight [16, 16, 3, 3]"
    assert command(*LAYER, *arguments, "--threads", 1) == (0, f"{heading}\n\n{table}\n", "")


def test_groups_another_rank_and_float64(command):
    status, stdout, _ = command(
        "conv", "--input", "1,32,99", "--weight", "32,1,5", "--groups", 32, "--dtype", "float64"
    )
    assert status == 0 and stdout.startswith("input float64[1, 32, 99]") and "It runs depthwise" in stdout


def test_measure_adds_a_column_and_tune_changes_the_reason(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    measured, tuned = command(*LAYER, "--exact", "--measure").stdout, command(*LAYER, "--exact", "--tune").stdout
    assert "measured ms" in measured and ": estimated" in measured
    assert "measured ms" not in tuned and ": measured" in tuned


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--input", "1,8,20,20"], "the input has 8 channels"),
        (["--input", "20,20"], "--input is '20,20'"),
        (["--input", "1,16,0,20"], "at least 1"),
        (["--input", "1,16,2,2"], "does not fit"),
        (["--weight", "16,16,99999999999,99999999999"], "larger than any memory"),
        (["--stride", "0"], "stride is 0"),
        (["--stride", "two"], "--stride is 'two'"),
        (["--padding", "half"], "'half'"),
        (["--padding", "1:2:3"], "(begin, end) pair"),
        (["--groups", "3"], "groups is 3"),
        (["--dtype", "int8"], "--dtype"),
    ],
)
def test_a_bad_option_is_named(refusal, arguments, cause):
    assert cause in refusal(*LAYER, *arguments)
