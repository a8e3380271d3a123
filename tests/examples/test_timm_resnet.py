"""Real ResNets give ONNX Runtime's results, and recognise a real photo."""

import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from examples.demo import COFFEE, read_photo
from zoo import quantising, real_models
from zoo.real_models import mean_error

ESPRESSO = 967


@pytest.fixture(scope="module", params=["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def engines(request, pretrained):
    source = pretrained(request.param)
    return tw.load(source), onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def assert_agree(engines, x):
    model, session = engines
    actual, (expected,) = model(x), session.run(None, {"image": x})
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max(), strict=True)
    return actual


@pytest.mark.parametrize(
    "shape", [(1, 3, 224, 224), (2, 3, 160, 192), (3, 3, 97, 131), (1, 3, 288, 225), (8, 3, 32, 32)], ids=str
)
def test_any_size_and_batch_matches_onnx_runtime(engines, shape):
    assert_agree(engines, np.random.default_rng(0).standard_normal(shape, np.float32))


def test_the_coffee_photo_is_an_espresso(engines):
    assert assert_agree(engines, read_photo(COFFEE)).argmax() == ESPRESSO


def test_a_quantised_resnet_is_as_near_its_float_self_as_onnx_runtimes_unoptimised_run(pretrained):
    pretrained("timm/resnet18.a1_in1k")
    source, (calibration, unseen) = real_models.resnet("resnet18"), real_models.photos()
    quantised = quantising.static(source, [{"image": x[None]} for x in calibration], per_channel=True)
    (wanted,), (theirs,) = (real_models.run_as_written(each, {"image": unseen}) for each in (source, quantised))
    ours = tw.load(quantised)(unseen)
    assert mean_error(ours, wanted) < 1.05 * mean_error(theirs, wanted)
    assert ours[0].argmax() == ESPRESSO
