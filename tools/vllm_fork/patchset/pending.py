"""Change several files of a patchset together, even if the process is killed midway.

The new contents are staged in `.pending/`. Writing the plan there is the point of no return:
before it, recovery discards the folder, and after it, recovery finishes the job.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from vllm_fork import process, records, storage
from vllm_fork.filetree import is_inside_tree

_PENDING = ".pending"
_PLAN = "plan.json"


def commit(folder: Path, changes: Mapping[str, bytes | None]) -> None:
    """Write each file, or delete it where the content is None. The caller holds the lock."""
    pending = folder / _PENDING
    with process.uninterrupted():
        try:
            pending.mkdir()
            for number, content in enumerate(changes.values()):
                if content is not None:
                    _write_durably(pending / str(number), content)
            plan = [[path, content is not None] for path, content in changes.items()]
            with storage.staged(pending / _PLAN) as draft:
                _write_durably(draft, records.encode(plan))
        finally:
            recover(folder)


def recover(folder: Path) -> None:
    """Finish a change that had passed its point of no return, and discard any other."""
    pending = folder / _PENDING
    if not pending.exists():
        return
    if (pending / _PLAN).exists():
        remedy = f"Delete {pending}, and check the patchset with `git status`."
        plan = records.read(pending / _PLAN, list[tuple[str, bool]], remedy)
        if outside := [path for path, _ in plan if not is_inside_tree(path)]:
            raise records.UnreadableRecord(pending / _PLAN, f"it names {outside[0]}", remedy)
        for number, (path, is_written) in enumerate(plan):
            if not is_written:
                (folder / path).unlink(missing_ok=True)
            elif (pending / str(number)).exists():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(pending / str(number), folder / path)
    storage.remove(pending)


def _write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
