"""A `.tw` file gives the ONNX model's bits: with no compiler where it can, and by compiling everywhere else."""

import gc
import hashlib
import pickle
import shutil
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from onnx import save_model

import tilewright as tw
from tests.models import build, either, node
from tests.releases.samples import run_command
from tests.service.harness import image, lines_of, network, posix
from tilewright import onnxruntime
from tilewright.jit import current_target
from tilewright.loading import container, snapshots, twfile
from tilewright.model import source_of
from tilewright.runtime.planner import Planner

pytestmark = pytest.mark.filterwarnings("ignore:.*is planned again")
RANGES = {"x": (1, 32, (20, 30), (20, 30))}


@pytest.fixture(scope="module")
def plain():
    return tw.load(network().SerializeToString(), threads=2)


@pytest.fixture(scope="module")
def path(plain, tmp_path_factory):
    plain.save(path := tmp_path_factory.mktemp("twfile") / "model.tw", RANGES)
    return path


@pytest.fixture
def lowerings(monkeypatch):
    """The planners that are made from here on. Planning and packing both take one."""
    made, initialise = [], Planner.__init__
    monkeypatch.setattr(Planner, "__init__", lambda *given, **named: made.append(1) or initialise(*given, **named))
    return made


def assert_same(ours, theirs):
    assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def saved_and_loaded(source, folder, shapes=None, **options):
    tw.load(source.SerializeToString(), **options).save(folder / "m.tw", shapes)
    return tw.load(folder / "m.tw")


def test_a_new_process_traces_and_compiles_nothing_and_imports_only_the_runtime(plain, path, tmp_path):
    script = """
        import hashlib

        model = tw.load(sys.argv[1], threads=3)
        print(*(hashlib.sha256(model(image(size))).hexdigest() for size in (20, 27)))
        assert np.isnan(model(image(20) * np.nan)).all()
        from tilewright.cli.commands import run
        print(*{name.split(".")[1] for name in sys.modules if name.startswith("tilewright.")})
        unused = "google.protobuf", "onnx", "llvmlite", "tilewright.jit.builder", "tilewright.runtime.planner"
        print(any(name in sys.modules for name in unused))
    """
    digests, packages, has_libraries = lines_of(script, path, TILEWRIGHT_CACHE=tmp_path)
    assert digests.split() == [hashlib.sha256(plain(image(size))).hexdigest() for size in (20, 27)]
    assert not {"compiler", "ops", "convolution", "routines", "kernels", "sparse"}.intersection(packages.split())
    assert has_libraries == "False" and not list(tmp_path.iterdir())


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_size_in_the_ranges_and_every_layout_is_covered(plain, path, lowerings, threads):
    inputs = [image(30)[:, :, :height, :width] for height in (20, 23, 30) for width in range(20, 31)]
    inputs.append(np.asfortranarray(image(24)))
    model = tw.load(path, threads=threads)
    results = [model(x) for x in inputs]
    assert not lowerings and (model.threads, model.inputs, model.outputs) == (threads, plain.inputs, plain.outputs)
    for result, x in zip(results, inputs):
        assert_same(result, plain(x))


def test_other_sizes_are_planned_from_the_model_inside_with_one_warning(plain, path):
    model = tw.load(path)
    with pytest.warns(UserWarning, match=r"planned again.*lacks a plan for.*\[40, 40\]") as warned:
        for x in (image(40), image(12), image(24), image(40)):
            assert_same(model(x), plain(x))
    assert len(warned) == 1
    assert [step.algorithm for step in model.explain(image()).steps] == [
        step.algorithm for step in plain.explain(image()).steps
    ]


def test_files_cross_between_targets_and_take_the_plans_of_the_cpu_that_runs_them(plain, path, tmp_path, monkeypatch):
    if current_target().name == "baseline":
        pytest.skip("this CPU runs one target")
    with monkeypatch.context() as capped:
        capped.setenv("TILEWRIGHT_ISA", "baseline")
        slow = tw.load(network().SerializeToString())
        assert_same(tw.load(path)(image()), slow(image()))
        slow.save(tmp_path / "slow.tw", {"x": image().shape})
    model = tw.load(tmp_path / "slow.tw")
    assert_same(model(image()), plain(image()))
    assert model.explain(image()).target == current_target().name


