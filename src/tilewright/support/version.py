"""The release. `pyproject.toml` states it too."""

VERSION = "0.1.0"
