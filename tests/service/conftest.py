"""The model that most of these tests serve."""

import pytest

from tests.service.harness import network


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("service") / "network.onnx"
    path.write_bytes(network().SerializeToString())
    return path
