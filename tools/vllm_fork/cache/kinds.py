"""The folders of the cache, and how each divides into entries."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import records, storage
from vllm_fork.cache import sources
from vllm_fork.cache.entry import Entry, last_use, list_folder, locks_of
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.run.environment import Environment

FORKS = "forks"
LOCKS = "locks"
HISTORY = "history"
ENVIRONMENTS = "environments"


@dataclass(frozen=True)
class Kind:
    holds: str
    list_entries: Callable[[Path], Iterator[Entry]]
    is_itemized: bool = True
    """Whether its entries are few and large enough to show one by one."""


def list_entries() -> list[Entry]:
    """Return every entry. A folder that is not one of `KINDS` has none, and so is never pruned."""
    root = storage.cache_root()
    return [entry for name, kind in KINDS.items() for entry in kind.list_entries(root / name)]


def _entry(path: Path, description: str = "") -> Entry:
    return Entry(path, description, last_use(path), locks_of(path))


def _plain(folder: Path) -> Iterator[Entry]:
    return map(_entry, list_folder(folder))


def _downloads(folder: Path) -> Iterator[Entry]:
    for path in list_folder(folder):
        names = ", ".join(file.name for file in list_folder(path))
        yield replace(_entry(path, names), ids=frozenset([path.name]))


def _releases(folder: Path) -> Iterator[Entry]:
    """A project's checksums, or the record of a commit's wheel, whose name starts with its id."""
    for entry in _plain(folder):
        yield replace(entry, ids=frozenset([entry.path.name.partition("-")[0]]))


def wheels_of_commit(commit: str) -> set[str]:
    """Return the checksums of the official wheels that were downloaded for a commit."""
    checksums = set()
    for file in (storage.cache_root() / "releases").glob(f"{commit}-*.json"):
        try:
            checksums.add(records.read(file, Artifact, "").sha256)
        except (FileNotFoundError, records.UnreadableRecord):
            continue
    return checksums


def _history(folder: Path) -> Iterator[Entry]:
    for entry in _plain(folder):
        commits = list_folder(entry.path / "refs" / "commits")
        yield replace(entry, ids=frozenset(ref.name for ref in commits))


def _environments(folder: Path) -> Iterator[Entry]:
    """Each family has numbered environments, their lock files, and maybe a killed run's scratch."""
    for family in list_folder(folder):
        for path in list_folder(family):
            if path.suffix != ".lock":
                yield _environment(Environment(path), storage.lock_file(family))


def _environment(environment: Environment, family_lock: Path) -> Entry:
    installed = environment.site_packages.glob("vllm-*.dist-info")
    entry = _entry(
        environment.path, ", ".join(contents.stem.replace("-", " ") for contents in installed)
    )
    started = 0.0
    with suppress(OSError):  # Its Python may be started directly, and then reads this file.
        started = (environment.path / "pyvenv.cfg").stat().st_atime
    return replace(
        entry,
        last_used=max(entry.last_used, started),
        locks=(family_lock, environment.lock_file, storage.hold_file(environment.path)),
    )


def _testbed(folder: Path) -> Iterator[Entry]:
    """A command in any environment may need these for as long as it runs."""
    running = []
    for family in list_folder(folder.with_name(ENVIRONMENTS)):
        running += [storage.lock_file(family), *sorted(family.glob("*.lock"))]
    for entry in _plain(folder):
        yield replace(entry, locks=(*running, *entry.locks))


KINDS = {
    "downloads": Kind("Source archives and official wheels", _downloads),
    sources.STORE: Kind("Pinned and patched source", sources.list_entries),
    HISTORY: Kind("Upstream's commits", _history),
    ENVIRONMENTS: Kind("The environments of run and gate", _environments),
    "source-builds": Kind("Builds from source", _plain),
    "testbed": Kind("The CPU testbed's plugin and kernels", _testbed),
    "baselines": Kind("The official wheel's test results", _plain, is_itemized=False),
    "variants": Kind("Patches carried for --for, --only and --without", _plain, is_itemized=False),
    "releases": Kind("The checksums of releases", _releases, is_itemized=False),
    "verified": Kind("Which official wheels match their source", _plain, is_itemized=False),
    "compiled": Kind("Which Python files compile", _plain, is_itemized=False),
}
BOOKKEEPING = {FORKS: "Which forks use this cache", LOCKS: "Locks, and times of last use"}
