"""A small seeded sample of oneDNN's problems. `benchmarks/conformance.py` runs them all."""

import random

import pytest

from zoo.conv_shapes import FOLDER, parse_shape

pytest.importorskip("torch")

from zoo import conformance


@pytest.mark.skipif(not FOLDER.is_dir(), reason="oneDNN's lists of problems are not in ../shared/onednn/conv_shapes")
def test_a_sample_of_the_lists_agrees_with_torch():
    jobs = conformance.list_jobs(FOLDER, sample=1)
    chooser = random.Random(0)
    # One problem from each of many lists, since a few generated lists hold most of the problems.
    chosen = [job._replace(is_sampled=False) for job in chooser.sample([job for job in jobs if job.is_sampled], 20)]
    chosen += [job._replace(is_sampled=True) for job in chooser.sample(jobs, 2)]
    small = [job._replace(shape=conformance.shrunk(job.shape, 10**8)) for job in chosen]
    outcomes = [outcome for job in small for outcome in conformance.run_job(job)]
    assert sum(outcome.error is not None for outcome in outcomes) >= 20 + 2 * 6
    assert not [outcome for outcome in outcomes if outcome.failed]


@pytest.mark.parametrize("factor", [1.0001, float("nan")])
def test_a_wrong_result_is_reported(monkeypatch, factor):
    conv = conformance.tw.conv
    monkeypatch.setattr(conformance.tw, "conv", lambda *arrays, **options: conv(*arrays, **options) * factor)
    outcomes = list(conformance.run_job(conformance.Job("list", parse_shape("ic19oc29ih9kh3ph1"), False)))
    assert [outcome.failed for outcome in outcomes] == [True]


def test_a_shrunk_problem_keeps_its_layer_and_its_geometry():
    shape = conformance.shrunk(parse_shape("ic3oc29ih500kh7sh2ph3"), 10**7)
    assert 10**7 / 2 <= shape.flops < 10**7
    assert shape.out_size == tuple((n + 3 + end - 7) // 2 + 1 for n, end in zip(shape.size, shape.pads_end))
