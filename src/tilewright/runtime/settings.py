"""What all the plans of one model or layer share."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.jit import Target, current_target
from tilewright.runtime.precision import Precision
from tilewright.runtime.template import Template


class Packings(NamedTuple):
    """Collects the calls that pack weights, for a file that makes those calls when it is loaded."""

    can_run: bool
    """Whether this CPU runs the target. If not, the packed arrays are left unwritten."""
    by_array: dict[int, tuple[np.ndarray, Template]]
    """Each packed array and the template that writes it to its one port, by the array's `id`."""


@dataclass(frozen=True)
class Settings:
    """The options, the threads and the target that plans are made for."""

    threads: int
    exact: bool = False
    tune: bool = False
    target: Target = field(default_factory=current_target)
    precision: Precision = "float32"
    packings: Packings | None = field(default=None, compare=False)
