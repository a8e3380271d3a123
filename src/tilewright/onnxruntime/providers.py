"""ONNX Runtime's execution providers, of which Tilewright is the one for the CPU."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.errors import InvalidArgumentError
from tilewright.onnxruntime.errors import WrongType

__all__ = ["get_all_providers", "get_available_providers"]

CPU = "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions = Sequence[dict[Any, Any]] | None


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def check_providers(providers: Providers, options: ProviderOptions) -> None:
    """As in ONNX Runtime, a provider that is not available draws a warning, and the CPU takes its place."""
    if providers is None:
        return
    if not isinstance(providers, Sequence):
        kind = InvalidArgumentError if isinstance(providers, Iterable) else WrongType
        raise kind(f"providers is {providers!r}, but must be a sequence.")
    entries: list[Any] = [providers] if isinstance(providers, str) else list(providers)
    if options is not None:
        if not isinstance(options, Sequence) or len(options) != len(entries):
            raise InvalidArgumentError(f"provider_options is {options!r}, but must hold one dict for each provider.")
        entries = list(zip(entries, options))
    for entry in entries:
        match entry:
            case str(name) | (str(name), dict()):
                if name != CPU:
                    message = f"Specified provider {name!r} is not in available provider names. Tilewright has {CPU!r}."
                    warnings.warn(message, stacklevel=3)
            case _:
                raise InvalidArgumentError(f"A provider is {entry!r}, but must be a name or a (name, dict) tuple.")