def test_another_layout_reads_only_the_source(plain, path, monkeypatch, no_foreign_code):
    monkeypatch.setattr(twfile, "layout", lambda: "later")
    with pytest.warns(UserWarning, match="in a layout that") as warned:
        assert_same(tw.load(path)(image()), plain(image()))
    assert len(warned) == 1


@pytest.mark.parametrize("name", ["format_1.tw", "format_2.tw"])
def test_a_file_of_each_format_keeps_opening(name):
    """Each holds `network(width=8)`, saved with `exact=True` and `outputs=["active", "y"]`. Never edit one."""
    expected = tw.load(network(width=8).SerializeToString(), exact=True, outputs=["active", "y"])(image(6, 8))
    for ours, theirs in zip(tw.load(Path(__file__).with_name(name))(image(6, 8)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_the_code_in_a_file_of_format_1_is_never_used(no_foreign_code):
    path = Path(__file__).with_name("format_1.tw")
    with pytest.warns(UserWarning, match="planned again"):
        tw.load(path)
    with pytest.raises(tw.UnsupportedError, match="jit=False, because Tilewright .* layout"):
        tw.load(path, jit=False)


def test_a_file_keeps_its_options_and_others_can_be_asked_for(path, tmp_path):
    options = {"exact": True, "outputs": ["active"]}
    expected = tw.load(network().SerializeToString(), **options)(image())
    assert_same(saved_and_loaded(network(), tmp_path, {"x": image().shape}, **options)(image()), expected)
    assert_same(tw.load(path, **options)(image()), expected)
    assert [output.name for output in onnxruntime.InferenceSession(tmp_path / "m.tw").get_outputs()] == ["active"]


def test_a_file_holds_the_external_data_that_its_own_outputs_do_not_need(tmp_path):
    x = np.arange(400, dtype=np.float32)
    source = build([node("Add", "x v", "y"), node("Add", "x w", "z")], {"x": x}, {"v": x, "w": 2 * x}, "y z")
    save_model(source, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    tw.load(tmp_path / "m.onnx", outputs=["y"]).save(tmp_path / "m.tw", {"x": x.shape})
    (tmp_path / "m.data").unlink()
    assert_same(tw.load(tmp_path / "m.tw", outputs=["z"])(x), 3 * x)


def test_stages_host_steps_and_strided_constants_are_stored(tmp_path, lowerings):
    x, weights = np.ones((1, 4), np.float32), np.arange(1200, dtype=np.float32).reshape(4, 300)
    nodes = [
        node("Slice", "w one three one", "part"),
        node("Transpose", "part", "columns"),
        node("Add", "x columns", "sums"),
        node("MaxRoiPool", "square region", "pooled", pooled_shape=[1, 1]),
        node("ReduceSum", "pooled", "scale", keepdims=0),
        node("ReduceSum", "sums", "total", keepdims=0),
        node("Greater", "total scale", "is_large"),
        either("is_large", node("MatMul", "sums w", "a"), node("MatMul", "sums v", "b")),
    ]
    inputs = {"x": x, "square": np.eye(2, dtype=np.float32)[None, None]}
    region = np.float32([[0, 0, 0, 1, 1]])
    source = build(nodes, inputs, {"w": weights, "v": -weights, "one": [1], "three": [3], "region": region})
    plain = tw.load(source.SerializeToString())
    model = saved_and_loaded(source, tmp_path, {"x": x * -1e4, "square": (1, 1, 2, 2)})
    lowerings.clear()
    result = model(x * -1e4, inputs["square"])
    assert not lowerings
    assert_same(result, plain(x * -1e4, inputs["square"]))
    assert any(step.is_host for step in plain.explain(*inputs.values()).steps)
    assert_same(model(*inputs.values()), plain(*inputs.values()))


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX"])
def test_a_file_named_onnx_is_not_written(plain, tmp_path, name):
    with pytest.raises(tw.InvalidArgumentError, match="named .onnx"):
        plain.save(tmp_path / name, RANGES)


@pytest.fixture
def no_foreign_code(monkeypatch):
    """Fails a test that takes a file's compiled part."""
    monkeypatch.setattr(twfile, "CompiledPart", None)


@pytest.mark.parametrize("name", ["m.onnx", "m.ort", "m.onnx?download=true", "m", "m.tw.1", "m.TW", "m.tw/blob"])
def test_under_another_name_only_the_onnx_model_is_used(plain, path, tmp_path, no_foreign_code, name):
    if sys.platform == "win32" and "?" in name:
        pytest.skip("Windows has no such name")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    renamed, expected = shutil.copy(path, tmp_path / name), plain(image())
    model = tw.load(renamed)
    assert_same(model(image()), expected)
    assert_same(pickle.loads(pickle.dumps(model))(image()), expected)
    assert_same(onnxruntime.InferenceSession(renamed).run(None, {"x": image()})[0], expected)


def test_the_code_in_a_files_bytes_is_not_used(plain, path, no_foreign_code):
    assert_same(tw.load(path.read_bytes())(image()), plain(image()))


@posix
def test_the_name_of_a_link_decides_and_not_that_of_its_target(path, tmp_path):
    (tmp_path / "model.onnx").symlink_to(path)
    (tmp_path / "model.tw").symlink_to(shutil.copy(path, tmp_path / "blob"))
    assert source_of(tw.load(tmp_path / "model.onnx")).compiled is None
    for model in (tw.load(tmp_path / "model.tw"), pickle.loads(pickle.dumps(tw.load(tmp_path / "model.tw")))):
        assert source_of(model).compiled is not None


def test_an_old_pickle_that_names_another_kind_of_file_runs_none_of_its_code(plain, path, tmp_path, request):
    state = tw.load(path).__getstate__()
    state["file"] = str(shutil.copy(path, tmp_path / "model.ort")), state["file"][1]
    request.getfixturevalue("no_foreign_code")
    model = tw.Model.__new__(tw.Model)
    model.__setstate__(state)
    assert_same(model(image()), plain(image()))


def test_check_runs_no_code_and_bench_takes_a_renamed_file(path, tmp_path, no_foreign_code, capsys, monkeypatch):
    monkeypatch.setattr("tilewright.cli.measuring.comparison.PAUSE_SECONDS", 0)
    run_command("check", path)
    run_command("bench", shutil.copy(path, tmp_path / "model.bin"), "--shape", "1,32,24,24", "--seconds", "0")
    output = capsys.readouterr().out
    assert "1 of 1 model loads" in output and "ONNX Runtime 1." in output


@pytest.mark.parametrize("contents", [[], {}, {"blocks": [["", "0", 7]]}, {"blocks": [], "graph": 0, "options": 1}])
def test_a_forged_index_is_refused(tmp_path, contents):
    with (tmp_path / "model.onnx").open("wb") as file:
        container.write(file, contents, [b"graph"])
    with pytest.raises(tw.InvalidArgumentError, match="index is malformed"):
        tw.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("least_shared", [0, 1 << 40], ids=["shared", "private"])
def test_a_loaded_file_may_be_overwritten_or_truncated(plain, path, tmp_path, monkeypatch, least_shared):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(snapshots, "LEAST_SHARED_BYTES", least_shared)
    copy = shutil.copy(path, tmp_path / "copy.tw")
    model = tw.load(copy)
    for content in (bytes(path.stat().st_size), b""):
        copy.write_bytes(content)
        for x in (image(), image(40)):
            assert_same(model(x), plain(x))
        assert_same(pickle.loads(pickle.dumps(model))(image()), plain(image()))


@pytest.mark.parametrize("seed", [None, 3.0])
def test_a_file_draws_noise_as_its_onnx_model_does(tmp_path, seed):
    x = np.ones(8, np.float32)
    source = build([node("RandomNormalLike", "x", **({} if seed is None else {"seed": seed}))], {"x": x})
    used = tw.load(source.SerializeToString())
    first_draw = used(x)
    used.save(tmp_path / "m.tw", {"x": x.shape})
    one, other = tw.load(tmp_path / "m.tw"), tw.load(tmp_path / "m.tw")
    draw = one(x)
    assert np.array_equal(draw, other(x)) == np.array_equal(draw, first_draw) == (seed is not None)
    assert not np.array_equal(draw, one(x))


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:5], lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_named(path, tmp_path, damage):
    (tmp_path / "bad.tw").write_bytes(damage(path.read_bytes()))
    with pytest.raises(tw.InvalidArgumentError, match=r"bad\.tw: this \.tw file is damaged"):
        tw.load(tmp_path / "bad.tw")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"z": (1, 32, 8, 8)}, "no input named 'z'"),
        ({"x": (1, 32, 8)}, "rank"),
        ({"x": (1, 31, 8, 8)}, "axis 1"),
        ({"x": (1, 32, (9, 8), 8)}, r"\(9, 8\)"),
        ({"x": (1, 32, 8.5, 8)}, "8.5"),
        ((1, 32, 8, 8), "dict"),
    ],
)
def test_wrong_shapes_are_refused_and_write_nothing(plain, tmp_path, shapes, message):
    with pytest.raises(tw.InvalidArgumentError, match=message):
        plain.save(tmp_path / "m.tw", shapes)
    assert not list(tmp_path.iterdir())


