"""The memory limit, read from a directory that imitates /proc and /sys."""

import pytest

from driftband.streams.memory_limit import read_memory_limit_bytes

LIMIT = 123 << 20


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/", {"memory.max": LIMIT}),
        ("0::/a/b", {"a/memory.max": LIMIT, "a/b/memory.max": "max"}),
        ("4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": LIMIT}),
        (
            "3:cpu:/b\n4:memory:/a",
            {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/a/memory.limit_in_bytes": LIMIT},
        ),
    ],
    ids=["v2 container", "v2 ancestor", "v1 container", "v1 host"],
)
def test_cgroup_limit_is_found(tmp_path, cgroup, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_memory_limit_bytes(tmp_path) == LIMIT


def test_physical_memory_is_the_limit_without_cgroups(tmp_path):
    assert LIMIT < read_memory_limit_bytes(tmp_path) < 2**50
