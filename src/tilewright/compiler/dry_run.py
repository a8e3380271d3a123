"""A planner that only follows where results would lie, so that asking about layouts compiles and packs nothing."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tilewright.runtime.array import Array, Shape
from tilewright.runtime.planner import Planner


class DryRun(Planner):
    def kernel(self, function: Callable[..., None], *options: Hashable) -> Any:
        return None

    def call(self, kernel: Any, tasks: int, /, **arguments: Any) -> None:
        pass

    def prepare(
        self,
        source: Array,
        form: Hashable,
        shape: Shape,
        fill: Callable[[Planner, Array], None],
        dtype: np.dtype | None = None,
        is_permutation: bool = False,
    ) -> Array:
        return self.empty(shape, source.dtype if dtype is None else dtype)
