"""The patches of a folder, in the order in which they apply."""

import os
import re
from pathlib import Path

from vllm_fork import console
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_leftover, read_at_most
from vllm_fork.patchset import patch, series
from vllm_fork.text import encode

_SUFFIXES = (".patch", ".diff", ".mbox", ".eml")


def list_patches(folder: Path) -> list[Path]:
    """Return the files that the folder's `series` lists, or else its patches by name."""
    listing = folder / series.LISTING
    present = [
        path
        for path in sorted(folder.iterdir(), key=_numbers_by_value)
        if not (path.name.startswith(".") or is_leftover(path.name) or path == listing)
        and not path.name.endswith("0000-cover-letter.patch")
    ]
    if listing.is_file():
        entries = series.listed(read_at_most(listing), str(listing))
        if not entries:
            raise ForkError(f"{listing} lists no patch.", "Remove it to add them all by name.")
        patches = [_listed_file(listing, entry) for entry in entries]
    else:
        patches = [p for p in present if p.suffix.lower() in _SUFFIXES and p.is_file()]
    series.check_length(str(folder), len(patches))
    used = {*patches, *(parent for file in patches for parent in file.parents)}
    others = [
        str(path)
        for path in present
        if path not in used and path.suffix.lower() not in (".md", ".rst")
    ]
    empty = list(filter(_is_placeholder, patches))
    patches = [file for file in patches if file not in empty]
    others += [f"{file}, which is an empty patch" for file in empty]
    if not patches:
        raise ForkError(
            f"{folder} has no {' or '.join(_SUFFIXES[:2])} files to add"
            + (f", only:{itemize(others)}" if others else "."),
            "Name the folder that has them. For a vLLM that was edited in place, use --installed; "
            "for a repository, --git.",
        )
    if others:
        console.warn(f"these are in the folder, but are not added:{itemize(others, len(others))}")
    return patches


def _is_placeholder(file: Path) -> bool:
    """Quilt and StGit keep a patch that changes nothing, as an empty file or a bare message."""
    content = patch.as_written(read_at_most(file, series.MAX_PATCH_BYTES))
    message, separator, rest = content.rpartition(b"\n---\n")
    if not re.fullmatch(rb"\s*(0 files changed.*\s*)?", rest):
        return False
    return not (separator and re.search(rb"(?m)^(diff |@@ |\*{15})", message))


def _numbers_by_value(path: Path) -> list[str | int]:
    """So that 2-a comes before 10-b."""
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def _listed_file(listing: Path, entry: str) -> Path:
    """Quilt's `-p` option is not needed, since paths are looked up in the source."""
    name = os.fsdecode(encode(re.sub(r"\s+-p\s*\d+$", "", entry)))
    if not (listing.parent / name).is_file():
        raise ForkError(
            f"{listing} lists {entry}, but the folder has no such file.",
            "Each line names one patch, with no option but -p.",
        )
    return listing.parent / name