def test_a_pickle_maps_the_file_while_that_is_there_and_works_without_it(plain, path, tmp_path, lowerings):
    expected, copy = plain(image()), shutil.copy(path, tmp_path / "copy.tw")
    pickled = pickle.dumps(tw.load(copy))
    lowerings.clear()
    assert_same(pickle.loads(pickled)(image()), expected)
    assert not lowerings
    Path(copy).unlink()
    assert_same(pickle.loads(pickled)(image()), expected)


def test_dropping_the_model_unmaps_the_file_at_once(path):
    gc.disable()
    try:
        model = tw.load(path)
        model(image()), model(image(40))
        mapping = weakref.ref(next(iter(model._source.storage.blocks.values())).obj)
        del model
        assert mapping() is None
    finally:
        gc.enable()


def test_the_stand_in_runs_a_file_and_still_applies_its_options(plain, path, lowerings):
    expected = plain(image())
    lowerings.clear()
    session = onnxruntime.InferenceSession(path)
    assert_same(session.run(None, {"x": image()})[0], expected)
    assert not lowerings and session.get_inputs()[0].shape == ["n", 32, "h", "w"]
    options = onnxruntime.SessionOptions()
    options.add_initializer("c", onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((32, 32, 1, 1), np.float32)))
    assert not onnxruntime.InferenceSession(path, options).run(None, {"x": image()})[0].any()


def test_the_commands_write_and_take_a_file(plain, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tilewright.cli.measuring.comparison.PAUSE_SECONDS", 0)
    Path("net.onnx").write_bytes(network().SerializeToString())
    np.save("x.npy", image())
    run_command("compile", "net.onnx", "--shape", "1,32,20:30,24")
    run_command("run", "net.tw", "x.npy", "-o", "y.npz")
    assert_same(np.load("y.npz")["y"], plain(image()))
    run_command("check", "net.tw")
    run_command("bench", "net.tw", "x.npy", "--seconds", "0")
    output, errors = capsys.readouterr()
    assert "1 of 1 model loads" in output and "ONNX Runtime 1." in output and not errors


def test_dask_tiles_a_model_from_a_file(plain, path):
    da, tiles = pytest.importorskip("dask.array"), pytest.importorskip("tilewright.dask")
    tiled = tiles.map_tiles(tw.load(path), da.from_array(image(40)), tile=20).compute(scheduler="synchronous")
    np.testing.assert_allclose(tiled, plain(image(40)), atol=1e-4)
