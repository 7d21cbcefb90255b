"""`add --installed`: how an installed or unpacked `vllm` folder differs from its release."""

import csv
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version

from vllm_fork import console, git
from vllm_fork.build.official import VERSION_MODULE, OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File, is_leftover
from vllm_fork.git import Entry
from vllm_fork.intake import base_search, edited_package, installed_packages, stale_files
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.base_search import AUTO
from vllm_fork.intake.edited_package import Edit, Edits
from vllm_fork.intake.targets import Targets
from vllm_fork.intake.tree import blob_id, file_id
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.series import stack
from vllm_fork.sync import releases, resolve_pin, store
from vllm_fork.sync.archive import is_compiled
from vllm_fork.text import decode, to_lf

_PLACES = ("vllm", "lib*/python*/*-packages/vllm", "local/lib/python*/*-packages/vllm")


@dataclass(frozen=True)
class Installed:
    """A `vllm` folder, or the site-packages or environment that holds one."""

    path: Path

    def __call__(
        self, targets: Targets, base: str | None, exclude: Sequence[str]
    ) -> list[AppliedPatches]:
        edited_package.require_installed(targets.chosen, "--installed")
        copy = _Copy(_find_package(self.path))
        results, what = [], f"The installed {targets.name} is as its RECORD lists it"
        if targets.name == VLLM:
            applied, is_patched = self._take_vllm(targets.fork, copy, base, exclude)
            results.append(applied)
            patches = " with this fork's patches" if is_patched else ""
            what = f"{copy.folder} does not differ from {applied.pin}{patches}"
        release = None if base == AUTO else base
        results += installed_packages.take(targets, copy.folder.parent, release, exclude)
        for applied in results:
            if applied.patches and targets.base_for(applied.pin.name, base) is None:
                stale_files.refuse(targets.fork, applied)
        if not any(applied.patches or applied.excluded for applied in results):
            raise ForkError(f"{what}.")
        return results

    def _take_vllm(
        self, fork: Fork, copy: "_Copy", base: str | None, exclude: Sequence[str]
    ) -> tuple[AppliedPatches, bool]:
        """Also return whether the copy has patches of this fork's."""
        pin = fork.pin(VLLM)
        release = _find_release(fork, pin, copy, base)
        with edited_package.open_official_wheel(release) as wheel:
            with console.progress(f"Comparing {copy.folder} with {release}"):
                edits = copy.edits(_source_of(release), wheel)
            patched = _written_by_the_series(fork, pin, edits) if release == pin else set()
            edits = {path: file for path, file in edits.items() if path not in patched}
            description = edited_package.describe_install(release)
            applied = edited_package.as_patch(
                release, release.commit, wheel, edits, exclude, description
            )
        _warn_of_omitted(
            "these were changed outside vllm/. They belong in patchset/overlay/ or in a vendored "
            "package's series",
            copy.edits_beside(edited_package.other_packages(fork)),
        )
        return applied, bool(patched)


