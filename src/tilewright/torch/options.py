"""Checks the `options` and the `mode` that `torch.compile` hands to the backend."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from tilewright.errors import InvalidArgumentError
from tilewright.runtime.planner import Settings
from tilewright.runtime.precision import checked_precision

_NAMES = ("exact", "frozen", "precision", "tune")
# Inductor's modes. Programs pass them to any backend.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Options(NamedTuple):
    settings: Settings
    frozen: bool
    """Whether the caller promises to make no edit of a weight that torch does not count."""


def checked_options(options: Mapping[str, Any], mode: Any) -> Options:
    if mode not in (None, *_MODES):
        raise InvalidArgumentError(f"mode is {mode!r}, but must be one of {', '.join(_MODES)}. None has any effect.")
    for name, value in options.items():
        if name not in _NAMES:
            raise InvalidArgumentError(f"There is no option {name!r}. Tilewright takes {', '.join(_NAMES)}.")
        if name != "precision" and value not in (True, False):
            raise InvalidArgumentError(f"The option {name!r} is {value!r}, but must be True or False.")
    exact = bool(options.get("exact"))
    precision = checked_precision(options.get("precision", "float32"), exact, "The option 'precision'")
    settings = Settings(torch.get_num_threads(), exact, bool(options.get("tune")), precision=precision)
    return Options(settings, bool(options.get("frozen")))
