"""Finds and imports the real onnxruntime package, also while its name stands for this one."""

import builtins
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.support.forking import lock

NAME = "onnxruntime"
REDIRECT = Path(__file__).parent / "redirect"
"""The folder that `tilewright exec` puts on the path."""
_ALIAS = "_real_onnxruntime"


def find(name: str = NAME) -> ModuleSpec | None:
    """Find the real package's module of this name, without importing it."""
    parent, _, _ = name.rpartition(".")
    if parent:
        package = find(parent)
        return PathFinder.find_spec(name, package.submodule_search_locations or []) if package else None
    folders = [folder for folder in sys.path if Path(folder) != REDIRECT]
    specs = (finder.find_spec(NAME, folders) for finder in sys.meta_path)
    return next((spec for spec in specs if spec and spec.origin and spec.submodule_search_locations), None)


def has_file(path: str) -> bool:
    """Whether this is one of the real package's source files. Its tools import each other under many names."""
    spec = find()
    return spec is not None and Path(path).resolve().is_relative_to(Path(str(spec.origin)).resolve().parent)


def set_aside(package: ModuleType) -> None:
    """Keep the real package when it loses its name. Its compiled module cannot be loaded twice in a process."""
    sys.modules.setdefault(_ALIAS, package)


def load() -> ModuleType | None:
    """The real package, or None if it is not installed."""
    with lock:
        if _ALIAS in sys.modules:
            return sys.modules[_ALIAS]
        if (spec := find()) is None:
            return None
        if (named := importlib.util.find_spec(NAME)) is not None and named.origin == spec.origin:
            return importlib.import_module(NAME)
        # It is imported under an alias. Under its own name, another thread's `import onnxruntime` could get it.
        finder = _AliasFinder(Path(str(spec.origin)))
        sys.meta_path.insert(0, finder)
        return importlib.import_module(_ALIAS)


class _AliasFinder:
    """Finds the real package and its modules under the alias."""

    def __init__(self, init_file: Path) -> None:
        self._init_file = init_file

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == _ALIAS:
            spec = importlib.util.spec_from_file_location(name, self._init_file)
        else:
            spec = PathFinder.find_spec(name, path) if name.startswith(f"{_ALIAS}.") else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _AliasLoader(name, spec.loader.path)
        return spec


class _AliasLoader(SourceFileLoader):
    """Runs a module so that its own `import onnxruntime...` statements reach the alias."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_by_alias}
        super().exec_module(module)


def _import_by_alias(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    if level == 0 and name.partition(".")[0] == NAME:
        name = _ALIAS + name.removeprefix(NAME)
    return builtins.__import__(name, globals, locals, fromlist, level)
