"""How what a patch does has changed, so that nobody has to read a diff of diffs."""

from collections import Counter
from dataclasses import dataclass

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

    @property
    def is_same(self) -> bool:
        return self.files_before == self.files_after and not (self.no_longer or self.newly)


def compare(old: list[FileDelta], new: list[FileDelta]) -> Interdiff:
    """Return how the merged patch differs from the old one."""
    before, after = _lines(old), _lines(new)
    return Interdiff(
        files_before=[file.path for file in old],
        files_after=[file.path for file in new],
        no_longer=list((before - after).elements()),
        newly=list((after - before).elements()),
    )


def _lines(files: list[FileDelta]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for file in files:
        for hunk in file.hunks:
            for sign, lines in ("-", hunk.removed), ("+", hunk.added):
                counts.update(sign + decode(line).rstrip("\r") for line in lines if line.strip())
        if file.old and file.new and file.old.mode != file.new.mode:
            counts[f"+(mode {file.new.mode})"] += 1
        if not file.hunks and file.new and (not file.old or file.old.id != file.new.id):
            counts[f"+(content {file.new.id[:12]})"] += 1
    return counts
