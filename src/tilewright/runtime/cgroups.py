"""Finds the Linux control groups that limit this process, under cgroup v1 or v2."""

import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Group(NamedTuple):
    folder: Path
    version: int


def groups(controller: str, root: Path, membership: Path) -> list[Group]:
    """This process's group and its parents. In a container, only the outermost folder may exist."""
    if sys.platform != "linux":
        return []
    found: list[Group] = []
    for line in read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, version = (root / controller, 1) if controllers else (root, 2)
            found += [Group(top / str(level).lstrip("/"), version) for level in (Path(group), *Path(group).parents)]
    return found


def read(path: Path) -> str:
    """The text of one of the kernel's files, or an empty string if this system lacks the file."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
