"""A series: the ordered list in `patchset/<name>/series`, and the patches that it names."""

import collections
import difflib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import storage
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import read_at_most
from vllm_fork.patchset import patch
from vllm_fork.patchset.parked import SUFFIX, ParkedPatch
from vllm_fork.patchset.patch import Patch
from vllm_fork.text import as_text, line_end

LISTING = "series"
MAX_PATCHES = 2000
MAX_PATCH_BYTES = 50 * 2**20
_PARKED = "# parked: "
"""What comments out the line of a parked patch, which so keeps its place."""


@dataclass(frozen=True)
class Series:
    name: str
    listing: bytes
    patches: list[Patch]
    parked: tuple[ParkedPatch, ...] = ()

    @property
    def files(self) -> dict[str, bytes]:
        """Every file of the series as it is stored, by name."""
        files = {LISTING: self.listing} | {member.name: member.raw for member in self.patches}
        for member in self.parked:
            files |= member.files
        return files

    @property
    def fingerprint(self) -> str:
        """A checksum of the patches and their order, but not of the listing's comments."""
        return storage.key([(member.name, member.sha256) for member in self.patches])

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
        return self._listing_of(lines)

    def find_parked(self, name: str) -> ParkedPatch | None:
        return next((parked for parked in self.parked if parked.name == name), None)

    def park(self, parked: ParkedPatch) -> "Series":
        """Return the series with a patch parked, whether it was one of its own or is new."""
        lines = self._lines_with(parked.name)
        lines = [_PARKED + line if _entry(line) == parked.name else line for line in lines]
        patches = [member for member in self.patches if member.name != parked.name]
        return Series(self.name, self._listing_of(lines), patches, (*self.parked, parked))

    def unpark(self, name: str) -> "Series":
        """Return the series with a parked patch listed again, where its line was."""
        listing = self._listing_of(self._lines_with(name))
        patches = {member.name: member for member in self.patches}
        patches |= {member.name: member.patch for member in self.parked}
        return replace(
            self,
            listing=listing,
            patches=[patches[member] for member in listed(listing)],
            parked=tuple(member for member in self.parked if member.name != name),
        )

    def _lines_with(self, name: str) -> list[str]:
        """The listing's lines with one for this patch: its own, its parked one, or a new one."""
        lines = as_text(self.listing, LISTING).splitlines()
        if name in listed(self.listing):
            return lines
        for number, line in enumerate(lines):
            if _entry(active := line.removeprefix(_PARKED)) == name:
                lines[number] = active
                return lines
        return [*lines, name]

    def _listing_of(self, lines: list[str]) -> bytes:
        ending = line_end(as_text(self.listing, LISTING))
        return "".join(line + ending for line in lines).encode()


def load(folder: Path) -> Series:
    """Read and check a series' folder."""
    title = f"patchset/{folder.name}/{LISTING}"
    if not (folder / LISTING).is_file():
        raise ForkError(f"{title} is missing.", "Restore it. With no patches, it is an empty file.")
    listing = read_at_most(folder / LISTING)
    names = listed(listing, title)
    check_length(title, len(names))

    present = {path.name for path in folder.iterdir() if path.is_file()} - {LISTING}
    parked = parked_in(folder)
    others = present - {*names, *parked}
    unlisted = sorted(n for n in others if re.fullmatch(r"[^.].*\.(patch|diff)", n))
    problems = [f"{n} is listed twice" for n, k in collections.Counter(names).items() if k > 1]
    for name in names:
        if name not in present:
            meant = difflib.get_close_matches(name, unlisted, n=1, cutoff=0.8)
            hint = f"; did you mean {meant[0]}?" if meant else ""
            problems.append(f"{name} is listed, but the folder has no such file{hint}")
    problems += [f"{name} is in the folder, but is not listed" for name in unlisted]
    for name in parked:
        if name in names:
            problems.append(f"{name} is parked; take its line out, and run `vllm-fork unpark`")
        elif name not in present:
            problems.append(f"{name}{SUFFIX} is in the folder, but {name} is not")
    if problems:
        raise ForkError(
            f"{title} does not match its folder:{itemize(problems)}",
            "List each patch once, on a line of its own, and move the others out of the folder.",
        )
    patches = [read_patch(folder, name) for name in names]
    return Series(folder.name, listing, patches, tuple(_read_parked(folder, n) for n in parked))


def read_patch(folder: Path, name: str) -> Patch:
    """Read and check one patch of a series' folder."""
    if "/" in name or not (folder / name).is_file():
        raise ForkError(f"patchset/{folder.name} has no file {name}.")
    check_size(name, (folder / name).stat().st_size)
    return patch.parse(name, (folder / name).read_bytes())


def listed(listing: bytes, title: str = LISTING) -> list[str]:
    """Return the patch names in a `series` file."""
    return [entry for line in as_text(listing, title).splitlines() if (entry := _entry(line))]


def parked_in(folder: Path) -> list[str]:
    """Return the names of the patches that have a record of being parked."""
    return sorted(record.stem for record in folder.glob(f"[!.]*{SUFFIX}"))


def check_length(title: str, patches: int) -> None:
    if patches > MAX_PATCHES:
        raise ForkError(f"{title} has {patches} patches; the limit is {MAX_PATCHES}.")


def check_size(name: str, size: int) -> None:
    if size > MAX_PATCH_BYTES:
        raise ForkError(f"{name} is larger than the limit of {MAX_PATCH_BYTES >> 20} MiB.")


def _read_parked(folder: Path, name: str) -> ParkedPatch:
    record = folder / (name + SUFFIX)
    check_size(record.name, record.stat().st_size)
    title = f"patchset/{folder.name}/{record.name}"
    return ParkedPatch.parse(read_patch(folder, name), record.read_bytes(), title)


def _entry(line: str) -> str:
    return re.sub(r"(^|\s)#.*", "", line).strip()
