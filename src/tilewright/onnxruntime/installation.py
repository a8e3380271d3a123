"""Makes the name `onnxruntime` stand for this package."""

import sys
import warnings
from typing import Any

from tilewright.onnxruntime.environment import VERSION

_OURS, _THEIRS = "tilewright.onnxruntime", "onnxruntime"


def install() -> None:
    """Make `import onnxruntime` give `tilewright.onnxruntime` in this process. Calling it again changes nothing."""
    present = sys.modules.get(_THEIRS)
    if present is sys.modules[_OURS]:
        return
    if hasattr(present, "InferenceSession"):
        warnings.warn(
            "onnxruntime was imported before install(), and the modules that hold it will go on using it.",
            RuntimeWarning,
            stacklevel=2,
        )
    for name in _loaded(_THEIRS):
        del sys.modules[name]
    # Every submodule is loaded by now. One imported anew under the other name would have classes of its own.
    for name in _loaded(_OURS):
        sys.modules[_THEIRS + name.removeprefix(_OURS)] = sys.modules[name]
    sys.meta_path.append(_VersionFinder())


def _loaded(package: str) -> list[str]:
    return [name for name in list(sys.modules) if name == package or name.startswith(f"{package}.")]


class _VersionFinder:
    """Answers `importlib.metadata.version("onnxruntime")` where the real one is absent: libraries test for it so."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[Any]:
        if getattr(context, "name", None) != _THEIRS:
            return []
        from importlib.metadata import Distribution  # The caller has loaded it. Other programs need not.

        class StandIn(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: {_THEIRS}\nVersion: {VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(f"Tilewright stands in for {_THEIRS}, and has no file {path}.")

        return [StandIn()]
