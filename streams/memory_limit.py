"""Reads how much memory this process may use."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def read_memory_limit_bytes(root: Path = Path("/")) -> int:
    """Return the least of physical memory, the cgroup limits and the address space that is left.

    Parameters
    ----------
    root : Path
        The directory that holds `proc` and `sys`.
    """
    page_bytes = os.sysconf("SC_PAGE_SIZE")
    limits = [os.sysconf("SC_PHYS_PAGES") * page_bytes]
    with suppress(OSError):  # Only Linux has these files.
        limits += _read_cgroup_limits(root)
        address_space_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space_bytes != resource.RLIM_INFINITY:
            mapped_pages, resident_pages = (root / "proc/self/statm").read_text().split()[:2]
            unused_bytes = (int(mapped_pages) - int(resident_pages)) * page_bytes
            limits.append(address_space_bytes - unused_bytes)
    return min(limits)


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limit of the process's cgroup and of each ancestor, in version 1 or 2."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, file_name = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        elif not controllers:
            mount, file_name = "sys/fs/cgroup", "memory.max"
        else:
            continue
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            # A container sees only part of the path, and no limit is written as "max".
            with suppress(OSError, ValueError):
                yield int((root / mount / directory / file_name).read_text())
