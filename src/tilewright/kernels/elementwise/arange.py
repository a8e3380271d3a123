"""Makes evenly spaced numbers."""

import numpy as np

from tilewright.jit import FLOAT64, Builder
from tilewright.kernels.loops import share


def arange(k: Builder, dtype: np.dtype) -> None:
    """out[i] = start + i * step. Floats are computed in float64, and rounded once. A task takes `each` elements."""
    wide = FLOAT64 if dtype.kind == "f" else dtype
    out = k.tensor("out", dtype, 1)
    start = k.tensor("start", dtype, 0).load().astype(wide)
    step = k.tensor("step", dtype, 0).load().astype(wide)
    each = k.size("each")
    with k.loop(*share(k, k.task, each, out.shape[0])) as i:
        out.store(i, value=(start + i.astype(wide) * step).astype(dtype))
