"""A `.tw` file serves with no compiler: on each of its targets, by direct sums, and with ops that run in NumPy."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.models import build, node
from tests.releases.samples import run_command
from tests.service.harness import image, network
from tilewright.jit import current_target
from tilewright.jit.target import BASELINE, host_targets
from tilewright.loading import saving, twfile
from tilewright.model import source_of
from tilewright.runtime import pool

SHAPES = {"x": image().shape}
OTHER_ARCHITECTURE = "neon" if current_target().instructions.is_x86 else "avx2"
needs_two_targets = pytest.mark.skipif(current_target().name == "baseline", reason="this CPU runs one target")


@pytest.fixture(scope="module")
def plain():
    return tw.load(network().SerializeToString(), threads=2)


@pytest.fixture(scope="module")
def path(plain, tmp_path_factory):
    path = tmp_path_factory.mktemp("compiled") / "model.tw"
    plain.save(path, SHAPES, [current_target().name, "baseline", OTHER_ARCHITECTURE])
    return path


def spoilt():
    x = image()
    x[0, 0, 5, 5] = np.nan
    return x


def without_jit(source, folder, shapes, **options):
    tw.load(source.SerializeToString(), **options).save(folder / "m.tw", shapes)
    return tw.load(folder / "m.tw", jit=False)


def test_each_target_that_runs_here_gives_its_own_bits_also_by_direct_sums(path, monkeypatch):
    for name in (current_target().name, "baseline"):
        monkeypatch.setenv("TILEWRIGHT_ISA", name)
        model = tw.load(path, jit=False)
        expected = tw.load(network().SerializeToString())
        assert source_of(model).compiled.target.name == name
        for x in (image(), spoilt()):
            np.testing.assert_array_equal(model(x), expected(x), strict=True)


@needs_two_targets
@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_a_target_that_the_builder_cannot_run_is_packed_at_load(tmp_path, monkeypatch, precision):
    """An Einsum's weights are copied, and planning then reads the values of the copy."""
    random = np.random.default_rng(0)
    nodes = [node("Conv", "x a", "maps", pads=[1] * 4), node("Einsum", "maps b", equation="nchw,woc->nho")]
    weights = {"a": random.standard_normal((32, 32, 3, 3), "f"), "b": random.standard_normal((24, 48, 32), "f")}
    source = build(nodes, {"x": image()}, weights).SerializeToString()
    best = current_target().name
    with monkeypatch.context() as old_cpu:
        old_cpu.setenv("TILEWRIGHT_ISA", "baseline")
        old_cpu.setattr(saving, "host_targets", lambda: host_targets()[-1:])
        tw.load(source, precision=precision).save(tmp_path / "m.tw", SHAPES, [best])
    model = tw.load(tmp_path / "m.tw", jit=False)
    for x in (image(), spoilt()):
        expected = tw.load(source)(x)
        tolerance = 1e-2 if precision == "fast" else 1e-4
        np.testing.assert_allclose(model(x), expected, atol=tolerance * np.nanmax(expected))


def test_further_targets_add_no_weights(tmp_path):
    x = np.ones((1, 1024), np.float32)
    weights = np.random.default_rng(0).standard_normal((1024, 512), np.float32)
    model = tw.load(build([node("MatMul", "x w")], {"x": x}, {"w": weights}).SerializeToString())
    model.save(tmp_path / "m.tw", {"x": x.shape}, ["baseline", OTHER_ARCHITECTURE, current_target().name])
    assert (tmp_path / "m.tw").stat().st_size < 2.25 * weights.nbytes


def test_cache_sizes_rates_and_threads_leave_a_file_usable(plain, path, monkeypatch):
    others = tuple(replace(target, l2_bytes=64 << 20, timings=BASELINE.timings) for target in host_targets())
    monkeypatch.setattr(twfile, "host_targets", lambda: others)
    np.testing.assert_array_equal(tw.load(path, threads=7, jit=False)(image()), plain(image()))


