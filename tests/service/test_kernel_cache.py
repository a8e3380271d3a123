"""Whatever state the cache is in, a model gives the same bits. `warm` fills the cache, and `info` describes it."""

import hashlib
import os
import shutil

import pytest

import tilewright as tw
from tests.models import build, node
from tests.service.harness import finish, image, lines_of, linux, start
from tilewright.cli import main
from tilewright.jit import cache, current_target

pytestmark = linux

SERVE = """
        import hashlib
        from tilewright.jit import codegen

        compiles, object_code = [], codegen.object_code
        codegen.object_code = lambda *arguments: compiles.append(1) or object_code(*arguments)
        print(hashlib.sha256(tw.Conv(image(1, 8).repeat(8, 0))(image(4, 8))).hexdigest(), len(compiles), sep="\\n")
"""


def kernels_in(folder):
    return sorted(folder.glob("*.kernel"))


@pytest.fixture(scope="module")
def digest():
    return hashlib.sha256(tw.Conv(image(1, 8).repeat(8, 0))(image(4, 8))).hexdigest()


@pytest.fixture(scope="module")
def filled(tmp_path_factory, digest):
    """A cache that eight processes have filled at once."""
    folder = tmp_path_factory.mktemp("service") / "kernels"
    writers = [start("        os.umask(0)" + SERVE, TILEWRIGHT_CACHE=folder) for _ in range(8)]
    assert [finish(writer)[0] for writer in writers] == [digest] * 8
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "kernels")


def test_eight_writers_leave_a_whole_and_private_cache(filled, digest):
    assert lines_of(SERVE, TILEWRIGHT_CACHE=filled) == [digest, "0"]
    assert {len(path.stem) for path in filled.iterdir()} == {40}
    assert not any(path.stat().st_mode & 0o077 for path in [filled, *filled.iterdir()])


def test_damaged_files_are_replaced(folder, digest):
    truncated, corrupt, pipe, *_ = kernels_in(folder)
    truncated.write_bytes(truncated.read_bytes()[:-200])
    corrupt.write_bytes(corrupt.read_bytes()[:-200] + bytes([255]) * 200)
    pipe.unlink()
    os.mkfifo(pipe)
    assert [lines_of(SERVE, TILEWRIGHT_CACHE=folder) for _ in range(2)] == [[digest, "3"], [digest, "0"]]


def test_the_kernels_of_another_llvm_are_not_used(folder, digest):
    count = len(kernels_in(folder))
    upgrade = "        from tilewright.support import internals; internals.llvmlite_release = lambda: '1.0'"
    assert lines_of(upgrade + SERVE, TILEWRIGHT_CACHE=folder) == [digest, str(count)]


def test_another_cpu_adds_kernels_of_its_own(folder, digest):
    if current_target().name == "baseline":
        pytest.skip("this CPU runs one target")
    assert int(lines_of(SERVE, TILEWRIGHT_CACHE=folder, TILEWRIGHT_ISA="baseline")[1]) > 0
    assert lines_of(SERVE, TILEWRIGHT_CACHE=folder) == [digest, "0"]


def test_a_full_disk_costs_only_compiles_and_leaves_no_litter(tmp_path, digest):
    script = "        import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))" + SERVE
    assert lines_of(script, TILEWRIGHT_CACHE=tmp_path, PYTHONDONTWRITEBYTECODE=1)[0] == digest
    assert not os.listdir(tmp_path)


def test_a_user_with_no_home_needs_no_cache(tmp_path, digest):
    script = "        import pwd; pwd.getpwuid = {}.__getitem__; os.chdir(sys.argv[1])" + SERVE
    assert lines_of(script, tmp_path, TILEWRIGHT_CACHE=None, HOME=None, XDG_CACHE_HOME=None)[0] == digest
    assert not os.listdir(tmp_path)


