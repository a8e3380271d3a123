"""`Conv.explain` lists every algorithm, and names the one that runs."""

import numpy as np
import pytest

import tilewright as tw
from tests.reference import random
from tilewright.convolution.selector import ALGORITHMS
from tilewright.jit import current_target

X, WEIGHT = random(1, 16, 20, 20), random(16, 16, 3, 3)


def by_name(explanation):
    return {each.name: each for each in explanation.candidates}


@pytest.mark.parametrize(
    "shape, options",
    [((16, 16, 3, 3), {}), ((16, 16, 3, 3), {"stride": 2}), ((8, 16, 1, 1), {}), ((16, 1, 3, 3), {"groups": 16})],
)
def test_the_algorithm_is_the_cheapest_allowed_and_is_the_one_that_runs(shape, options):
    layer = tw.Conv(random(*shape), random(shape[0]), activation="relu", **options)
    explanation = layer.explain(X)
    allowed = [each for each in explanation.candidates if not each.reason]
    assert explanation.algorithm == min(allowed, key=lambda each: each.estimated_seconds).name
    steps = layer._stack.executable(X).traced([X])[1]
    assert explanation.algorithm in [step.algorithm for step in steps]


def test_each_algorithm_has_numbers_or_a_reason():
    listed = by_name(tw.Conv(WEIGHT, stride=3).explain(X))
    assert listed.keys() == ALGORITHMS.keys()
    assert "stride" in listed["winograd4"].reason
    assert listed["direct"].applies and not listed["pointwise"].applies
    for each in listed.values():
        assert each.measured_seconds is None
        if each.applies:
            assert each.estimated_seconds > 0 and each.scratch_bytes >= 0 and each.arithmetic_intensity > 0
        else:
            assert each.reason and each.scratch_bytes is None and each.arithmetic_intensity is None


def test_intensity_is_operations_over_bytes():
    listed = by_name(tw.Conv(random(32, 16, 1, 1)).explain(X))
    moved = 4 * (400 * 16 + 400 * 32 + 16 * 32)
    assert listed["pointwise"].arithmetic_intensity == pytest.approx(2 * 400 * 16 * 32 / moved)


def test_measuring_times_all_that_apply_and_keeps_the_choice():
    layer = tw.Conv(WEIGHT)
    explanation = layer.explain(X, measure=True)
    assert all((each.measured_seconds is not None) == each.applies for each in explanation.candidates)
    assert (explanation.algorithm, explanation.reason) == (layer.explain(X).algorithm, layer.explain(X).reason)
    assert "measured ms" in str(explanation) and "measured ms" not in str(layer.explain(X))


def test_the_table_has_a_row_for_each_candidate_and_marks_the_choice():
    explanation = tw.Conv(WEIGHT).explain(X)
    for each, line in zip(explanation.candidates, str(explanation).splitlines()[1:]):
        assert line.startswith(("* " if each.name == explanation.algorithm else "  ") + each.name)
        assert line.endswith(each.reason)


def test_exact_is_given_as_a_reason():
    assert "exact=True" in by_name(tw.Conv(WEIGHT, exact=True).explain(X))["winograd2"].reason


def test_a_forced_algorithm_is_named_or_refused():
    explanation = tw.Conv(WEIGHT, algorithm="im2col").explain(X)
    assert (explanation.algorithm, explanation.reason) == ("im2col", "im2col was asked for")
    with pytest.raises(tw.UnsupportedError, match="'pointwise' does not apply"):
        tw.Conv(WEIGHT, algorithm="pointwise").explain(X)


def test_formats_and_narrow_types_do_not_change_it():
    weight, x = WEIGHT.transpose(2, 3, 1, 0).astype(np.float16), X.transpose(0, 2, 3, 1).astype(np.float16)
    assert tw.Conv(weight, data_format="NXC", weights_format="XIO").explain(x) == tw.Conv(WEIGHT).explain(X)


def test_an_empty_batch_has_nothing_to_measure():
    explanation = tw.Conv(WEIGHT, tune=True).explain(X[:0], measure=True)
    assert {each.measured_seconds for each in explanation.candidates} == {None}


@pytest.mark.parametrize("x", [X[:, :8], X[0], X[..., :2], X.astype(np.float64)])
def test_a_bad_input_gets_the_error_of_a_call(x):
    layer = tw.Conv(WEIGHT)
    with pytest.raises(tw.InvalidArgumentError) as called:
        layer(x)
    with pytest.raises(tw.InvalidArgumentError) as explained:
        layer.explain(x)
    assert str(explained.value) == str(called.value)


def test_the_forms_on_planes_are_shown_and_measured():
    explanation = tw.Conv(random(16, 1, 3, 3), groups=16, algorithm="depthwise").explain(X, measure=True)
    forms = {each.label: each for each in explanation.other_forms if each.name == "depthwise"}
    assert forms.keys() == {"depthwise (on planes)", "depthwise (with reorders)"}
    assert all(each.measured_seconds > 0 for each in forms.values())
    assert explanation.form == min(forms, key=lambda label: forms[label].estimated_seconds)
    assert f"* {explanation.form}" in str(explanation)


def test_a_narrow_5x5_layer_takes_winograd():
    target = current_target()
    if target.vector_bytes != 64 or target.timings.winograd_narrow_output_share == 1:
        pytest.skip("this was measured with AVX-512 on Zen")
    layer = tw.Conv(random(32, 6, 5, 5), padding=2)
    assert layer.explain(random(1, 6, 40, 40)).algorithm == "winograd4"
