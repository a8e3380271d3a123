"""Finds torch's OpenMP threads, so that one pool runs both its kernels and ours."""

import ctypes
from functools import cache

import torch

from tilewright.runtime.openmp import OpenMPTeam
from tilewright.runtime.workspace import Workspaces


def workspaces() -> Workspaces:
    """Arenas whose runs use torch's threads, or Tilewright's own if those cannot be reached."""
    return Workspaces(_team())


@cache
def _team() -> OpenMPTeam | None:
    if not torch.backends.openmp.is_available():
        return None
    try:
        # A library's symbols include those of the libraries that it loads, so this is the runtime that torch uses.
        return OpenMPTeam(ctypes.CDLL(torch._C.__file__))
    except (AttributeError, OSError):
        return None
