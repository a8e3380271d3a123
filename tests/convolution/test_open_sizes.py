"""`fft` and `pruned` choose their blocking at a class's typical size, and are right at all its other sizes."""

import logging

import pytest

import tilewright as tw
from tests.convolution.pruned.weights import pruned
from tests.reference import assert_close, random

OPTIONS = [{"padding": 2}, {"padding": "same", "stride": 2}, {"padding": 12, "dilation": 6}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("algorithm", ["fft", "pruned"])
def test_one_lowering_serves_a_class(algorithm, options, caplog):
    weight = pruned(19, 7, 5, 5, zeros=0.7)
    layer, direct = (tw.Conv(weight, algorithm=name, threads=2, **options) for name in (algorithm, "direct"))
    inputs = [random(1, 7, height, width) for height, width in ((17, 32), (20, 23), (21, 26), (22, 29))]
    with caplog.at_level(logging.DEBUG, "tilewright"):
        results = [layer(x) for x in inputs]
    assert caplog.text.count("Lowered the class") == 1
    for result, x in zip(results, inputs):
        assert_close(result, direct(x), 1e-4)
