"""Ask the package index, and download from it or from a URL, with retries."""

from __future__ import annotations

import hashlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pypi_simple
import requests

from vllm_fork import console, storage
from vllm_fork.errors import ForkError
from vllm_fork.package_index import index_settings

if TYPE_CHECKING:
    from vllm_fork.package_index.artifact import Artifact

_PAUSES = (0.3, 1.5)
_TIMEOUTS = (15, 180)  # A mirror may fetch a whole wheel before it answers.
_NETWORK_REMEDY = "Check the network and your index, proxy and certificate settings, and try again."

_T = TypeVar("_T")


class _Damaged(Exception):
    """The bytes that arrived are not the pinned ones."""


def fetch(artifact: Artifact, folder: Path) -> Path:
    """Download an artifact into `folder`, check it against its checksum, and return its path."""
    with _client() as client:
        package = _find(artifact, client)
        target = folder / package.filename
        with storage.staged(target) as draft:
            _retrying(
                f"download {package.filename}",
                lambda: _download(package.url, target.name, artifact.sha256, draft, client),
            )
    return target


def list_packages(project: str) -> list[pypi_simple.DistributionPackage]:
    """Return a project's files on the first index that has it. No checksum guards this."""
    with _client() as client:
        listings = (
            _list(index, project, f"the releases of {project}", client) for index in _indexes()
        )
        return next(filter(None, listings), [])


def fetch_checksum(package: pypi_simple.DistributionPackage) -> str:
    """Return a file's sha256, by downloading it if the index lists none."""
    if "sha256" in package.digests:
        return package.digests["sha256"].lower()
    return fetch_unpinned(package.url, package.filename)


def fetch_unpinned(url: str, name: str) -> str:
    """Download a file into the cache without checking it, and return its sha256."""
    with _client() as client, tempfile.TemporaryDirectory(dir=storage.cache("downloads")) as folder:
        draft = Path(folder, "file")
        sha256 = _retrying(f"download {name}", lambda: _download(url, name, None, draft, client))
        draft.replace(storage.cache("downloads", sha256) / name)
    return sha256


def read(url: str, limit: int) -> bytes:
    """Download a URL and return its content, cut off once it is longer than `limit`."""

    def attempt() -> bytes:
        content = bytearray()
        with client.get(url, stream=True, timeout=_TIMEOUTS) as response:
            response.raise_for_status()
            for chunk in response.iter_content(2**20):
                content += chunk
                if len(content) > limit:
                    break
        return bytes(content)

    with _client() as client, console.progress(f"Downloading {url}"):
        return _retrying(f"download {url}", attempt)


def _client() -> requests.Session:
    settings, client = index_settings.load(), requests.Session()
    if settings.certificates:
        client.verify = settings.certificates
    if settings.proxy:
        client.proxies = {"http": settings.proxy, "https": settings.proxy}
    return client


def _indexes() -> list[str]:
    settings = index_settings.load()
    extras = [url for url in settings.extra_indexes if url.startswith(("http:", "https:"))]
    return [settings.index or pypi_simple.PYPI_SIMPLE_ENDPOINT, *extras]


def _list(
    index: str, project: str, goal: object, client: requests.Session
) -> list[pypi_simple.DistributionPackage]:
    def listing() -> list[pypi_simple.DistributionPackage]:
        try:
            page = pypi_simple.PyPISimple(index, session=client).get_project_page(
                project, timeout=_TIMEOUTS
            )
        except pypi_simple.NoSuchProjectError:
            return []
        except (ValueError, pypi_simple.UnsupportedRepoVersionError) as error:
            raise ForkError(f"{index} is not a usable package index: {error}") from None
        return page.packages

    return _retrying(f"reach the package index at {index} for {goal}", listing)


def _find(artifact: Artifact, client: requests.Session) -> pypi_simple.DistributionPackage:
    """The checksum makes any index as good as another, so the first that has the file wins."""
    failures = []
    for index in _indexes():
        try:
            return _find_on(index, artifact, client)
        except ForkError as failure:
            failures.append(failure)
    raise failures[0]


def _find_on(
    index: str, artifact: Artifact, client: requests.Session
) -> pypi_simple.DistributionPackage:
    listed = _list(index, artifact.project, artifact, client)
    named = [package for package in listed if artifact.is_named(package.filename)]
    for package in named:
        if package.digests.get("sha256", artifact.sha256) == artifact.sha256:
            return package
    if not named:
        raise ForkError(
            f"The package index at {index} does not have {artifact}.",
            "Check `version` in patchset/fork.toml.",
        )
    raise ForkError(
        f"Wrong checksum for {named[0].filename}: fork.toml pins sha256 {artifact.sha256}, "
        f"but the package index lists {named[0].digests['sha256']}.",
        "If you trust the index, correct the checksum in patchset/fork.toml.",
    )


def _download(
    url: str, name: str, sha256: str | None, target: Path, client: requests.Session
) -> str:
    digest = hashlib.sha256()
    headers = {"Accept-Encoding": "identity"}
    with client.get(url, stream=True, timeout=_TIMEOUTS, headers=headers) as response:
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0))
        title = f"Downloading {name}" + (f" ({size / 1e6:.1f} MB)" if size else "")
        with target.open("wb") as file, console.progress(title, size or None) as advance:
            for chunk in response.iter_content(2**20):
                digest.update(chunk)
                advance(file.write(chunk))
    if sha256 not in (None, digest.hexdigest()):
        raise _Damaged(
            f"wrong checksum: fork.toml pins sha256 {sha256}, "
            f"but the {target.stat().st_size} bytes that arrived have {digest.hexdigest()}"
        )
    return digest.hexdigest()


def _retrying(goal: str, attempt: Callable[[], _T]) -> _T:
    pauses = list(_PAUSES)
    while True:
        try:
            return attempt()
        except (requests.RequestException, _Damaged) as error:
            if not pauses or _is_final(error):
                remedy = _NETWORK_REMEDY
                if isinstance(error, _Damaged):
                    remedy = "Check the checksum in patchset/fork.toml, and any proxy or mirror."
                raise ForkError(f"Cannot {goal}: {_reason(error)}.", remedy) from None
            time.sleep(pauses.pop(0))


def _is_final(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, requests.exceptions.SSLError)


def _reason(error: BaseException) -> str:
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the download was cut off"
    if isinstance(error, requests.exceptions.InvalidURL):  # Its words may quote half a password.
        return "that address, or the proxy's, is not a valid URL"
    # Requests wraps the operating system's plain words in several layers of its own.
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
