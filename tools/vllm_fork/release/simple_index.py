"""A static package index of the fork's releases, in the simple format that pip and uv read."""

import html
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_fork import storage
from vllm_fork.patchset.config import VLLM
from vllm_fork.release.history import Release


def write(folder: Path, releases: Iterable[Release]) -> None:
    """Write the index's pages, with a link to every wheel of the releases."""
    projects: dict[str, dict[str, str]] = {VLLM: {}}
    for release in sorted(releases, key=lambda each: each.number):
        for wheel in release.wheels:
            links = projects.setdefault(canonicalize_name(wheel.name.partition("-")[0]), {})
            links[wheel.name] = wheel.url + (f"#sha256={wheel.sha256}" if wheel.sha256 else "")
    for project, links in projects.items():
        storage.write(folder / project / "index.html", _page(links))
    storage.write(folder / "index.html", _page({project: f"{project}/" for project in projects}))


def _page(links: dict[str, str]) -> bytes:
    rows = (f'<a href="{html.escape(url)}">{html.escape(n)}</a><br>\n' for n, url in links.items())
    return f"<!DOCTYPE html>\n<html><body>\n{''.join(rows)}</body></html>\n".encode()