def test_the_cache_stays_near_its_capacity(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "CAPACITY_BYTES", 100_000)
    (tmp_path / "dangling.kernel").symlink_to("nowhere")
    for number in range(600):
        cache.write(f"{hashlib.sha256(b'%d' % number).hexdigest()}.kernel", bytes(1000))
    assert 90 < len(os.listdir(tmp_path)) < 200


def test_after_warm_a_process_needs_no_llvm_even_for_nan(model_path, tmp_path):
    warm = "from tilewright.cli import main; main(sys.argv[1:])"
    shapes = [f"--shape=1,32,{side},{side}" for side in (64, 224, 640)]
    *ready, summary = lines_of(warm, "warm", model_path, *shapes, TILEWRIGHT_CACHE=tmp_path)
    assert [line.split(", ")[-1] for line in ready] == ["64]", "224]", "640]"]
    assert f"{tmp_path} ({len(kernels_in(tmp_path))} kernels" in summary
    script = """
        model = tw.load(sys.argv[1])
        print(model(image(224)).shape, np.isnan(model(image(224) * np.nan)).all(), "llvmlite" in sys.modules)
    """
    assert lines_of(script, model_path, TILEWRIGHT_CACHE=tmp_path) == ["(1, 32, 224, 224) True False"]


def test_after_warm_on_ranges_no_size_in_them_compiles(model_path, tmp_path):
    warm = "from tilewright.cli import main; main(sys.argv[1:])"
    ready, _ = lines_of(warm, "warm", model_path, "--shape", "1,32,9:40,9:40", TILEWRIGHT_CACHE=tmp_path)
    assert ready.endswith("ready for x float32[1, 32, 9:40, 9:40]")
    script = """
        model, x = tw.load(sys.argv[1]), image(40)
        for height, width in np.random.default_rng(0).integers(9, 41, (100, 2)):
            model(x[..., :height, :width] * np.float32(np.nan if height % 2 else 1))
        print("llvmlite" in sys.modules)
    """
    assert lines_of(script, model_path, TILEWRIGHT_CACHE=tmp_path) == ["False"]


@pytest.mark.parametrize(
    ("shape", "words"),
    [("1,32,40:9,8", "lower end must come first"), ("1,8:32,8,8", "takes [n, 32, h, w]"), ("1:,3", "--shape")],
)
def test_warm_refuses_a_bad_range(model_path, capsys, shape, words):
    status, _, errors = command(capsys, "warm", model_path, "--shape", shape)
    assert status != 0 and words in errors


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code, *capsys.readouterr()


def test_warm_fails_on_a_cache_that_cannot_be_written_and_on_a_wrong_shape(model_path, monkeypatch, capsys):
    status, _, errors = command(capsys, "warm", model_path, "--shape", "1,5,8,8")
    assert status == 1 and "axis 1 must have size 32" in errors
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(model_path / "kernels"))
    status, _, errors = command(capsys, "warm", model_path)
    assert status == 1 and "cannot be written: Not a directory" in errors


def test_info_gives_every_fact_even_if_a_setting_is_broken(folder, monkeypatch, capsys):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(folder))
    monkeypatch.setenv("TILEWRIGHT_THREADS", "many")
    status, output, _ = command(capsys, "info")
    facts = {title: text.strip() for title, _, text in (line.partition(":") for line in output.splitlines())}
    assert status == 0 and facts["CPU"] and facts["Target"].startswith(current_target().name)
    assert facts["Threads"].startswith("error: TILEWRIGHT_THREADS is 'many'")
    assert facts["Cache"].startswith(f"{folder} ({len(kernels_in(folder))} kernels")


def test_warm_gives_an_image_with_open_channels_the_sizes_of_an_image(tmp_path, capsys):
    (tmp_path / "m.onnx").write_bytes(build([node("Relu", "x")], {"x": image()}).SerializeToString())
    *ready, _ = command(capsys, "warm", tmp_path / "m.onnx")[1].splitlines()
    assert [line.split("[")[-1] for line in ready] == [f"1, 3, {side}, {side}]" for side in (64, 224, 640)]
