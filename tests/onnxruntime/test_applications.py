"""Four unmodified programs give the same results under `tilewright exec` as on ONNX Runtime."""

import math

import numpy as np
import pytest

from tilewright.cli.measuring.accuracy import TOLERANCE
from zoo.outcomes import difference, verdict_on
from zoo.programs import run_program
from zoo.shipped import MissingModelError


def results_on_both(name, items):
    try:
        theirs, ours = (run_program(name, items, on_tilewright=choice) for choice in (False, True))
    except MissingModelError as error:
        pytest.skip(str(error))
    assert (theirs.engines, theirs.loaded_onnx_runtime) == ({"onnxruntime"}, True)
    assert (ours.engines, ours.loaded_onnx_runtime) == ({"tilewright"}, False)
    return ours.results, theirs.results


def agreed_results(name, items):
    ours, theirs = results_on_both(name, items)
    assert difference(ours, theirs) <= TOLERANCE
    return ours


def test_rapidocr_reads_the_same_lines_in_the_same_places():
    pages = agreed_results("rapidocr", 1)
    assert [len(page["texts"]) for page in pages] == [12, 12]
    assert pages[0]["texts"][0] == "River distant each and prices distant every ships."


def test_magika_names_the_same_types():
    labels = [result["label"] for result in agreed_results("magika", 5)]
    assert labels == ["json", "csv", "python", "html", "png", "zip"]


def test_silero_finds_the_same_speech():
    for recording in agreed_results("silero", 1):
        assert len(recording["speech"]) == 2


def test_piper_speaks_the_same_audio():
    ours, theirs = results_on_both("piper", 1)
    for our, their in zip(ours, theirs):
        assert len(our["audio"]) == len(their["audio"]) > 22050
        # The difference is at least 60 dB below the speech.
        assert np.linalg.norm(our["audio"] - their["audio"]) < 1e-3 * np.linalg.norm(their["audio"])
    if difference(ours, theirs) > TOLERANCE:
        verdict = verdict_on("piper", ours, theirs)
        assert verdict.is_acceptable, verdict


def test_the_comparison_sees_a_changed_text_number_or_length():
    expected = [{"text": "a", "scores": np.array([1.0, 2.0])}]
    changes = [{}, {"scores": np.array([1.5, 2.0])}, {"scores": np.ones(3)}, {"text": "b"}]
    gaps = [difference([expected[0] | change], expected) for change in changes]
    assert gaps == [0, 0.25, math.inf, math.inf]
