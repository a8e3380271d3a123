"""How many helper processes may compile a plan's kernels."""

from contextlib import AbstractContextManager

from tilewright.jit.kernel import compiling_together
from tilewright.runtime.headroom import headroom
from tilewright.runtime.threads import usable_cores

# A network has about this many large kernels, so more helpers would find no work.
_MOST_HELPERS = 7
# Twice what a helper takes, so that the weights, which are being packed meanwhile, keep their room.
_HELPER_BYTES = 256 << 20


def compiling_in_parallel(threads: int) -> AbstractContextManager[None]:
    """Kernels that are compiled inside may use as many cores as a run on `threads` threads."""
    return compiling_together(lambda: _count_helpers(threads))


def _count_helpers(threads: int) -> int:
    helpers = min(threads - 1, usable_cores() - 1, _MOST_HELPERS)
    if helpers and (room := headroom()):
        return min(helpers, room.size // _HELPER_BYTES)
    return helpers
