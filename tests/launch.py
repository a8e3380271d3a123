"""Runs one kernel on NumPy arrays."""

import numpy as np

from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


def launch(function, *options, tasks=1, threads=1, may_flush=False, **arguments):
    """Run `function(k, *options)` on the current target. Its arrays are used where they lie."""
    planner, ports = Planner(Settings(threads)), []

    def bound(value):
        if isinstance(value, dict):
            return {name: bound(field) for name, field in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        ports.append(value)
        return planner.port(value.shape, value.dtype, tuple(stride // value.itemsize for stride in value.strides))

    arguments = bound(arguments)
    planner.begin(function.__name__, may_flush=may_flush)
    planner.call(planner.kernel(function, *options), tasks, **arguments)
    planner.finish().run(ports, Workspace())
