"""Processes that load one file share one copy of it, and a fault in that copy costs only the sharing."""

import os
import shutil

import pytest

import tilewright as tw
from tests.service.harness import finish, posix, start
from tilewright.loading import container, snapshots

pytestmark = posix
CONTENT = b"12345678" * (snapshots.LEAST_SHARED_BYTES // 8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / f"tilewright-{os.geteuid()}"


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "model.tw", CONTENT)
    return tmp_path / "model.tw"


def write(path, content):
    with path.open("wb") as file:
        container.write(file, {}, [content])


def taken(path):
    with path.open("rb") as file:
        return snapshots.snapshot(file).section(0)


def test_processes_share_one_copy(path, folder, tmp_path):
    script = """
        from tilewright.loading.snapshots import snapshot
        with open(sys.argv[1], "rb") as file:
            print(bytes(snapshot(file).section(0)[-3:]).decode())
    """
    data = taken(path)
    (copy,) = folder.iterdir()
    written = copy.stat().st_mtime_ns
    assert finish(start(script, path, TMPDIR=tmp_path)) == ["678"]
    assert list(folder.iterdir()) == [copy] and copy.stat().st_mtime_ns == written
    copy.unlink()
    assert data == CONTENT


def test_each_version_of_a_file_has_a_copy_and_only_idle_ones_are_trimmed(path, folder, monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_IDLE_BYTES", 0)
    in_use = taken(path)
    (first_copy,) = folder.iterdir()
    for ending in (b"a", b"b", b"c"):
        write(path, CONTENT + ending)
        assert taken(path) == CONTENT + ending
    assert in_use == CONTENT and first_copy.exists() and len(list(folder.iterdir())) == 2


def test_the_same_bytes_under_another_name_or_time_keep_one_copy(path, folder, tmp_path):
    taken(path)
    for mode in (0o600, 0o644):
        path.chmod(mode)
        assert taken(path) == taken(shutil.copy(path, tmp_path / "other.tw")) == CONTENT
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:9000], lambda data: data[:-1] + b"?"])
def test_a_damaged_copy_is_dropped(path, folder, damage):
    taken(path)
    (copy,) = folder.iterdir()
    copy.write_bytes(damage(copy.read_bytes()))
    assert taken(path) == CONTENT and not copy.exists()


@pytest.mark.parametrize("ending", [b"", b"?"])
def test_a_file_that_was_damaged_after_its_first_load_is_refused(path, folder, ending):
    taken(path)
    path.write_bytes(path.read_bytes()[:-1] + ending)
    os.utime(path, (1, 1))
    with pytest.raises(tw.InvalidArgumentError, match="damaged"):
        taken(path)
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_others_may_write_is_not_used(path, folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert taken(path) == CONTENT and not list(folder.iterdir())


def test_a_full_disk_costs_only_the_sharing(path, folder, monkeypatch):
    def fill(file):
        yield b"part"
        raise OSError("No space left on device")

    monkeypatch.setattr(snapshots, "_chunks", fill)
    assert taken(path) == CONTENT and not list(folder.iterdir())
