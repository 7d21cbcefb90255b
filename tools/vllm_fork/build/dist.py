"""The output folder: the patchset's wheels, the last one's constraints, and no older wheel."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from vllm_fork import console, process, storage
from vllm_fork.build import version, wheel_info
from vllm_fork.errors import ForkError
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset

CONSTRAINTS = "constraints.txt"


def constraint(ours: str) -> str:
    """Return the text of the constraints file that holds an install to this version."""
    return f"{VLLM}=={ours}\n"


def publish(wheel: Path, patchset: Patchset, write: Callable[[Path], None]) -> None:
    """Have `write` produce the wheel, and only then change what the folder shows."""
    label = patchset.config.label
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
                if found and found != current and not _is_another_variant(other, patchset):
                    other.unlink()
                    console.say(f"Removed {other.name}, which this build supersedes.")
                elif found and other != wheel:
                    console.say(f"{other.name} is here too: install by full name, not with a *.")


def _is_another_variant(file: Path, patchset: Patchset) -> bool:
    """Whether a wheel is of the same patchset, and was built with other options."""
    try:
        other = wheel_info.read(file)
    except ForkError:
        return False
    ours = patchset.config.variant
    if str(other.variant) == str(ours):
        return False
    if other.variant:
        return other.variant.patchset == (ours.patchset if ours else version.digest(patchset))
    # The digest of a default wheel from source covers its mode, so it cannot be told stale here.
    return other.mode != version.SPLICE or (ours is not None and other.digest == ours.patchset)
