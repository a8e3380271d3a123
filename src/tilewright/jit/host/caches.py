"""What every system says of a cache."""

from typing import NamedTuple


class Cache(NamedTuple):
    level: int
    size: int
    line_bytes: int
    cores: int
    """The physical cores that share it. Apple's chips and Intel's efficiency cores share their L2."""
