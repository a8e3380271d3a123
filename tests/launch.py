"""Runs one kernel on NumPy arrays."""

import numpy as np

from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


def launch(function, *options, tasks=1, threads=1, may_flush=False, **arguments):
    """Run `function(k, *options)` on the current target. Its arrays are used where they lie."""
    planner, ports = Planner(Settings(threads)), []
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            strides = tuple(stride // value.itemsize for stride in value.strides)
            arguments[name] = planner.port(value.shape, value.dtype, strides)
            ports.append(value)
    planner.begin(function.__name__, may_flush=may_flush)
    planner.call(planner.kernel(function, *options), tasks, **arguments)
    planner.finish().run(ports, Workspace())
