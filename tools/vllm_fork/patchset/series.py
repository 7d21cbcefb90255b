"""A series: the ordered list in `patchset/<name>/series`, and the patches that it names."""

import collections
import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import storage
from vllm_fork.errors import ForkError, itemize
from vllm_fork.patchset import patch
from vllm_fork.patchset.patch import Patch
from vllm_fork.text import as_text

LISTING = "series"
MAX_PATCHES = 2000
MAX_PATCH_BYTES = 50 * 2**20


@dataclass(frozen=True)
class Series:
    name: str
    listing: bytes
    patches: list[Patch]

    @property
    def fingerprint(self) -> str:
        """A checksum of the patches and their order, but not of the listing's comments."""
        return storage.key([(each.name, each.sha256) for each in self.patches])

    def relisted(self, names: list[str]) -> bytes:
        """Return the listing for `names`. A comment stays above the entry that it was above."""
        if names == listed(self.listing):
            return self.listing
        blocks: dict[str, list[str]] = {}
        pending: list[str] = []
        heading: list[str] = []
        for line in as_text(self.listing, LISTING).splitlines():
            if not (entry := _entry(line)):
                pending.append(line)
                if not blocks and not line.strip():
                    heading, pending = heading + pending, []
            elif entry in names:
                blocks[entry], pending = [*pending, line], []
        if not blocks:
            heading, pending = heading + pending, []
        lines = [*heading, *(line for n in names for line in blocks.get(n, [n])), *pending]
        ending = "\r\n" if b"\r\n" in self.listing else "\n"
        return "".join(line + ending for line in lines).encode()


def load(folder: Path) -> Series:
    """Read and check a series' folder."""
    title = f"patchset/{folder.name}/{LISTING}"
    if not (folder / LISTING).is_file():
        raise ForkError(f"{title} is missing.", "Restore it. With no patches, it is an empty file.")
    listing = (folder / LISTING).read_bytes()
    names = listed(listing, title)
    check_length(title, len(names))

    present = {path.name for path in folder.iterdir() if path.is_file()} - {LISTING}
    unlisted = sorted(n for n in present - set(names) if re.fullmatch(r"[^.].*\.(patch|diff)", n))
    problems = [f"{n} is listed twice" for n, k in collections.Counter(names).items() if k > 1]
    for name in names:
        if name not in present:
            meant = difflib.get_close_matches(name, unlisted, n=1, cutoff=0.8)
            hint = f"; did you mean {meant[0]}?" if meant else ""
            problems.append(f"{name} is listed, but the folder has no such file{hint}")
    problems += [f"{name} is in the folder, but is not listed" for name in unlisted]
    if problems:
        raise ForkError(
            f"{title} does not match its folder:{itemize(problems)}",
            "List each patch once, on a line of its own, and move the others out of the folder.",
        )
    return Series(folder.name, listing, [read_patch(folder, name) for name in names])


def read_patch(folder: Path, name: str) -> Patch:
    """Read and check one patch of a series' folder."""
    if "/" in name or not (folder / name).is_file():
        raise ForkError(f"patchset/{folder.name} has no file {name}.")
    check_size(name, (folder / name).stat().st_size)
    return patch.parse(name, (folder / name).read_bytes())


def listed(listing: bytes, title: str = LISTING) -> list[str]:
    """Return the patch names in a `series` file."""
    return [entry for line in as_text(listing, title).splitlines() if (entry := _entry(line))]


def check_length(title: str, patches: int) -> None:
    if patches > MAX_PATCHES:
        raise ForkError(f"{title} has {patches} patches; the limit is {MAX_PATCHES}.")


def check_size(name: str, size: int) -> None:
    if size > MAX_PATCH_BYTES:
        raise ForkError(f"{name} is larger than the limit of {MAX_PATCH_BYTES >> 20} MiB.")


def _entry(line: str) -> str:
    return re.sub(r"(^|\s)#.*", "", line).strip()
