"""A small form of the benchmark's detector with deformable convolutions, against ONNX Runtime."""

import onnx

import tilewright as tw
from tests.models import onnx_runtime
from tests.reference import assert_close, random
from zoo.detectors import deformable_centernet

INPUTS = {"x": random(1, 3, 64, 64)}


def test_a_network_with_deformable_convolutions():
    data = deformable_centernet(side=64, width=0.25)
    (expected,) = onnx_runtime(onnx.load_from_string(data), INPUTS).values()
    assert_close(tw.load(data)(INPUTS["x"]), expected, 1e-4)
