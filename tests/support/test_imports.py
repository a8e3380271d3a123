"""An import on first need pauses the garbage collector, and leaves the program's settings of it as they were."""

import gc

import pytest

from tilewright.support.forking import imported


@pytest.fixture
def large_module(tmp_path, monkeypatch):
    """The name of a new module that makes many objects."""
    source = "import gc\nwas_collecting = gc.isenabled()\nlists = [[] for _ in range(10_000)]\n"
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path.name
    gc.enable()
    gc.unfreeze()


def test_the_collector_runs_again_after_an_import_and_after_a_failed_one(large_module):
    assert not imported(large_module).was_collecting and gc.isenabled()
    with pytest.raises(ImportError):
        imported(f"{large_module}_is_missing")
    assert gc.isenabled()


def test_a_collector_that_is_off_stays_off(large_module):
    gc.disable()
    imported(large_module)
    assert not gc.isenabled()


def test_frozen_objects_stay_frozen(large_module):
    gc.freeze()
    imported(large_module)
    assert gc.get_freeze_count()
