"""Makes the name `onnxruntime` stand for this package. The real package's tools stay importable under it."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from tilewright.onnxruntime import real
from tilewright.onnxruntime.environment import VERSION
from tilewright.onnxruntime.errors import not_offered

_OURS = "tilewright.onnxruntime"
_THEIRS = real.NAME


def install() -> None:
    """Make `import onnxruntime` give `tilewright.onnxruntime` in this process. Calling it again changes nothing."""
    if _is_installed():
        return
    present = sys.modules.get(_THEIRS)
    if present is not None and hasattr(present, "InferenceSession"):
        warnings.warn(
            "onnxruntime was imported before install(), and the modules that hold it will go on using it.",
            RuntimeWarning,
            stacklevel=2,
        )
        real.set_aside(present)
    for name in _loaded(_THEIRS):
        del sys.modules[name]
    # Every submodule is loaded by now. One imported anew under the other name would have classes of its own.
    for name in _loaded(_OURS):
        sys.modules[_THEIRS + name.removeprefix(_OURS)] = sys.modules[name]
    sys.meta_path.append(_LastResortFinder())


def submodule_getter(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for one of our packages, which lets `from onnxruntime import quantization` work.

    Python looks for that submodule under the package's own name, which is not `onnxruntime`.
    """

    def get(name: str) -> Any:
        if _is_installed() and name.isidentifier() and not name.startswith("__") and real.find(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise not_offered(package, name)

    return get


def _is_installed() -> bool:
    return sys.modules.get(_THEIRS) is sys.modules[_OURS]


def _loaded(package: str) -> list[str]:
    return [name for name in list(sys.modules) if name == package or name.startswith(f"{package}.")]


class _LastResortFinder:
    """An import finder that comes last, so that Python asks it only for what no other finder has."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """A submodule that only the real package has, such as `onnxruntime.quantization`."""
        return real.find(name) if name.startswith(f"{_THEIRS}.") else None

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Answer `importlib.metadata.version("onnxruntime")`, by which libraries test whether it is installed."""
        if getattr(context, "name", None) != _THEIRS:
            return []
        from importlib.metadata import Distribution  # The caller has loaded it. Other programs need not.

        return [Distribution.at(real.REDIRECT / f"{_THEIRS}-{VERSION}.dist-info")]
