"""The memory limits of Linux control groups, which containers and Slurm use and psutil ignores."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROCESS_DIRECTORY = Path("/proc/self")


class MemoryLimit(NamedTuple):
    total_bytes: int
    free_bytes: int


def list_memory_limits() -> Iterator[MemoryLimit]:
    """Yields the limits of this process's cgroup and of its ancestors."""
    with contextlib.suppress(OSError, ValueError):
        for directory in _list_memory_cgroups():
            # A cgroup without the memory controller lacks these files.
            with contextlib.suppress(OSError, ValueError):
                yield from _read_limits(directory)


def _list_memory_cgroups() -> Iterator[Path]:
    memberships: dict[str, Path] = {}
    for line in (PROCESS_DIRECTORY / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), Path(path))
    for line in (PROCESS_DIRECTORY / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        if file_system.startswith("cgroup2 "):
            cgroup_path = memberships.get("")
        elif file_system.startswith("cgroup ") and "memory" in file_system.split()[-1].split(","):
            cgroup_path = memberships.get("memory")
        else:
            continue
        # In a container, the mount's root is often the container's own cgroup.
        root, mount_point = (Path(_unescape_octal(field)) for field in mount.split()[3:5])
        if cgroup_path and cgroup_path.is_relative_to(root):
            relative_path = cgroup_path.relative_to(root)
            yield from (mount_point / path for path in (relative_path, *relative_path.parents))


def _unescape_octal(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_limits(directory: Path) -> Iterator[MemoryLimit]:
    """Yields the memory limits of the cgroup (v2 or v1) at `directory`."""

    def read_file(name: str) -> str:
        return (directory / name).read_text().strip()

    statistics: dict[str, str] = {}
    # Some sandboxes provide only the limit and the usage.
    with contextlib.suppress(OSError):
        statistics = dict(line.split() for line in read_file("memory.stat").splitlines())
    if (directory / "memory.max").exists():
        used_bytes, prefix = int(read_file("memory.current")), ""
        limits = [read_file(x) for x in ("memory.max", "memory.high") if (directory / x).exists()]
    else:
        used_bytes, prefix = int(read_file("memory.usage_in_bytes")), "total_"
        # `hierarchical_memory_limit` includes ancestors that are not mounted.
        limits = [
            read_file("memory.limit_in_bytes"),
            statistics.get("hierarchical_memory_limit", "max"),
        ]
    # The kernel evicts the page cache before it kills a process, so `used_bytes` excludes it.
    # These statistics exclude shared memory.
    reclaimable_keys = f"{prefix}active_file", f"{prefix}inactive_file", "slab_reclaimable"
    used_bytes = max(0, used_bytes - sum(int(statistics.get(name, 0)) for name in reclaimable_keys))
    yield from (MemoryLimit(int(x), max(0, int(x) - used_bytes)) for x in limits if x != "max")
