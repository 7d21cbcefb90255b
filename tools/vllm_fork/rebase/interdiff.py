"""How what a patch does has changed, so that nobody has to read a diff of diffs."""

from collections import Counter
from dataclasses import dataclass

from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import name_of
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import decode


@dataclass(frozen=True)
class Interdiff:
    """How a patch differs from what it was. The report calls it `effect`."""

    files_before: list[str]
    files_after: list[str]
    no_longer: list[str]
    """Lines, each after its `+` or `-`, that the patch used to add or remove."""
    newly: list[str]
    changed_around: list[str]
    """The functions and classes that hold a hunk, and that upstream has changed too."""

    @property
    def is_same(self) -> bool:
        return self.files_before == self.files_after and not (self.no_longer or self.newly)


def compare(old: list[FileDelta], new: list[FileDelta]) -> Interdiff:
    """Return how the carried patch differs from the old one."""
    before, after = _lines(old), _lines(new)
    same = {file.new for file in old} & {file.new for file in new}
    was, now = (_surroundings([f for f in files if f.new not in same]) for files in (old, new))
    return Interdiff(
        files_before=[file.path for file in old],
        files_after=[file.path for file in new],
        no_longer=list((before - after).elements()),
        newly=list((after - before).elements()),
        changed_around=[
            f"{name} in {path}"
            for (path, name), text in now.items()
            if was.get((path, name), text) != text
        ],
    )


def _lines(files: list[FileDelta]) -> Counter[str]:
    found: Counter[str] = Counter()
    for file in files:
        for hunk in file.hunks:
            for sign, lines in ("-", hunk.removed), ("+", hunk.added):
                found.update(sign + decode(line).rstrip("\r") for line in lines if line.strip())
        if file.old and file.new and file.old.mode != file.new.mode:
            found[f"+(mode {file.new.mode})"] += 1
        if not file.hunks and file.new and (not file.old or file.old.id != file.new.id):
            found[f"+(content {file.new.id[:12]})"] += 1
    return found


def _surroundings(files: list[FileDelta]) -> dict[tuple[str, str], list[bytes]]:
    """The text of the innermost definition around each hunk."""
    found = {}
    for file in files:
        if not file.is_python:
            continue
        lines = file.after.split(b"\n")
        for hunk in file.hunks:
            if around := walking.definitions_at(file.after, hunk.new_start):
                name = ".".join(str(name_of(node)) for node in around)
                found[file.path, name] = lines[around[-1].lineno - 1 : around[-1].end_lineno]
    return found
