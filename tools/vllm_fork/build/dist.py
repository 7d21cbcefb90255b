"""The output folder: the current wheel, its constraints file, and no older wheel of ours."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from vllm_fork import console, process, storage
from vllm_fork.build import version
from vllm_fork.patchset.config import VLLM

CONSTRAINTS = "constraints.txt"


def constraint(ours: str) -> str:
    """Return the text of the constraints file that holds an install to this version."""
    return f"{VLLM}=={ours}\n"


def publish(wheel: Path, label: str, write: Callable[[Path], None]) -> None:
    """Have `write` produce the wheel, and only then change what the folder shows."""
    folder, current = wheel.parent, version.in_file_name(wheel.name, label)
    with storage.locked(folder), ExitStack() as drafts:
        for abandoned in folder.glob(f".{VLLM}-*.whl.*.partial"):
            storage.remove(abandoned)
        constraints = drafts.enter_context(storage.staged(folder / CONSTRAINTS))
        constraints.write_text(constraint(str(current)))
        write(drafts.enter_context(storage.staged(wheel)))
        with process.uninterrupted():
            drafts.close()
            for other in sorted(folder.iterdir()):
                found = version.in_file_name(other.name, label)
                if found and found != current:
                    other.unlink()
                    console.say(f"Removed {other.name}, which this build supersedes.")
                elif found and other != wheel:
                    console.say(f"{other.name} is here too: install by full name, not with a *.")
