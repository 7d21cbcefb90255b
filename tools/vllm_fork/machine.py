"""How much this machine can do at once."""

import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def jobs(gibibytes_each: int) -> int:
    """Return how many jobs to run: one for each usable core, as far as the memory goes."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # No limit is written as "max".
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return max(1, min(len(os.sched_getaffinity(0)), memory // (gibibytes_each << 30)))
