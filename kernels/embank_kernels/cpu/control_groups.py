"""The memory limit that Linux's control groups put on this process.

A container sees its own group as the root of the hierarchy. Under Slurm or systemd the process is
in a group further down, and each group above it limits it too. Both versions of the interface may
be mounted at once.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup": "memory.limit_in_bytes", "cgroup2": "memory.max"}


def memory_limits(process: Path = Path("/proc/self")) -> Iterator[int]:
    """The limits of the process's own group, and of each ancestor that is visible."""
    try:
        groups = _own_groups((process / "cgroup").read_text(errors="surrogateescape"))
        mounts = (process / "mountinfo").read_text(errors="surrogateescape")
    except OSError:
        return
    for kind, root, mount_point in _mounts(mounts):
        own = groups.get(kind, root)
        is_below = own.is_relative_to(root) and ".." not in own.parts
        relative = own.relative_to(root) if is_below else PurePosixPath()
        for group in (relative, *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # No limit is written "max".
                yield int((mount_point / group / _LIMIT_FILES[kind]).read_text())


def _own_groups(text: str) -> dict[str, PurePosixPath]:
    """The process's groups, by the type of their file system."""
    groups = {}
    for line in text.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    return groups


def _mounts(text: str) -> Iterator[tuple[str, PurePosixPath, Path]]:
    """For each hierarchy that may limit memory: its type, the group at its top, and its folder."""
    for line in text.splitlines():
        mount, _, file_system = line.partition(" - ")
        kind = file_system.partition(" ")[0]
        options = file_system.rpartition(" ")[2].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and "memory" in options):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            yield kind, PurePosixPath(root), Path(mount_point)


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
