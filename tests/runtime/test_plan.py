"""Plans join kernels and host steps over one arena."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilewright.errors import OutOfMemoryError
from tilewright.jit import INT64
from tilewright.runtime.array import Array
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.requests import RunLog
from tilewright.runtime.template import HostPart, Segment
from tilewright.runtime.workspace import Workspace, Workspaces


def reverse_and_double(k):
    x, out = k.tensor("x", INT64, 1), k.tensor("out", INT64, 1)
    out.store(k.task, value=x.load(x.shape[0] - 1 - k.task) * 2)


def double(planner, x, out=None):
    out = out or planner.empty(x.shape, INT64)
    planner.begin("Double")
    planner.call(planner.kernel(reverse_and_double), x.size, x=x, out=out)
    return out


def mixed_plan(size):
    """out = 16 x + 4, by four kernels with a host step in the middle."""
    planner = Planner(Settings(2))
    x, out = planner.port((size,), INT64), planner.port((size,), INT64)
    inner, plus_one = double(planner, double(planner, x)), planner.empty((size,), INT64)
    planner.begin("Identity")
    planner.begin("Add")
    planner.host(np.add, inner, Array.of(np.array(1)), plus_one)
    double(planner, double(planner, plus_one), out)
    return planner.finish()


def test_host_steps_split_a_plan_into_segments(target):
    plan, x, out, log = mixed_plan(64), np.arange(64), np.zeros(64, np.int64), RunLog()
    plan.run([x, out], Workspace(), log)
    assert_array_equal(out, 16 * x + 4)
    assert [type(part) for part in plan.template.parts] == [Segment, HostPart, Segment]
    assert [step.is_host for step in plan.steps] == [False, False, True, False, False]
    assert set(log.seconds) == {id(step) for step in plan.steps}
    assert plan.arena_bytes == 2 * x.nbytes


def test_concurrent_callers_share_plans_of_many_sizes():
    plans, workspaces = {size: mixed_plan(size) for size in (0, 1, 300, 100_000)}, Workspaces()

    def run(size, shift):
        x, out = np.arange(size) + shift, np.zeros(size, np.int64)
        with workspaces.borrowed() as workspace:
            plans[size].run([x, out], workspace)
        return np.array_equal(out, 16 * x + 4)

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(run, [*plans] * 15, range(60)))


def test_a_constant_is_prepared_once_for_all_plans():
    settings, weights, fills = Settings(1), Array.of(np.arange(3)), []

    def fill(planner, out):
        fills.append(double(planner, weights, out))

    for _ in range(2):
        assert Planner(settings).prepare(weights, "doubled", (3,), fill).numpy().tolist() == [4, 2, 0]
    assert len(fills) == 1


def test_an_impossible_size_is_an_error_that_gives_the_shape():
    with pytest.raises(OutOfMemoryError, match=r"\(1099511627776, 1099511627776\)"):
        Planner(Settings(1)).empty((2**40, 2**40), INT64)
