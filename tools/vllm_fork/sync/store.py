"""The store: one bare repository in the cache with every pinned commit and patched tree."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm_fork import console, storage
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import Pin
from vllm_fork.process import CommandFailed


def open_repository(name: str = "store.git") -> Repository:
    """Return a bare repository in the cache, creating it if need be."""
    path = storage.hold(storage.cache() / name)
    if not path.exists():
        with storage.locked(path):
            if not path.exists():
                with storage.staged(path) as draft:
                    Repository(draft).create()
    return Repository(path)


def ensure(pin: Pin) -> Repository:
    """Fetch the pin's source if need be, check its commit, and return the store."""
    store = open_repository()
    if (commit := import_source(pin)) != pin.commit:
        raise ForkError(
            f"The source of {pin} yields commit {commit}, but fork.toml pins {pin.commit}.",
            f"If that source is the one you mean, set `commit` under [pins.{pin.name}] to it.",
        )
    return store


def import_source(pin: Pin) -> str | None:
    """Bring a pin's source into the store, and return the commit that it yields.

    An archive's pin need not name its commit yet.
    """
    store, ref = open_repository(), source_ref(pin)
    storage.hold(store.git_dir / ref)

    def known() -> str | None:
        commit = store.resolve(ref)
        return commit if commit == pin.commit or not pin.commit else None

    if commit := known():
        return commit
    with lock_for_writing(store, ref):
        if not known():
            (_fetch if pin.git else _import)(store, pin, ref)
        return store.resolve(ref)


def source_ref(pin: Pin) -> str:
    """Return the ref of a pin's source. A pin that changes in any way gets another."""
    source = (pin.git, pin.commit) if pin.git else (pin.name, pin.version, _imported(pin)[1])
    return f"refs/sources/{storage.key(*source)}"


@contextmanager
def lock_for_writing(target: Repository, *refs: str) -> Iterator[None]:
    """Lock a repository, and remove the locks on `refs` that a killed git left."""
    with storage.locked(target.git_dir):
        for stale in (*refs, "shallow"):  # Left by a process that was killed.
            (target.git_dir / f"{stale}.lock").unlink(missing_ok=True)
        yield


def _import(store: Repository, pin: Pin, ref: str) -> None:
    from vllm_fork.sync.archive import import_archive, import_wheel

    architecture, sha256 = _imported(pin)
    assert pin.version
    assert sha256
    file = Artifact(pin.name, pin.version, sha256, architecture).ensure_downloaded()
    if architecture:
        import_wheel(store, pin, file, sha256, ref)
    else:
        import_archive(store, pin, file, ref)


def _imported(pin: Pin) -> tuple[str | None, str | None]:
    """Return the architecture and checksum of the file that a release's source comes from."""
    return max(pin.wheels.items()) if pin.is_package else (None, pin.sha256)


def _fetch(store: Repository, pin: Pin, ref: str) -> None:
    """Ask for the commit itself. `rev` is for servers that only hand out what a ref names."""
    assert pin.git
    failures = []
    with console.progress(f"Fetching {pin} from {pin.git}"):
        for wanted in filter(None, (pin.commit, pin.rev)):
            try:
                store.fetch(pin.git, f"+{wanted}:{ref}")
                return
            except CommandFailed as failure:
                failures.append(failure)
    raise ForkError(
        f"Cannot fetch {pin.commit} from {pin.git}:{failures[-1].tail}",
        f"Check the network, and `git`, `rev` and `commit` under [pins.{pin.name}] in fork.toml.",
    )
