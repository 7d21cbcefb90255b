"""One patch: its message, features, files and diff, and what upstream has changed around it."""

from collections.abc import Iterator
from itertools import groupby

from vllm_fork import console
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset import features
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Patch
from vllm_fork.rebase import originals, state, surroundings
from vllm_fork.rebase.report import excerpt, wording
from vllm_fork.rebase.transaction import Options, Transaction
from vllm_fork.series import delta, patch_names, stack
from vllm_fork.series.delta import FileDelta
from vllm_fork.sync import resolve_pin, store
from vllm_fork.text import decode


def describe(fork: Fork, series_name: str, given: str) -> tuple[str, str]:
    """Return a patch's name, and all that the patchset says about it. It needs no download."""
    with fork.locked():
        config, series = fork.config(), fork.series(fork.pin(series_name).name)
    name = patch_names.find_in(series, given)
    parked = series.find_parked(name)
    patch = parked.patch if parked else next(p for p in series.patches if p.name == name)
    fields = {
        "Author": f"{patch.description.author} <{patch.description.email}>",
        "Features": ", ".join(features.of_patch(config, series.name, name))
        or "none; it is in every wheel",
    }
    if parked:
        fields["Parked"] = f"since {parked.pin}. {parked.reason}".strip()
    lines = [
        f"patchset/{series.name}/{name}",
        *(f"{key + ':':10}{text}" for key, text in fields.items()),
    ]
    lines += ["", *(f"    {line}".rstrip() for line in patch.description.message.splitlines())]
    lines += ["", *_files(patch), "", decode(patch.diff).rstrip("\n")]
    return name, console.printable("\n".join(lines))


def around(fork: Fork, series_name: str, name: str, to: str | None, since: str | None) -> str:
    """Return what upstream changed in the definitions that a patch edits.

    By default that is up to the target of the rebase under way, or else the newest release.
    """
    with fork.locked():
        pin, series = fork.pin(series_name), fork.series(series_name)
        other = _other_pin(fork, pin, to or since)
        transaction = Transaction.begin(fork, "show", pin, Options())
    if series.find_parked(name):
        transaction.push_parked(name)
    else:
        transaction.replay(series)
    with store.ensure(other).open_reader() as repository, stack.scratch_index(repository) as index:
        store.ensure(pin)
        patches = originals.load(index, transaction, stack.apply(repository, pin, series), {})
        original = next(patch for patch in patches if patch.name == name)
        old, new = (other, original.pin) if since else (original.pin, other)
        if old.commit == new.commit:
            return f"There is no newer upstream than {old}. --since VERSION compares with an older."
        lines = list(_changes(repository, original.files, old, new))
    heading = f"Around it, from {old} to {new.release}, upstream changed"
    return console.printable("\n".join([f"{heading}:", *lines]) if lines else f"{heading} nothing.")


def _files(patch: Patch) -> Iterator[str]:
    titles = [" -> ".join(file.paths) for file in patch.files]
    width = max(map(len, titles), default=0)
    for title, file in zip(titles, patch.files, strict=True):
        yield f"  {title:{width}}  +{file.added} -{file.removed}"


def _other_pin(fork: Fork, pin: Pin, wanted: str | None) -> Pin:
    if wanted is not None:
        return resolve_pin.resolve(fork.root, pin, wanted)
    under_way = state.load(fork)
    for part in under_way.parts if under_way else ():
        if part.series == pin.name and part.moves_pin:
            return part.target
    try:
        return resolve_pin.resolve(fork.root, pin, None)
    except ForkError as error:
        console.warn(f"a newer release could not be looked for. {error.cause}")
        return pin


def _changes(repository: Repository, files: list[FileDelta], old: Pin, new: Pin) -> Iterator[str]:
    paths = {file.old_path for file in files if file.old}
    renamed = sorted(delta.renamed(repository, old.commit, new.commit, paths))
    changed = surroundings.compare(repository, files, old.commit, new.commit, renamed)
    for line in wording.review(changed.classes, list(map(str, changed.definitions))):
        yield f"  {line}"
    before, after = (repository.entries(pin.commit, *paths, *renamed) for pin in (old, new))
    shown = set()
    for (old_path, path), group in groupby(changed.definitions, lambda d: (d.old_path, d.path)):
        spans = [definition.old_lines for definition in group]
        diff = excerpt.between(repository, before[old_path], after[path], spans)
        shown.add(old_path)
        yield from ("", f"--- a/{old_path}", f"+++ b/{path}", diff.rstrip("\n"))
    for file in files:
        path = file.old_path
        if path in before and path not in after:
            yield f"  {path} is deleted or renamed"
        elif path in before and path not in shown and before[path] != after[path]:
            spans = [hunk.old_range for hunk in file.hunks]
            if diff := excerpt.between(repository, before[path], after[path], spans):
                yield from ("", f"--- a/{path}", f"+++ b/{path}", diff.rstrip("\n"))
