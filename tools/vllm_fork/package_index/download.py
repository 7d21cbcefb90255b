"""Ask the package indexes, and download from them or from a URL."""

from __future__ import annotations

import gzip
import hashlib
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_fork import console, credentials, storage
from vllm_fork.errors import ForkError
from vllm_fork.package_index import index_settings, listing
from vllm_fork.package_index.concealment import concealing
from vllm_fork.package_index.session import Damaged, Session, open_session, retrying

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

    from vllm_fork.package_index.artifact import Artifact

_CHUNK = 2**20
_GZIP_MAGIC = b"\x1f\x8b"


def fetch(artifact: Artifact, folder: Path) -> Path:
    """Download an artifact into `folder`, check it against its checksum, and return its path."""
    with _session() as session:
        package = _find(artifact, session)
        target = folder / package.filename
        with storage.staged(target) as draft, concealing(session.settings):
            retrying(
                f"download {package.filename}",
                lambda: _download(package.url, target.name, artifact.sha256, draft, session),
            )
    return target


def list_packages(project: str) -> list[DistributionPackage]:
    """Return a project's files on all the indexes, in their order. No checksum guards this.

    As with pip, an index that fails is left out with a warning, if another has the project.
    """
    packages, failures = [], []
    with _session() as session:
        for index in session.settings.indexes():
            try:
                packages += listing.fetch(index, project, f"the releases of {project}", session)
            except ForkError as failure:
                failures.append(failure)
    if failures and not packages:
        raise failures[0]
    for failed in failures:
        console.warn(f"{failed.cause} Going on without it.")
    return packages


def fetch_checksum(package: DistributionPackage) -> str:
    """Return a file's sha256, by downloading it if the index lists none."""
    if "sha256" in package.digests:
        return package.digests["sha256"].lower()
    with concealing(index_settings.load()):
        return fetch_unpinned(package.url, package.filename)


def fetch_unpinned(url: str, name: str) -> str:
    """Download a file into the cache without checking it, and return its sha256."""
    folder = storage.cache("downloads", f"tmp{secrets.token_hex(4)}")
    try:
        with _session() as session:
            draft = folder / "file"
            sha256 = retrying(
                f"download {name}", lambda: _download(url, name, None, draft, session)
            )
        draft.replace(storage.cache("downloads", sha256) / name)
    finally:
        storage.remove(folder)
    return sha256


def read(url: str, limit: int) -> bytes:
    """Download a URL and return its content, cut off once it is longer than `limit`."""

    def attempt() -> bytes:
        content = bytearray()
        with session.get(credentials.escape(url), stream=True) as response:
            response.raise_for_status()
            for chunk in response.iter_content(_CHUNK):
                content += chunk
                if len(content) > limit:
                    break
        return bytes(content)

    with _session() as session, console.progress(f"Downloading {url}"):
        return retrying(f"download {url}", attempt)


def _session() -> AbstractContextManager[Session]:
    return open_session(index_settings.load())


def _find(artifact: Artifact, session: Session) -> DistributionPackage:
    """The checksum makes any index as good as another, so the first that has the file wins."""
    indexes, others, failures = session.settings.indexes(), [], []
    for index in indexes:
        try:
            listed = listing.fetch(index, artifact.project, artifact, session)
        except ForkError as failure:
            failures.append(failure)
            continue
        for package in listed:
            if artifact.is_named(package.filename):
                if package.digests.get("sha256", artifact.sha256).lower() == artifact.sha256:
                    return package
                others.append(package)
    if others:
        for failed in failures:
            console.warn(failed.cause)
        raise ForkError(
            f"Wrong checksum for {others[0].filename}: fork.toml pins sha256 {artifact.sha256}, "
            f"but the package index lists {others[0].digests['sha256']}.",
            "If you trust the index, correct the checksum in patchset/fork.toml.",
        )
    if failures:
        raise ForkError("\n".join(failed.cause for failed in failures), failures[0].remedy)
    if not indexes:
        raise ForkError(
            f"There is nowhere to look for {artifact}: pip or uv is set to `no-index`.",
            "Unset that, or name a folder that has the file in `find-links`.",
        )
    places = " or at ".join(dict.fromkeys(map(str, indexes)))
    raise ForkError(
        f"The package index at {places} does not have {artifact}.",
        "Check `version` in patchset/fork.toml.",
    )


def _download(url: str, name: str, sha256: str | None, target: Path, session: Session) -> str:
    digest = hashlib.sha256()
    with _open(url, name, session) as (chunks, size):
        title = f"Downloading {name}" + (f" ({size / 1e6:.1f} MB)" if size else "")
        with target.open("wb") as file, console.progress(title, size or None) as advance:
            for chunk in chunks:
                digest.update(chunk)
                advance(file.write(chunk))
    checksum = digest.hexdigest()
    if checksum != sha256 and name.endswith(".gz") and _undo_second_gzip(target):
        checksum = storage.sha256_of(target)
    if sha256 not in (None, checksum):
        raise Damaged(
            f"wrong checksum: fork.toml pins sha256 {sha256}, "
            f"but the {target.stat().st_size} bytes that arrived have {checksum}"
        )
    return checksum


@contextmanager
def _open(url: str, name: str, session: Session) -> Iterator[tuple[Iterator[bytes], int]]:
    """Yield a file's bytes and its size, which is 0 if unknown."""
    if path := index_settings.local_path(url):
        with path.open("rb") as file:
            yield iter(lambda: file.read(_CHUNK), b""), path.stat().st_size
        return
    headers = {"Accept-Encoding": "identity"}
    with session.get(credentials.escape(url), stream=True, headers=headers) as response:
        response.raise_for_status()
        # Many servers label a .tar.gz's own compression as an encoding, which must not be undone.
        is_own = name.endswith(".gz") and "gzip" in response.headers.get("Content-Encoding", "")
        size = response.headers.get("Content-Length", "")
        yield response.raw.stream(_CHUNK, not is_own), int(size) if size.isdecimal() else 0


def _undo_second_gzip(archive: Path) -> bool:
    """Return whether a server had compressed the archive again, and if so, restore it."""
    with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(archive) as inner:
        if inner.peek(2).startswith(_GZIP_MAGIC):
            with storage.staged(archive) as draft, draft.open("wb") as file:
                shutil.copyfileobj(inner, file)
            return True
    return False
