"""Find an artifact on the package index and download it, with retries."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import pypi_simple
import requests

from vllm_fork import console, storage
from vllm_fork.errors import ForkError
from vllm_fork.sync import index_settings
from vllm_fork.sync.index_settings import redact

if TYPE_CHECKING:
    from vllm_fork.sync.artifact import Artifact

_PAUSES = (0.3, 1.5)
_TIMEOUTS = (15, 180)  # A mirror may fetch a whole wheel before it answers.
_NETWORK_REMEDY = "Check the network and your index, proxy and certificate settings, and try again."

_T = TypeVar("_T")


class _Damaged(Exception):
    """The bytes that arrived are not the pinned ones."""


def fetch(artifact: Artifact, folder: Path) -> Path:
    settings = index_settings.load()
    with requests.Session() as session:
        if settings.certificates:
            session.verify = settings.certificates
        if settings.proxy:
            session.proxies = {"http": settings.proxy, "https": settings.proxy}
        extras = [url for url in settings.extra_indexes if url.startswith(("http:", "https:"))]
        main = settings.index or pypi_simple.PYPI_SIMPLE_ENDPOINT
        package = _find(artifact, [main, *extras], session)
        target = folder / package.filename
        with storage.staged(target) as draft:
            _retrying(
                f"download {package.filename}",
                lambda: _download(package, artifact.sha256, draft, session),
            )
    return target


def _find(
    artifact: Artifact, indexes: list[str], session: requests.Session
) -> pypi_simple.DistributionPackage:
    """The checksum makes any index as good as another, so the first that has the file wins."""
    failures = []
    for index in indexes:
        try:
            return _find_on(index, artifact, session)
        except ForkError as failure:
            failures.append(failure)
    raise failures[0]


def _find_on(
    index: str, artifact: Artifact, session: requests.Session
) -> pypi_simple.DistributionPackage:
    client = pypi_simple.PyPISimple(index, session=session)

    def listing() -> list[pypi_simple.DistributionPackage]:
        try:
            return client.get_project_page(artifact.project, timeout=_TIMEOUTS).packages
        except pypi_simple.NoSuchProjectError:
            return []
        except (ValueError, pypi_simple.UnsupportedRepoVersionError) as error:
            raise ForkError(redact(f"{index} is not a usable package index: {error}")) from None

    packages = _retrying(f"reach the package index at {index} for {artifact}", listing)
    named = [package for package in packages if artifact.is_named(package.filename)]
    for package in named:
        if package.digests.get("sha256", artifact.sha256) == artifact.sha256:
            return package
    if not named:
        raise ForkError(
            redact(f"The package index at {index} does not have {artifact}."),
            "Check `version` in patchset/fork.toml.",
        )
    raise ForkError(
        f"Wrong checksum for {named[0].filename}: fork.toml pins sha256 {artifact.sha256}, "
        f"but the package index lists {named[0].digests['sha256']}.",
        "If you trust the index, correct the checksum in patchset/fork.toml.",
    )


def _download(
    package: pypi_simple.DistributionPackage, sha256: str, target: Path, session: requests.Session
) -> None:
    digest = hashlib.sha256()
    headers = {"Accept-Encoding": "identity"}
    with session.get(package.url, stream=True, timeout=_TIMEOUTS, headers=headers) as response:
        response.raise_for_status()
        size = package.size or int(response.headers.get("Content-Length", 0))
        title = f"Downloading {package.filename}" + (f" ({size / 1e6:.1f} MB)" if size else "")
        with target.open("wb") as file, console.progress(title, size or None) as advance:
            for chunk in response.iter_content(2**20):
                digest.update(chunk)
                advance(file.write(chunk))
    if digest.hexdigest() != sha256:
        raise _Damaged(
            f"wrong checksum: fork.toml pins sha256 {sha256}, "
            f"but the {target.stat().st_size} bytes that arrived have {digest.hexdigest()}"
        )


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
                raise ForkError(redact(f"Cannot {goal}: {_reason(error)}."), remedy) from None
            time.sleep(pauses.pop(0))


def _is_final(error: Exception) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, requests.exceptions.SSLError)


def _reason(error: BaseException) -> str:
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the download was cut off"
    # Requests wraps the operating system's plain words in several layers of its own.
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)
