"""A cluster of two processes, a small model, and a way to call the command."""

import pytest
from distributed import Client

from tilewright.cli import main
from zoo.cluster import local_cluster
from zoo.network import Network


@pytest.fixture(scope="module")
def client():
    with local_cluster() as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def model_path(tmp_path):
    net = Network(("batch", 3, "height", "width"))
    (tmp_path / "model.onnx").write_bytes(net.serialize(net.conv(net.INPUT, 4)))
    return tmp_path / "model.onnx"


@pytest.fixture
def run(capsys, model_path, tmp_path):
    """Runs the folder `in` into the folder `out`, and gives the exit status and the two streams."""
    (tmp_path / "in").mkdir()

    def call(*options, folder=tmp_path / "in", out=tmp_path / "out"):
        with pytest.raises(SystemExit) as stop:
            main(["run", *map(str, (model_path, folder, "-o", out, *options))])
        return stop.value.code, *capsys.readouterr()

    return call
