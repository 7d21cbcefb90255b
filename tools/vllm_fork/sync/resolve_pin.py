"""From what a user names as an upstream to its pin."""

from pathlib import Path

from vllm_fork.errors import ForkError
from vllm_fork.patchset.config import Pin
from vllm_fork.sync import packages, releases, remotes, submodule


def resolve(
    root: Path, current: Pin, name: str | None, remote: str | None = None, archive: bool = False
) -> Pin:
    """Fetch the upstream that `name` stands for, and return its pin.

    A release comes from the same kind of source as `current`, unless another is asked for.
    """
    if current.is_package:
        if remote or archive:
            raise ForkError(f"{current.name} is pinned by its wheel, so name only a version.")
        return packages.fetch_release(current.name, name)
    version = releases.as_version(name)
    if archive and (remote or (name and not version)):
        raise ForkError("A source archive is named by a version alone, not by a git ref or remote.")
    if archive or not (remote or current.git or (name is not None and not version)):
        return releases.fetch_pin(current, version)
    address = remotes.address(remote) if remote else submodule.url(root, current)
    if address is None:
        raise ForkError(
            f"{name} is not a version, and {current} has no git remote to look it up in.",
            "Name one with --git URL.",
        )
    return remotes.fetch_pin(current, address, name)
