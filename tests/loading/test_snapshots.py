"""Processes that load one file share one copy of it, which goes when the last of them is done with it."""

import mmap
import os

import pytest

from tests.service.harness import lines_of, posix
from tilewright.loading.snapshots import LEAST_SHARED_BYTES, snapshot

pytestmark = posix
CONTENT = b"12345678" * (LEAST_SHARED_BYTES // 8)
SCRIPT = """
    from tilewright.loading.snapshots import snapshot
    with open(sys.argv[1], "rb") as file:
        data = snapshot(file)
    print(data[-3:].decode(), len(os.listdir(sys.argv[2])), flush=True)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"tilewright-{os.geteuid()}"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.tw").write_bytes(CONTENT)
    return tmp_path / "model.tw"


def taken(path):
    with path.open("rb") as file:
        return snapshot(file)


def test_processes_share_a_copy_until_the_last_one_drops_it(path, folder, tmp_path):
    data = taken(path)
    assert lines_of(SCRIPT, path, folder, TMPDIR=tmp_path) == ["678 1"]
    assert len(list(folder.iterdir())) == 1
    del data
    assert not list(folder.iterdir())


def test_a_copy_goes_at_exit_or_else_at_the_next_load(path, folder, tmp_path):
    lines_of(SCRIPT + "    os._exit(0)", path, folder, TMPDIR=tmp_path)
    (left,) = folder.iterdir()
    left.write_bytes(bytes(len(CONTENT)))
    assert lines_of(SCRIPT, path, folder, TMPDIR=tmp_path) == ["678 1"]
    assert not list(folder.iterdir())


def test_each_version_of_a_file_has_its_own_copy(path, folder):
    old = taken(path)
    path.write_bytes(CONTENT[::-1])
    assert (old[:], taken(path)[:]) == (CONTENT, CONTENT[::-1])


def test_a_folder_that_others_may_write_is_not_used(path, folder):
    folder.mkdir()
    folder.chmod(0o777)
    data = taken(path)
    assert data == CONTENT and not list(folder.iterdir())


def test_a_full_disk_costs_only_the_sharing(path, folder, monkeypatch):
    def fill(source, copy, length):
        copy.write(b"part")
        raise OSError("No space left on device")

    monkeypatch.setattr("shutil.copyfileobj", fill)
    data = taken(path)
    assert data == CONTENT and not isinstance(data, mmap.mmap) and not list(folder.iterdir())