@needs_two_targets
def test_narrower_vectors_are_taken_only_without_jit(plain, tmp_path):
    plain.save(tmp_path / "m.tw", SHAPES, ["baseline"])
    assert source_of(tw.load(tmp_path / "m.tw", jit=False)).compiled.target.name == "baseline"
    with pytest.warns(UserWarning, match=f"lacks the target {current_target().name} "):
        np.testing.assert_array_equal(tw.load(tmp_path / "m.tw")(image()), plain(image()))


def test_without_jit_what_is_lacking_is_named(plain, path, tmp_path):
    model = tw.load(path, jit=False)
    plain.save(tmp_path / "other.tw", SHAPES, [OTHER_ARCHITECTURE])
    (tmp_path / "m.onnx").write_bytes(network().SerializeToString())
    for attempt, message in [
        (lambda: model(image(40)), r"lacks a plan for float32.*\[40, 40\]"),
        (lambda: pickle.loads(pickle.dumps(model))(image(40)), "lacks a plan"),
        (lambda: model.explain(image()), "needs the compiler"),
        (lambda: tw.load(path, jit=False, exact=True), "compiled with exact=False"),
        (lambda: tw.load(tmp_path / "other.tw", jit=False), f"holds only {OTHER_ARCHITECTURE} on"),
        (lambda: tw.load(tmp_path / "m.onnx", jit=False), r"needs a \.tw file"),
        (lambda: tw.load(path.read_bytes(), jit=False), r"name ends in \.tw"),
    ]:
        with pytest.raises(tw.UnsupportedError, match=message):
            attempt()
    np.testing.assert_array_equal(model(image()), plain(image()))


@pytest.mark.parametrize("targets", [[], "avx2", ["avx3"], 3])
def test_unknown_targets_are_refused(plain, tmp_path, targets):
    with pytest.raises(tw.InvalidArgumentError, match="must be a list of some of .*avx2"):
        plain.save(tmp_path / "m.tw", SHAPES, targets)


def test_ops_that_run_in_numpy_are_stored_by_kind_and_attributes(tmp_path):
    x = np.array([[[[3, 1, 7, 0], [2, 2, 5, 4]]]], np.float32)
    regions = np.array([[0, 2, 0, 3, 1], [0, 0, 0, 1, 1], [0, 0, 0, 3, 1]], np.float32)
    nodes = [
        node("MaxRoiPool", "x regions", "largest", pooled_shape=[1, 1]),
        node("SequenceEmpty", "", "nothing"),
        node("SequenceInsert", "nothing largest", "items"),
        node("ConcatFromSequence", "items", "joined", axis=0),
        node("Unique", "joined", sorted=0),
    ]
    model = without_jit(build(nodes, {"x": x}, {"regions": regions}), tmp_path, {"x": x})
    assert model(x).tolist() == [7, 3]


def test_a_files_walker_serves_only_its_own_model(plain, path, tmp_path, monkeypatch):
    assert source_of(tw.load(path)).compiled.workspaces.take().pool is pool.thread_pool(1)
    images_of = pool.PoolImages.of

    def of_another_build(target):
        images = images_of(target)
        walk = images.walk
        return images._replace(walk=walk._replace(code=bytes(64) + walk.code, entry=64 + walk.entry))

    with monkeypatch.context() as other_build:
        other_build.setattr(pool.PoolImages, "of", of_another_build)
        plain.save(tmp_path / "m.tw", SHAPES)
    model = tw.load(tmp_path / "m.tw", threads=2, jit=False)
    np.testing.assert_array_equal(model(image()), plain(image()))
    assert source_of(model).compiled.workspaces.take().pool is not pool.thread_pool(1)


def test_the_commands_write_targets_and_show_them(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.onnx").write_bytes(network().SerializeToString())
    run_command("compile", "net.onnx", "--shape", "1,32,24,24", "--target", "baseline", "--target", OTHER_ARCHITECTURE)
    capsys.readouterr()
    monkeypatch.setattr(twfile, "CompiledPart", None)
    run_command("info", "net.tw")
    output = capsys.readouterr().out
    assert all(text in output for text in (tw.__version__, "baseline (", OTHER_ARCHITECTURE, "x [1, 32, 24, 24]"))
