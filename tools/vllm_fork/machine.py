"""How much this machine can do at once."""

import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def jobs(gibibytes_each: int, spare: int = 0) -> int:
    """Return how many jobs to run: one for each usable core and `spare` more, as memory allows."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # No limit is written as "max".
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    return max(1, min(len(os.sched_getaffinity(0)) + spare, memory // (gibibytes_each << 30)))
