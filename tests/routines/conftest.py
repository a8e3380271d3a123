import numpy as np
import pytest

from tilewright.runtime.planner import Planner, Settings
from tilewright.runtime.workspace import Workspace


@pytest.fixture
def execute(target):
    """Calls `lower(planner, *ports)` with a port for each array, and runs the plan on them."""

    def execute(lower, *arrays: np.ndarray):
        planner = Planner(Settings(threads=2, target=target))
        lower(planner, *(planner.port(x.shape, x.dtype, tuple(s // x.itemsize for s in x.strides)) for x in arrays))
        planner.finish().run(arrays, Workspace())

    return execute
