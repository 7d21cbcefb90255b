"""`add --installed`: what was edited in the packages beside vLLM, by their `RECORD` files."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_fork import console, git
from vllm_fork.build.installer import install
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_leftover
from vllm_fork.intake import edited_package, exclusions
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.distributions import Distribution, Owners
from vllm_fork.intake.edited_package import Edit
from vllm_fork.intake.targets import Targets
from vllm_fork.patchset.config import VLLM
from vllm_fork.sync import packages, store
from vllm_fork.sync.archive import is_compiled


def take(
    targets: Targets, site: Path, base: str | None, exclude: Sequence[str]
) -> Iterator[AppliedPatches]:
    """Yield a patch for each edited package that vLLM requires, and name all other edits."""
    with console.progress(f"Checking the other packages in {site}"):
        edited = _find_edits(site, targets.requirements)
    for owner, paths in sorted(edited.items()):
        if targets.name not in (VLLM, owner.name):
            _leave_out(f"they are of {owner.name}, and not of {targets.name}", paths)
        elif owner.name not in targets.requirements:
            _leave_out(f"vLLM does not require {owner.name}", paths)
        elif all(exclusions.covers(exclude, path) for path in paths):
            pin = targets.chosen
            yield AppliedPatches(pin, pin.commit, pin.commit, excluded=paths)
        else:
            version = base if owner.name == targets.name and base else owner.version
            yield from _as_patch(targets, owner.name, version, site, paths, exclude)


def _as_patch(
    targets: Targets, name: str, version: str, site: Path, paths: list[str], exclude: Sequence[str]
) -> Iterator[AppliedPatches]:
    try:
        release = packages.fetch_release(name, version)
    except ForkError as error:
        console.warn(f"{error.cause} Name the nearest with --package {name} --base VERSION.")
        _leave_out(f"their release, {name} {version}, cannot be fetched", paths)
        return
    _leave_out("they are compiled", list(filter(is_compiled, paths)))
    source = edited_package.source_of(store.ensure(release), release, release.commit)
    edits: dict[str, Edit | None] = {}
    for path in paths:
        if (site / path).exists() and not is_compiled(path):
            edits[path] = Edit(site / path, path in source and source[path].mode == git.EXECUTABLE)
        elif path in source:
            edits[path] = None
    description = edited_package.describe_install(release)
    with edited_package.open_official_wheel(release) as wheel:
        applied = edited_package.as_patch(
            release, release.commit, wheel, edits, exclude, description
        )
    targets.pin(name, release)
    yield applied


def _find_edits(site: Path, required: Collection[str]) -> dict[Distribution, list[str]]:
    """Return the files that differ from every `RECORD`. New ones count in `required` packages."""
    checksums, folders = defaultdict(set), set()
    for installed in metadata.distributions(path=[str(site)]):
        name = canonicalize_name(installed.name or "")
        for path, row in install.parse_record(
            (installed.read_text("RECORD") or "").encode()
        ).items():
            top, is_folder, _ = path.partition("/")
            if top not in ("", "..") and not top.endswith("-info") and not path.endswith(".pyc"):
                checksums[path].add(row.hash)
                if is_folder and name in required:
                    folders.add(top)
    paths = set(checksums)
    for top in folders:
        if (site / top).is_dir():
            paths |= edited_package.list_files(site / top, f"{top}/").keys()
    changed = [
        path
        for path in sorted(paths)
        if not (path.startswith(f"{VLLM}/") or is_leftover(path))
        and not _is_as_installed(site / path, checksums[path])
    ]
    groups = Owners(site).group(changed).items()
    return {owner: its_paths for owner, its_paths in groups if owner and owner.name != VLLM}


def _is_as_installed(file: Path, checksums: set[str]) -> bool:
    if not (checksums and file.is_file()):
        return False
    if not all(text.startswith("sha256=") for text in checksums):
        return True
    return edited_package.record_hash(file) in checksums


def _leave_out(reason: str, paths: list[str]) -> None:
    if paths:
        console.warn(f"these changed files are left out, as {reason}:{itemize(paths, len(paths))}")
