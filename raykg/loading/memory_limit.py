"""The memory that this process's container may use."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest limit, in bytes, of this process's cgroup and of those above it. None if there is none."""
    limits = (_read(file).strip() for file in _limit_files(root))
    return min((int(limit) for limit in limits if limit.isdigit()), default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    """A container may have its own group mounted as the top one, and then only the last of a group's files exists."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        folders = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
        yield from (root / "sys/fs/cgroup" / folder / "memory.max" for folder in folders if not controllers)  # v2
        if "memory" in controllers.split(","):  # v1
            yield from (root / "sys/fs/cgroup/memory" / folder / "memory.limit_in_bytes" for folder in folders)


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
