"""The releases that there have been, as tags, the release folder and GitHub tell of them."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from vllm_fork.patchset.fork import Fork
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


def tag(fork: Fork, number: int) -> str:
    """Return the name of a release's tag and of its folder."""
    return fork.qualify(f"release-{number}")


def from_tags(fork: Fork, but_at: str | None = None) -> list[Release]:
    """Return the releases that have a tag, except one on the commit `but_at`."""
    repository = fork.repository
    assert repository is not None
    names = repository.text("tag", "--list", fork.qualify("release-*")).split()
    return [
        Release(number, f"the tag {name}")
        for name in names
        if (number := _number(fork, name)) and repository.resolve(f"refs/tags/{name}") != but_at
    ]


def from_folder(fork: Fork, folder: Path, base_url: str | None) -> list[Release]:
    """Return the releases that have been assembled in `folder`."""
    releases = []
    for listing in sorted(folder.glob(fork.qualify(f"release-*/{CHECKSUMS}"))):
        if number := _number(fork, listing.parent.name):
            rows = re.findall(r"(?m)^(\w+)  (.*\.whl)$", listing.read_text())
            wheels = (
                ReleasedWheel(name, address(base_url, listing.parent.name, name), sha)
                for sha, name in rows
            )
            releases.append(Release(number, str(listing.parent), tuple(wheels)))
    return releases


def from_github(fork: Fork, github: GitHub, base_url: str | None) -> list[Release]:
    """Ask GitHub for its releases. pip cannot follow a private one's links, so it gets ours."""
    releases, is_private = [], github.is_private
    for release in github.releases():
        name = release["tag_name"]
        if number := _number(fork, name):
            wheels = (
                ReleasedWheel(
                    a["name"],
                    address(base_url, name, a["name"]) if is_private else a["browser_download_url"],
                    (a.get("digest") or "").removeprefix("sha256:") or None,
                )
                for a in release["assets"]
                if a["name"].endswith(".whl") and not release["draft"]
            )
            releases.append(Release(number, f"GitHub's {name}", tuple(wheels)))
    return releases


def address(base_url: str | None, release: str, name: str) -> str:
    """Return a wheel's URL. With no base, it is relative to the project's page in the index."""
    return f"{(base_url or '../..').rstrip('/')}/{release}/{quote(name)}"


def _number(fork: Fork, name: str) -> int | None:
    match = re.fullmatch(fork.qualify(r"release-(\d+)"), name)
    return int(match[1]) if match else None
