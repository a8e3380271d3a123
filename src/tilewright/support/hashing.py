"""SHA-256, imported on first need. OpenSSL takes 4 ms to load, and a start from a `.tw` file needs none of it."""

from typing import Any

from tilewright.support.forking import imported


def sha256(data: bytes = b"") -> Any:
    return imported("hashlib").sha256(data)
