"""Lets a package import each of its public names on first use, so that a program pays only for what it calls."""

import importlib
import importlib.util
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.support.forking import imported

IMPORT_TIME = time.time()
"""When the package was imported. Its other modules may be read from their files at any later moment."""


def lazy_exports(
    package: str, names_by_module: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. Its submodules are found as attributes too."""
    modules = {name: module for module, names in names_by_module.items() for name in names}
    namespace = vars(sys.modules[package])

    def get_attribute(name: str) -> Any:
        if name in modules:
            namespace[name] = getattr(imported(modules[name]), name)
            return namespace[name]
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get_attribute, lambda: sorted({*namespace, *modules})
