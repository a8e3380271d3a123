"""A fixture for the tests that must hold for both modules."""

import onnxruntime as real
import pytest

import tilewright.onnxruntime as ours


@pytest.fixture(params=[real, ours], ids=["real", "ours"])
def ort(request):
    """A test that takes this shows that it describes the real module too."""
    return request.param
