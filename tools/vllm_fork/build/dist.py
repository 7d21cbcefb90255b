"""The output folder: the patchset's wheels and deltas, the last constraints, and nothing older."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from vllm_fork import console, process, storage
from vllm_fork.build import version, wheel_info
from vllm_fork.build.official import architecture_of
from vllm_fork.errors import ForkError
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import Patchset

CONSTRAINTS = "constraints.txt"
DELTA_SUFFIX = ".pyz"


def constraint(wheel_version: str) -> str:
    """Return the text of the constraints file that holds an install to this version."""
    return f"{VLLM}=={wheel_version}\n"


def publish(
    writers: Mapping[Path, Callable[[Path], None]], patchset: Patchset, keep_others: bool
) -> None:
    """Have each wheel written, and only then change what the folder shows. vLLM's is the first.

    With `keep_others`, the folder is one that the user named, and loses nothing.
    """
    label, wheel = patchset.config.label, next(iter(writers))
    folder, current = wheel.parent, version.in_file_name(wheel.name, label)
    folder.mkdir(parents=True, exist_ok=True)
    with storage.locked_folder(folder), ExitStack() as drafts:
        for project in (path.name.partition("-")[0] for path in writers):
            for abandoned in folder.glob(f".{project}-*.*.partial"):
                storage.remove(abandoned)
        if keep_others and _is_someone_elses(folder / CONSTRAINTS):
            console.warn(f"{folder / CONSTRAINTS} is not a build's, and stays as it is.")
        else:
            constraints = drafts.enter_context(storage.staged(folder / CONSTRAINTS))
            constraints.write_text(constraint(str(current)))
        for path, write in writers.items():  # They appear in reverse, so vLLM's never lacks one.
            write(drafts.enter_context(storage.staged(path)))
        with process.uninterrupted():
            drafts.close()
            for other in sorted(folder.iterdir()):
                other_version = version.in_file_name(other.name, label)
                if other_version is None or other == wheel:
                    continue
                if keep_others or other_version == current or _is_current(other, wheel, patchset):
                    console.say(f"{other.name} is here too: install by full name, not with a *.")
                else:
                    other.unlink()
                    console.say(f"Removed {other.name}, which this build supersedes.")
            if not keep_others:
                _remove_deltas_without_wheels(folder, label)
                _remove_unrequired_packages(folder, label)


def _remove_unrequired_packages(folder: Path, label: str) -> None:
    wheels = sorted(folder.glob("*.whl"))
    unrequired = [path for path in wheels if version.is_of_package(path.name, label)]
    for path in wheels:
        if unrequired and version.in_file_name(path.name, label):
            with suppress(ForkError):
                required = wheel_info.read(path).paths
                unrequired = [other for other in unrequired if other not in required]
    for path in unrequired:
        path.unlink()
        console.say(f"Removed {path.name}, which this build supersedes.")


def _remove_deltas_without_wheels(folder: Path, label: str) -> None:
    for delta in sorted(folder.glob(f"*{DELTA_SUFFIX}")):
        wheel = delta.with_suffix(".whl")
        if version.in_file_name(wheel.name, label) and not wheel.exists():
            delta.unlink()
            console.say(f"Removed {delta.name}, which this build supersedes.")


def _is_someone_elses(constraints: Path) -> bool:
    if not constraints.exists():
        return False
    return not re.fullmatch(rb"vllm==\S+\+\S+\.g[0-9a-f]+\s*", constraints.read_bytes())


def _is_current(file: Path, wheel: Path, patchset: Patchset) -> bool:
    """Whether a wheel is of the same patchset, with other options or for another machine."""
    try:
        other = wheel_info.read(file)
    except ForkError:
        return False
    variant = patchset.config.variant
    if str(other.variant) == str(variant):
        return architecture_of(file.name) != architecture_of(wheel.name) and other.is_from(patchset)
    if other.variant:
        return other.variant.patchset == (variant.patchset if variant else version.digest(patchset))
    # The digest of a default wheel from source covers its mode, so it cannot be told stale here.
    return other.mode != version.SPLICE or (
        variant is not None and other.digest == variant.patchset
    )
