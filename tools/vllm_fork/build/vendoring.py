"""Another project's patched package, as private files of our wheel."""

import re

from vllm_fork import git
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File
from vllm_fork.series.stack import Stack

_LICENSE = re.compile(r"(LICEN[CS]E|COPYING|NOTICE)[\w.-]*")


def files(stack: Stack) -> dict[str, File]:
    """Return the package's files by their path in the wheel."""
    vendor = stack.pin.vendor
    assert vendor is not None
    entries = {
        path: entry
        for path, entry in stack.repository.entries(stack.tip, f"{vendor.package}/").items()
        if vendor.includes(path)
    }
    if not entries:
        raise ForkError(
            f"The source of {stack.pin} has no files in {vendor.package}/.",
            f"Check `package` under [pins.{stack.pin.name}.vendor] in fork.toml.",
        )
    for path, entry in entries.items():
        if entry.mode not in (git.FILE, git.EXECUTABLE):
            raise ForkError(f"{path} in {stack.pin} is a link, which a wheel cannot hold.")
    contents = stack.repository.blobs(entry.id for entry in entries.values())
    return {
        vendor.into + path.removeprefix(vendor.package): File(content, entry.mode == git.EXECUTABLE)
        for (path, entry), content in zip(entries.items(), contents, strict=True)
    }


def licenses(stack: Stack) -> dict[str, bytes]:
    """Return the vendored project's licence files, by their names under `licenses/`."""
    listing = stack.repository.text("ls-tree", "-z", "--name-only", stack.tip).split("\0")
    files = {
        f"{stack.pin.name}/{name}": content
        for name in filter(_LICENSE.fullmatch, listing)
        if (content := stack.repository.read(stack.tip, name))
    }
    if not files:
        raise ForkError(
            f"The source of {stack.pin} has no licence file to ship with its code.",
            f"Add its LICENSE with a patch: `vllm-fork edit {stack.pin.name}`.",
        )
    return files
