"""What the ops on sequences and optionals share. `support/boxes.py` says how a run holds these containers."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from tilewright.ops.operator import Operator, Spec

BOX = Spec(np.dtype(object), ())


class Interpreted(Operator):
    """An op that Python runs between plans. It has no `evaluate`, so it is never computed in advance."""

    is_dynamic = True

    execute: ClassVar[Callable[..., Any]]
    """Runs the op on NumPy arrays and boxes. A result may share memory with an input, so neither is ever changed."""
