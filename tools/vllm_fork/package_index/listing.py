"""The files that one index has of a project."""

from pathlib import Path

import pypi_simple
from packaging.utils import canonicalize_name
from pypi_simple import DistributionPackage, Link, RepositoryPage

from vllm_fork.errors import ForkError
from vllm_fork.package_index.concealment import concealing
from vllm_fork.package_index.index_settings import PackageIndex, local_path
from vllm_fork.package_index.session import Session, Unreachable, retrying

_UNUSABLE = (ValueError, pypi_simple.UnsupportedRepoVersionError)


def fetch(
    index: PackageIndex, project: str, goal: object, session: Session
) -> list[DistributionPackage]:
    """Return a project's files on an index. `goal` says in an error what they were needed for."""
    with concealing(session.settings):
        return _fetch(index, project, goal, session)


def _fetch(
    index: PackageIndex, project: str, goal: object, session: Session
) -> list[DistributionPackage]:
    action = f"reach the package index at {index} for {goal}"
    try:
        if not (path := local_path(index.url)):
            listed = retrying(action, lambda: _fetch_page(index, project, session))
            return [package for package in listed if package.url.startswith(("http:", "https:"))]
        if not path.exists():
            raise Unreachable(f"Cannot {action}: there is no such folder.", "Check that setting.")
        return _read(path if index.is_flat else path / canonicalize_name(project), project)
    except _UNUSABLE as error:
        raise ForkError(f"{index} is not a usable package index: {error}") from None


def _fetch_page(index: PackageIndex, project: str, session: Session) -> list[DistributionPackage]:
    if index.is_flat:
        response = session.get(index.address, headers={"Accept": "text/html"})
        response.raise_for_status()
        return _packages(RepositoryPage.from_html(response.content, response.url).links, project)
    try:
        return (
            pypi_simple.PyPISimple(index.address, session=session)
            .get_project_page(project)
            .packages
        )
    except pypi_simple.NoSuchProjectError:
        return []


def _read(path: Path, project: str) -> list[DistributionPackage]:
    """Read a page, or a folder with its `index.html`."""
    links = [Link(file.name, file.as_uri(), {}) for file in sorted(path.glob("*"))]
    page = path / "index.html" if path.is_dir() else path
    if page.is_file():
        links = RepositoryPage.from_html(page.read_bytes(), page.as_uri()).links + links
    return _packages(links, project)


def _packages(links: list[Link], project: str) -> list[DistributionPackage]:
    packages = (DistributionPackage.from_link(link, project) for link in links)
    wanted = canonicalize_name(project)
    return [package for package in packages if canonicalize_name(package.project or "") == wanted]
