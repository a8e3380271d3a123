"""One call of `tw.conv` or its family. On small arrays, nearly all of its time would go to Python."""

import pickle
from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any, TypeAlias

import numpy as np

from tilewright.layers.options import environment
from tilewright.layers.stack import Recipe, shared_stack
from tilewright.runtime.machine import Replay

Keywords: TypeAlias = tuple[Any, ...]
"""Some of the caller's keywords, not yet checked, in the order of the function that checks them."""
Prepare: TypeAlias = Callable[..., tuple[Recipe, Sequence[np.ndarray]]]
"""From a call's keywords and then its arrays, as the caller gave them, to its recipe and the checked arrays."""

# On more bytes than this, the 2 µs that a replay saves hardly show. A larger result gains more from being aligned.
_MOST_INPUT_BYTES = 1 << 20
_MOST_RESULT_BYTES = 32 << 10
_MOST_REPLAYS = 256

_layout_of = attrgetter("__class__", "dtype", "shape", "strides")
_replays: dict[tuple[Any, ...], Replay] = {}


def call(prepare: Prepare, keywords: Keywords, given: tuple[Any, ...], out: Any) -> np.ndarray:
    """Check and run a call. If it is small, and like an earlier one in all but the arrays' values, replay that one."""
    key = None
    if out is None and type(given[0]) is np.ndarray:
        try:
            # The keywords are pickled for the reason that `remembered` gives.
            key = (prepare, pickle.dumps(keywords), environment(), *map(_layout_of, given))
            replay = _replays.get(key)
        except Exception:  # The caller's objects may lack those attributes, and their pickling may raise anything.
            key = replay = None
        if replay is not None and (replayed := replay.run(given)) is not None:
            return replayed

    recipe, arrays = prepare(keywords, *given)
    result = recipe.run(arrays, out)
    is_small = result.nbytes <= _MOST_RESULT_BYTES and sum([x.nbytes for x in arrays]) <= _MOST_INPUT_BYTES
    if key is not None and is_small and all(map(is_, given, arrays)) and not recipe.reads_values:
        if len(_replays) >= _MOST_REPLAYS:
            _replays.clear()
        if replay := shared_stack(recipe).replay(arrays, result):
            _replays[key] = replay
    return result
