"""Carry the tests that `gate.toml` and the features of `fork.toml` list to another release."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from vllm_fork.gate import selection
from vllm_fork.gate.moved_tests import Matcher, MovedTests
from vllm_fork.gate.settings import GateSettings, covers
from vllm_fork.patchset import toml_entries
from vllm_fork.patchset.config import Feature
from vllm_fork.patchset.fork import CONFIG, GATE, Fork
from vllm_fork.patchset.series import Series
from vllm_fork.patchset.toml_entries import Replacements

Key = tuple[str, ...]
"""The path to a list or table in a TOML file."""


@dataclass(frozen=True)
class EntryChange:
    """What becomes of one entry on the new release."""

    file: str
    key: Key
    entry: str
    now: tuple[str, ...]
    """The entries that take its place. With none, its tests are gone."""
    unlisted: tuple[str, ...] = ()
    """Files that have taken over some of its tests, and that the list does not name."""


def fork_tests(fork: Fork, settings: GateSettings | None, series: Series) -> set[str]:
    """Return the paths of the fork's own tests, and of the files that its patches add."""
    own = ("tests", *(settings.own if settings else ()))
    paths = {path for entry in own for path in selection.own_tests(fork.root, entry)}
    files = [file for patch in series.patches for file in patch.files]
    return paths | {file.paths[-1] for file in files if file.is_added}


def in_gate(moves: MovedTests, settings: GateSettings, ours: Collection[str]) -> list[EntryChange]:
    """Return the changes that `gate.toml` needs. `ours` are the tests that are not upstream's."""
    changes = []
    for key, entries in ("standing", settings.standing), ("gpu", settings.gpu):
        changes += _in_file_list(moves, key, entries, settings)
    for key, table in ("excluded", settings.excluded), ("long", settings.long):
        for entry in table:
            changes.append(EntryChange(GATE, (key,), entry, _follow(moves, entry, _covered, ours)))
    for entry in settings.differences:
        now = _follow(moves, entry, _covered, ())
        if not _covered(entry.partition("::")[0], moves.old_files | moves.new_files):
            now = ()  # The gate fails on a difference that no test of upstream's shows.
        changes.append(EntryChange(GATE, ("differences",), entry, now))
    return [change for change in changes if change.now != (change.entry,) or change.unlisted]


def in_features(
    moves: MovedTests, features: dict[str, Feature], ours: Collection[str]
) -> list[EntryChange]:
    """Return the changes that the `tests` of features need."""
    changes = []
    for name, feature in features.items():
        for entry in feature.tests:
            now = _follow(moves, entry, selection.matching, ours)
            if now != (entry,):
                changes.append(EntryChange(CONFIG, ("features", name, "tests"), entry, now))
    return changes


def no_longer_run(changes: Iterable[EntryChange]) -> list[str]:
    """Return the entries of `gate.toml` that are gone, of those that make the gate run a test."""
    keys = ("standing",), ("gpu",), ("differences",)
    return [change.entry for change in changes if change.key in keys and not change.now]


def replacements(changes: Iterable[EntryChange], file: str, key: Key) -> Replacements:
    """Return what takes the place of each entry that changes in one list or table."""
    return {
        change.entry: change.now
        for change in changes
        if (change.file, change.key) == (file, key) and change.now != (change.entry,)
    }


def rewrite(raw: bytes, file: str, changes: list[EntryChange]) -> bytes:
    """Return the bytes of `gate.toml` or `fork.toml` with its changes made."""
    for key in dict.fromkeys(change.key for change in changes if change.file == file):
        raw = toml_entries.replace(raw, f"patchset/{file}", key, replacements(changes, file, key))
    return raw


def describe(change: EntryChange) -> list[tuple[str, str]]:
    """Return a change in words, as labelled lines."""
    key, test, lines = ".".join(change.key), change.entry.partition("::")[2], []
    if not change.now:
        lines.append(("gone", f"{change.entry} is removed from `{key}`"))
    elif test and len(change.now) == 1 and change.now[0].endswith(f"::{test}"):
        new_file = change.now[0].partition("::")[0]
        lines.append(("moved", f"{test} in `{key}` is now in {new_file}"))
    elif change.entry not in change.now:
        lines.append(("moved", f"{change.entry} in `{key}` is now {', '.join(change.now)}"))
    elif added := [entry for entry in change.now if entry != change.entry]:
        lines.append(("moved", f"{change.entry} in `{key}` is joined by {', '.join(added)}"))
    if change.unlisted:
        files = ", ".join(change.unlisted)
        lines.append(("review", f"tests have left {change.entry} for {files}, not in `{key}`"))
    return lines


def _in_file_list(
    moves: MovedTests, key: str, entries: tuple[str, ...], settings: GateSettings
) -> list[EntryChange]:
    """A file that took some tests of one that remains is only named: it may need other hardware."""
    followed = {
        entry: tuple(moves.follow_files(entry, selection.matching, allow_ids=False))
        for entry in entries
    }
    known = [new for now in followed.values() for new in now]
    excluded = [new for entry in settings.excluded for new in _follow(moves, entry, _covered, ())]
    changes = []
    for entry, now in followed.items():
        unlisted = set()
        for path in selection.matching(entry, moves.old_files):
            for test_id in moves.departures(path):
                file = test_id.partition("::")[0]
                is_listed = any(selection.matching(other, [file]) for other in known)
                if not is_listed and not any(covers(other, test_id) for other in excluded):
                    unlisted.add(file)
        changes.append(EntryChange(GATE, (key,), entry, now, tuple(sorted(unlisted))))
    return changes


def _follow(
    moves: MovedTests, entry: str, matching: Matcher, ours: Collection[str]
) -> tuple[str, ...]:
    """Follow an entry that may be an id. It stays if it names a test of ours, or none at all."""
    path, is_id, _ = entry.partition("::")
    if not matching(path, moves.old_files) or (is_id and path not in moves.old_files):
        return (entry,)
    now = moves.follow_id(entry) if is_id else moves.follow_files(entry, matching, allow_ids=True)
    if entry not in now and matching(path, ours):
        now.insert(0, entry)
    return tuple(now)


def _covered(entry: str, paths: Collection[str]) -> list[str]:
    """In the keys of a table, a star is no pattern."""
    return [path for path in paths if covers(entry, path)]
