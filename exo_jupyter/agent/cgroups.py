"""Reads the memory that Linux's control groups leave to this process, in a container or a Slurm job."""

import contextlib
from pathlib import Path

# By a line's controllers in /proc/self/cgroup: the folder, the file with the limit, and what counts as used.
# The file cache can be reclaimed, and so does not count.
_VERSIONS = {
    "": (".", "memory.max", ("anon", "shmem")),
    "memory": ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def memory_left(
    root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")
) -> int | None:
    """The least under any group above this process: Slurm limits a job, and its steps lie below that."""
    left = []
    with contextlib.suppress(OSError):  # not Linux
        for _, controllers, own in (line.split(":", 2) for line in memberships.read_text().splitlines()):
            if controllers in _VERSIONS:
                top, limit, counted = _VERSIONS[controllers]
                group = Path(own.lstrip("/"))
                for folder in (root / top / each for each in (group, *group.parents)):
                    with contextlib.suppress(OSError, ValueError, KeyError):  # it is hidden, or has no limit
                        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                        used = sum(int(stat[name]) for name in counted)
                        left.append(max(1, int((folder / limit).read_text()) - used))
    return min(left, default=None)