@dataclass(frozen=True)
class _Copy:
    folder: Path

    @cached_property
    def files(self) -> dict[str, Path]:
        return edited_package.list_files(self.folder, f"{VLLM}/")

    @cached_property
    def version(self) -> Version | None:
        """The package's own word comes first, since a stale dist-info may lie beside it."""
        if module := self.files.get(VERSION_MODULE):
            stamp = re.search(rb"""(?m)^__version__ = .*?['"](.*?)['"]""", module.read_bytes())
            if stamp and (version := releases.as_version(decode(stamp[1]))):
                return version
        return next(iter(self._dist_infos)) if len(self._dist_infos) == 1 else None

    @cached_property
    def _dist_infos(self) -> dict[Version | None, Path]:
        folders = self.folder.parent.glob(f"{VLLM}-*.dist-info")
        return {releases.as_version(folder.stem.partition("-")[2]): folder for folder in folders}

    @cached_property
    def _record(self) -> dict[str, str]:
        """The checksum with which each file was installed, if the dist-info is there."""
        public = self.version and self.version.public
        for version, folder in self._dist_infos.items():
            if version and version.public == public and (folder / "RECORD").is_file():
                rows = csv.reader(decode((folder / "RECORD").read_bytes()).splitlines())
                return {row[0]: row[1] for row in rows if len(row) > 1}
        return {}

    def count_differences(self, release: Pin) -> int:
        """Return how many Python files differ from a release's."""
        source = _source_of(release)
        ids = {path: entry.id for path, entry in source.items() if path.endswith(".py")}
        return sum(ids.get(path) != self._ids.get(path) for path in ids.keys() | self._ids.keys())

    @cached_property
    def _ids(self) -> dict[str, str]:
        return {
            path: blob_id(to_lf(file.read_bytes()))
            for path, file in self.files.items()
            if path.endswith(".py")
        }

    def edits(self, source: Mapping[str, Entry], wheel: OfficialWheel) -> dict[str, Edit | None]:
        """Return the files that were changed. Modes are ignored, as copying often loses them."""
        edits: dict[str, Edit | None] = {
            path: None for path in source if path in wheel.members and path not in self.files
        }
        of_another_build = []
        for path, location in self.files.items():
            if path == VERSION_MODULE:
                continue
            if entry := source.get(path):
                edit = Edit(location, entry.mode == git.EXECUTABLE)
                if edit.blob != entry.id:
                    edits[path] = edit
            elif not edited_package.is_built(path, source, wheel):
                edits[path] = Edit(location, _start_of(location).startswith(b"#!"))
            elif not edited_package.is_as_in_wheel(location, wheel, path):
                if self._was_edited(path, location):
                    edits[path] = Edit(location, executable=False)
                else:
                    of_another_build.append(path)
        of_another_build.sort(key=lambda path: (is_compiled(path), path))
        _warn_of_omitted(
            f"these are compiled or generated, and are not as in {wheel.path.name}. They may come "
            "from another build",
            of_another_build,
        )
        deleted = [
            path
            for path in self._record.keys() - self.files.keys() - source.keys()
            if path in wheel.members and path.startswith(f"{VLLM}/")
        ]
        _warn_of_omitted("these were deleted, but the source never had them", sorted(deleted))
        return edits

    def edits_beside(self, shipped: Mapping[str, File]) -> list[str]:
        """Return what was changed in the other packages of the wheel, such as the overlay's."""
        site, edited = self.folder.parent, set()
        tops = {path.partition("/")[0] for path in (*shipped, *self._record)}
        for top in tops - {VLLM, "", "..", "__pycache__"}:
            if top.endswith(".dist-info") or not (site / top).exists():
                continue
            files = {top: site / top}
            if (site / top).is_dir():
                files = edited_package.list_files(site / top, f"{top}/")
            for path, location in files.items():
                is_same = path in shipped and file_id(location) == blob_id(shipped[path].content)
                if not (is_same or is_leftover(path) or self._is_as_installed(path, location)):
                    edited.add(path)
            for path in (self._record.keys() & shipped.keys()) - files.keys():
                if path.startswith(f"{top}/"):
                    edited.add(path)
        return sorted(edited)

    def _was_edited(self, path: str, location: Path) -> bool:
        """Whether a file that the source lacks has changed since it was installed."""
        if self._record:
            return not self._is_as_installed(path, location)
        if self.version and self.version.local:
            return False
        return b"\0" not in _start_of(location) and not is_compiled(path)

    def _is_as_installed(self, path: str, location: Path) -> bool:
        return path in self._record and self._record[path] == edited_package.record_hash(location)


def _start_of(file: Path) -> bytes:
    """Return as much of a file as git reads to tell text from binary."""
    with file.open("rb") as stream:
        return stream.read(8000)


def _warn_of_omitted(reason: str, paths: list[str]) -> None:
    if paths:
        console.warn(f"{reason}, so they are left out:{itemize(paths, len(paths))}")


def _written_by_the_series(fork: Fork, pin: Pin, edits: Edits) -> set[str]:
    """Return the paths that are as one of our patches leaves them, as in our own wheel."""
    repository, paths = store.ensure(pin), set()
    for commits in itertools.pairwise(stack.apply(repository, pin, fork.series(VLLM)).commits):
        for change in repository.changes(*commits):
            edit = edits.get(change.path)
            if edit and change.new and edit.blob == change.new.id:
                paths.add(change.path)
    return paths


def _source_of(release: Pin) -> dict[str, Entry]:
    return store.ensure(release).entries(release.commit, f"{VLLM}/")


def _find_package(path: Path) -> Path:
    folders = [folder for place in _PLACES for folder in path.glob(place)]
    packages = {folder.resolve() for folder in folders if (folder / "__init__.py").is_file()}
    if len(packages) > 1:
        raise ForkError(f"{path} holds several:{itemize(sorted(map(str, packages)))}", "Name one.")
    if packages:
        return packages.pop()
    if (path / "__init__.py").is_file():
        return path.resolve()
    raise ForkError(
        f"{path} is not a vllm folder, nor a site-packages or an environment that has one.",
        "`pip show vllm` gives its location. For an editable install, that is the checkout.",
    )


def _find_release(fork: Fork, pin: Pin, copy: _Copy, base: str | None) -> Pin:
    version = copy.version
    if base is not None and base != AUTO:
        release = resolve_pin.resolve(fork.root, pin, base)
    elif version and Version(version.public) == releases.as_version(pin.version):
        release = pin
    elif version and not version.is_devrelease:
        release = resolve_pin.resolve(fork.root, pin, version.public)
    elif version and base is None:
        raise ForkError(
            f"{copy.folder} is vllm {version}, which is not a release.",
            "Name the commit that it was built from with --base COMMIT. Or --base auto takes the "
            "nearest release, and upstream's own changes since then become part of the patch.",
        )
    else:
        release = base_search.for_copy(fork.root, pin, copy.count_differences)
        console.say(f"The release that is nearest to {copy.folder} is {release}.")
    modules = {path for path in _source_of(release) if path.endswith(".py")}
    if len(missing := modules - copy.files.keys()) > len(modules) / 2:
        raise ForkError(
            f"{copy.folder} lacks {len(missing)} of the {len(modules)} modules of {release}.",
            "Name a whole vllm folder. For a few files that are copied over one, use --script.",
        )
    return release
