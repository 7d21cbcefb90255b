"""The releases that there have been, as tags, the release folder and GitHub tell of them."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from vllm_fork.git import Repository
from vllm_fork.release.github import GitHub

CHECKSUMS = "SHA256SUMS"


@dataclass(frozen=True)
class ReleasedWheel:
    name: str
    url: str
    sha256: str | None


@dataclass(frozen=True)
class Release:
    number: int
    found_in: str
    wheels: tuple[ReleasedWheel, ...] = ()


def tag(number: int) -> str:
    return f"release-{number}"


def from_tags(repository: Repository, but_at: str | None = None) -> list[Release]:
    """Return the releases that have a tag, except one on the commit `but_at`."""
    names = repository.text("tag", "--list", "release-*").split()
    return [
        Release(number, f"the tag {name}")
        for name in names
        if (number := _number(name)) and repository.resolve(f"refs/tags/{name}") != but_at
    ]


def from_folder(folder: Path, base_url: str | None) -> list[Release]:
    """Return the releases that have been assembled in `folder`."""
    found = []
    for listing in sorted(folder.glob(f"release-*/{CHECKSUMS}")):
        if number := _number(listing.parent.name):
            rows = re.findall(r"(?m)^(\w+)  (.*\.whl)$", listing.read_text())
            wheels = (
                ReleasedWheel(name, address(base_url, number, name), sha) for sha, name in rows
            )
            found.append(Release(number, str(listing.parent), tuple(wheels)))
    return found


def from_github(github: GitHub) -> list[Release]:
    """Ask GitHub for the releases that it has."""
    found = []
    for release in github.releases():
        if number := _number(release["tag_name"]):
            wheels = (
                ReleasedWheel(
                    a["name"], a["browser_download_url"], (a.get("digest") or "")[7:] or None
                )
                for a in release["assets"]
                if a["name"].endswith(".whl") and not release["draft"]
            )
            found.append(Release(number, f"GitHub's {release['tag_name']}", tuple(wheels)))
    return found


def address(base_url: str | None, number: int, name: str) -> str:
    """Return a wheel's URL. With no base, it is relative to the project's page in the index."""
    return f"{(base_url or '../..').rstrip('/')}/{tag(number)}/{quote(name)}"


def _number(name: str) -> int | None:
    found = re.fullmatch(r"release-(\d+)", name)
    return int(found[1]) if found else None
