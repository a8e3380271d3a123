"""Checked mode stops a kernel that reaches outside its tensors."""

import numpy as np
import pytest

from tests.launch import launch
from tilewright import Error
from tilewright.jit import FLOAT32
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


@pytest.fixture(autouse=True)
def checked(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CHECK", "1")


def touch(k, access):
    access(k, k.tensor("x", FLOAT32, 1), k.size("at"))


# Each access to a tensor of 8 numbers, and the last position at which it fits.
ACCESSES = {
    "load": (lambda k, x, at: x.load(at), 7),
    "store": (lambda k, x, at: x.store(at, value=1), 7),
    "vector load": (lambda k, x, at: x.vector(at, lanes=4), 4),
    "vector store": (lambda k, x, at: x.store(at, value=k.constant(1, FLOAT32, 4)), 4),
    "masked load": (lambda k, x, at: x.vector(at, count=k.index(3), lanes=4), 5),
    "masked store": (lambda k, x, at: x.store(at, value=k.constant(1, FLOAT32, 4), count=k.index(3)), 5),
    "gather": (lambda k, x, at: x.gather(at, lanes=4), 4),
    "local": (lambda k, x, at: k.local(FLOAT32, 3).store(at, value=1), 2),
    "chosen view": (lambda k, x, at: x.where(at > 99, k.local(FLOAT32, 3)).load(at), 2),
}


@pytest.mark.parametrize(("access", "last"), ACCESSES.values(), ids=ACCESSES)
def test_an_access_one_past_either_end_raises_and_changes_nothing(access, last):
    memory = np.zeros(24, np.float32)
    for at in (-1, last + 1):
        with pytest.raises(Error, match=r"\(touch\) reached outside its tensor"):
            launch(touch, access, x=memory[8:16], at=at)
    assert not memory.any()
    for at in (0, last):
        launch(touch, access, x=memory[8:16], at=at)


def test_scratch_and_the_arena_start_as_nan_in_every_run():
    def kernel(k):
        out, inner, own = k.tensor("out", FLOAT32, 2), k.tensor("inner", FLOAT32, 1), k.scratch("own", FLOAT32, 1)
        for column, view in enumerate((inner, own)):
            out.store(k.task, column, value=view.load(k.task))
        inner.store(k.task, value=1)
        own.store(1, value=1)

    planner, workspace = Planner(Settings(1)), Workspace()
    arrays = {"inner": planner.empty((2,), FLOAT32), "own": planner.scratch((2,), FLOAT32)}
    planner.call(planner.kernel(kernel), 2, out=planner.port((2, 2), FLOAT32), **arrays)
    plan = planner.finish()
    for _ in range(2):
        out = np.zeros((2, 2), np.float32)
        plan.run([out], workspace)
        assert np.isnan(out).all()


def test_a_view_that_overruns_its_arena_buffer_is_caught():
    planner = Planner(Settings(1))
    too_long = planner.empty((8,), FLOAT32).restrided((16,), (1,))
    planner.call(planner.kernel(touch, ACCESSES["load"][0]), 1, x=too_long, at=8)
    with pytest.raises(Error, match="reached outside"):
        planner.finish().run([], Workspace())
