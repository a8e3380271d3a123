"""What any release stored opens, whole, in this one."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest

import tilewright as tw
from tests.releases import samples
from tests.releases.samples import BIAS, IMAGE, MATRIX, WEIGHTS
from tilewright import sparse
from tilewright.cli import main
from tilewright.graph import Graph, Tensor


def expected(bias=BIAS):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(IMAGE[0], ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
    return np.maximum(np.einsum("cyxij,ocij->oyx", windows, WEIGHTS) + bias[:, None, None], 0)[None]


def stored(release, name):
    if not (release / name).exists():
        pytest.skip(f"{release.name} did not record {name}")
    return release / name


def unpickled(release, name):
    return pickle.loads(stored(release, f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", ["model", "layer"])
def test_a_pickled_model_or_layer_runs(release, name):
    np.testing.assert_array_equal(unpickled(release, name)(IMAGE), expected())


@pytest.mark.parametrize("name", ["fast_model", "fast_layer"])
def test_a_pickled_fast_model_or_layer_runs(release, name):
    np.testing.assert_allclose(unpickled(release, name)(IMAGE), expected(), atol=2e-3 * expected().max())


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_compiled_file_runs_with_its_options(release, as_bytes):
    path = stored(release, "model.tw")
    sums, y = tw.load(path.read_bytes() if as_bytes else path)(IMAGE)
    np.testing.assert_array_equal(y, expected())
    np.testing.assert_array_equal(np.maximum(sums, 0), expected())


def test_pickled_sparse_tensors_are_whole(release):
    tensors = unpickled(release, "sparse_tensors")
    assert [type(tensor) for tensor in tensors.values()] == [sparse.CooTensor, sparse.CsrTensor]
    for tensor in tensors.values():
        np.testing.assert_array_equal(tensor.T.to_dense(), MATRIX.T, strict=True)


def test_pickled_logical_tensors_are_whole(release):
    assert unpickled(release, "logical_tensors") == samples.logical_tensors()


@pytest.mark.parametrize("name", [*samples.SPARSE_FILES, *samples.COMPRESSED_SPARSE_FILES])
def test_a_sparse_file_is_read(release, name):
    np.testing.assert_array_equal(sparse.read(stored(release, name)).to_dense(), MATRIX)


def test_a_saved_graph_runs(release):
    (partition,) = Graph.from_json(release / "graph.json").get_partitions()
    compiled = partition.compile(partition.input_ports, partition.output_ports)
    (result,) = compiled.execute(list(map(Tensor, partition.input_ports, (IMAGE, WEIGHTS))))
    np.testing.assert_allclose(result.numpy(), expected(bias=0 * BIAS), atol=1e-4)


@pytest.mark.parametrize(("prefix", "flags"), [("", []), ("fast_", ["--precision", "fast"])])
def test_a_folder_job_resumes(release, prefix, flags, tmp_path, capsys):
    inputs, results = tmp_path.resolve() / "in", tmp_path / "out"
    inputs.mkdir()
    results.mkdir()
    for name in ("a.npy", "b.npy"):
        np.save(inputs / name, IMAGE)
    record = stored(release, f"{prefix}job.json").read_text().replace('"INPUTS"', json.dumps(str(inputs)))
    (results / ".tilewright-job.json").write_text(record)
    # A result ends with its input's size and times, which a checkout does not keep.
    status = (inputs / "a.npy").stat()
    with zipfile.ZipFile(shutil.copy(release / f"{prefix}result.npz", results / "a.npy.npz"), "a") as result:
        label, size, _, _ = result.comment.decode().split()
        result.comment = f"{label} {size} {status.st_mtime_ns} {status.st_ctime_ns}".encode()

    samples.run_command("run", release / "model.onnx", inputs, "--output", results, *flags)
    assert "1 written, 1 already done, 0 failed" in capsys.readouterr().out
    for name in ("a.npy.npz", "b.npy.npz"):
        with np.load(results / name) as archive:
            np.testing.assert_allclose(archive["y"], expected(), atol=2e-3 * expected().max() if flags else 1e-4)


@pytest.mark.parametrize(("prefix", "flags"), [("", ["--precision", "fast"]), ("", ["--exact"]), ("fast_", [])])
def test_a_folder_job_does_not_resume_with_other_options(release, prefix, flags, tmp_path, capsys):
    inputs = tmp_path.resolve() / "in"
    inputs.mkdir()
    record = stored(release, f"{prefix}job.json").read_text().replace('"INPUTS"', json.dumps(str(inputs)))
    (tmp_path / ".tilewright-job.json").write_text(record)
    with pytest.raises(SystemExit):
        main(["run", str(release / "model.onnx"), str(inputs), "--output", str(tmp_path), *flags])
    assert "differs in its model." in capsys.readouterr().err
