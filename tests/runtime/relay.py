"""A plan that shows whether every task ran once, and after all the tasks of the call before it."""

import numpy as np

from tilewright.jit import INT64
from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


def leg(k):
    """Add 1 to this task's count, and more if the last call is unfinished or another thread is in this scratch."""
    earlier, counts, rounds = k.tensor("earlier", INT64, 1), k.tensor("counts", INT64, 1), k.size("rounds")
    own, faults = k.scratch("own", INT64, 1), k.variable(0)
    with k.loop(earlier.shape[0]) as task:
        faults.value += (earlier.atomic_load(task) < 1).astype(INT64)
    own.atomic("xchg", 0, value=k.task)
    with k.loop(rounds):
        faults.value += (~own.atomic_load(0).equals(k.task)).astype(INT64)
    counts.atomic("add", k.task, value=1 + faults.value)


class Relay:
    def __init__(self, threads, calls, rounds=200):
        planner, self._tasks = Planner(Settings(threads)), sum(calls)
        counts = planner.port((self._tasks,), INT64)
        earlier, start = counts.sliced(0, 0, 0), 0
        for tasks in calls:
            mine, own = counts.sliced(0, start, start + tasks), planner.scratch((1,), INT64)
            planner.call(planner.kernel(leg), tasks, earlier=earlier, counts=mine, rounds=rounds, own=own)
            earlier, start = mine, start + tasks
        self._plan, self._workspace = planner.finish(), Workspace()

    def runs_in_order(self):
        counts = np.zeros(self._tasks, np.int64)
        self._plan.run([counts], self._workspace)
        return bool((counts == 1).all())
