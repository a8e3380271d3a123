"""The version of the form in which models and layers are pickled."""

from typing import Any

from tilewright.errors import UnsupportedError

VERSION = 1


def versioned(**state: Any) -> dict[str, Any]:
    """`state` with the version added. It must hold what the object was made from, and nothing of this CPU."""
    return {"version": VERSION, **state}


def check_version(kind: str, state: dict[str, Any]) -> None:
    if (version := state.get("version")) != VERSION:
        raise UnsupportedError(
            f"This {kind} was pickled in format {version!r}, but this release of Tilewright reads format {VERSION}."
        )
