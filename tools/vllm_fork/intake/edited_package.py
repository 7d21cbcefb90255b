"""Turn what was done to an installed package into a patch of the source."""

import base64
import os
import platform
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vllm_fork import console, git, storage
from vllm_fork.build import official, vendoring
from vllm_fork.build.official import FETCHED_FOLDERS, OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File, is_leftover, read_at_most
from vllm_fork.git import Entry, Repository
from vllm_fork.intake import exclusions, subjects
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.tree import blob_id, file_id
from vllm_fork.patchset import series
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Description
from vllm_fork.series import stack
from vllm_fork.sync import store
from vllm_fork.sync.archive import is_compiled
from vllm_fork.text import saved_like


@dataclass(frozen=True)
class Edit:
    """A changed file. It is read only once it is wanted, since a stray one may be huge."""

    location: Path
    executable: bool

    @cached_property
    def blob(self) -> str:
        return file_id(self.location)


Edits = Mapping[str, Edit | None]
"""The files that differ, by their path in the repository. None is one that is gone."""

# Such as engine.py.backup, engine.py.2026-01-01 and engine.py_old; and markers such as .patched.
_BACKUP = re.compile(
    r".*\.py[._-][^/]*(?<!\.py)|.*\.(backup|old|\w*orig(inal)?|save|tmp)|.*[._-]bak[._-][^/]*(?<!\.py)"
    r"|.*/\.[^/]*|.*/\.(git|ipynb_checkpoints|\w+_cache)/.*"
)


def require_installed(pin: Pin, option: str) -> None:
    if pin.vendor:
        raise ForkError(f"{option} reads an installed vLLM, so it cannot add to {pin.name}.")


def source_of(repository: Repository, pin: Pin, commit: str) -> dict[str, Entry]:
    """Return those files of a commit that are installed under the same path."""
    return repository.entries(commit) if pin.is_package else repository.entries(commit, f"{VLLM}/")


def open_official_wheel(pin: Pin) -> AbstractContextManager[OfficialWheel]:
    """Open the wheel for this machine, or else any that the pin has."""
    architecture = platform.machine()
    if architecture not in pin.wheels:
        architecture = next(iter(pin.wheels), architecture)
    return official.open_wheel(official.resolve_artifact(pin, architecture))


def list_files(folder: Path, prefix: str = "", above: Sequence[Path] = ()) -> dict[str, Path]:
    """Return the files under a folder by relative path, without bytecode. Links are followed."""
    real = folder.resolve()
    if any(visited.is_relative_to(real) for visited in above):
        console.warn(f"{folder} is a link to a folder that it lies in, and is left out.")
        return {}
    files = {}
    for path in folder.iterdir():
        if path.is_file():
            files[prefix + path.name] = path
        elif path.is_dir() and path.name not in ("__pycache__", ".git"):
            files |= list_files(path, f"{prefix}{path.name}/", [*above, real])
    return files


def other_packages(fork: Fork) -> dict[str, File]:
    """Return the overlay and the vendored packages, which the wheel has beside vLLM."""
    patchset = fork.load()
    files = dict(patchset.overlay)
    for name, pin in patchset.config.pins.items():
        if pin.vendor:
            files |= vendoring.files(stack.squash(store.ensure(pin), pin, patchset.series[name]))
    return files


def record_hash(file: Path) -> str:
    """Return a file's checksum as `RECORD` writes it."""
    digest = base64.urlsafe_b64encode(bytes.fromhex(storage.sha256_of(file)))
    return f"sha256={digest.decode().rstrip('=')}"


def describe_install(release: Pin) -> Description:
    """Return the description of a patch that is taken from an edited install."""
    body = f"Taken from an installed {release} that was edited in place."
    return Description(git.NAME, git.EMAIL, git.DATE, "", body)


def is_as_in_wheel(file: Path, wheel: OfficialWheel, path: str) -> bool:
    """Return whether a file has the content of the wheel's member, without holding either."""
    if path not in wheel.members or file.stat().st_size != wheel.members[path].file_size:
        return False
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum == wheel.members[path].CRC


def is_built(path: str, source: Mapping[str, Entry], wheel: OfficialWheel) -> bool:
    """Return whether a file comes from upstream's build, and not from its source."""
    if path in source:
        return False
    if path in wheel.members or is_compiled(path):
        return True
    for folder in FETCHED_FOLDERS:
        project, is_folder, _ = path.removeprefix(folder).partition("/")
        if path.startswith(folder) and is_folder:
            return not any(name.startswith(f"{folder}{project}/") for name in source)
    return False


def as_patch(
    pin: Pin,
    start: str,
    wheel: OfficialWheel,
    edits: Edits,
    exclude: Sequence[str],
    description: Description,
    stem: str | None = None,
) -> AppliedPatches:
    """Return the edits as one patch on the commit `start`, or none if nothing is left of them.

    A description with no subject gets one that names the files.
    """
    repository = store.ensure(pin)
    applied = AppliedPatches(pin, start, repository.tree_of(start))
    source = source_of(repository, pin, start)
    wanted = {}
    for path, file in sorted(edits.items()):
        if exclusions.covers(exclude, path):
            applied.excluded.append(path)
        elif path not in source and path not in wheel.members and _is_leftover(path):
            applied.leftovers.append(path)
        else:
            wanted[path] = file
    _require_source([path for path in wanted if is_built(path, source, wheel)])

    entries: dict[str, Entry | None] = {}
    converted = []
    for path, file in wanted.items():
        if file is None:
            entries[path] = None
            continue
        saved = read_at_most(file.location, series.MAX_PATCH_BYTES)
        content = saved_like(repository.content(source.get(path)), saved)
        if content != saved:
            converted.append(path)
        blob = blob_id(content)
        if path not in source or blob != source[path].id:
            blob = repository.store(content)
        entries[path] = Entry(git.EXECUTABLE if file.executable else git.FILE, blob)
    if converted:
        console.say(f"These keep the line ends and encoding of the source:{itemize(converted)}")
    with stack.scratch_index(repository) as index:
        tree = index.put(start, entries)
    if changes := repository.changes(start, tree):
        subject = description.subject or subjects.of_paths([change.path for change in changes])
        applied.commit(repository, tree, replace(description, subject=subject), stem or subject)
    return applied


def _is_leftover(path: str) -> bool:
    return is_leftover(path) or bool(_BACKUP.fullmatch(path))


def _require_source(built: Iterable[str]) -> None:
    if paths := list(built):
        globs = paths if len(paths) <= 3 else [f"{os.path.commonpath(paths)}/*"]
        options = exclusions.as_options(globs) if globs != [f"{VLLM}/*"] else "--exclude GLOB"
        raise ForkError(
            "These files were changed, but they are not in the source: they are compiled, or "
            f"upstream's build generates or fetches them:{itemize(paths, len(paths))}",
            f"A series can change only what is in the source. To take the rest, add {options}.",
        )
