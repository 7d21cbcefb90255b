"""`add --git`: the commits of a branch, with their authors and messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import console, credentials, git, storage
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.intake import placing, routing
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.intake.base_search import AUTO
from vllm_fork.intake.sources import MERGES_SUBJECT, IncomingPatch
from vllm_fork.intake.targets import Targets
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset import diff, series
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.diff import Dialect
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.process import CommandFailed
from vllm_fork.series import patch_files
from vllm_fork.sync import remotes, store


@dataclass(frozen=True)
class Branch:
    """A range of commits, which are merged from the commit that they start on."""

    remote: str
    span: str
    fuzzy: bool = False

    def __call__(
        self, targets: Targets, base: str | None, exclude: Sequence[str]
    ) -> list[AppliedPatches]:
        repository = _open(self.remote)
        start, tip = self._ends(repository)
        commits = repository.text(
            "rev-list",
            "--reverse",
            "--topo-order",
            "--no-merges",
            "--min-parents=1",
            f"{start}..{tip}",
        ).split()
        series.check_length(self.span, len(commits))
        incoming = _patches(repository, start, tip, commits)
        if not incoming:
            raise ForkError(f"{self.span} has no commit that changes a file.")
        pin = targets.chosen
        if pin.is_package or not _is_clone(repository, start, pin):
            return routing.place(targets, Applier(incoming, self.fuzzy, exclude), base)
        applier = Applier(incoming, self.fuzzy, exclude, has_exact_paths=True)
        own_base = _base_of(repository, start, tip, pin) if base in (None, AUTO) else None
        return [placing.place(targets.fork, pin, applier, own_base or base)]

    def _ends(self, repository: Repository) -> tuple[str, str]:
        """A branch that is named alone starts at the nearest release's tag."""
        *starts, end = re.split(r"\.\.\.?", self.span, maxsplit=1)
        tip = self._resolve(repository, end)
        if starts:
            start = repository.text_or_none("merge-base", self._resolve(repository, starts[0]), tip)
        else:
            tag = _nearest_release(repository, tip)
            start = tag and repository.resolve(tag)
        if not start:
            raise ForkError(
                f"Cannot tell where {self.span} leaves upstream's history in {self.remote}.",
                "Give the range as BASE..BRANCH. A shallow clone needs `git fetch --unshallow`.",
            )
        return start, tip

    def _resolve(self, repository: Repository, name: str) -> str:
        if name.startswith("-") or not (commit := repository.resolve(name or "HEAD")):
            raise ForkError(
                f"{self.remote} has no tag, branch or commit {name or 'HEAD'}.",
                "A fork often lacks upstream's tags. Name the commit, or BRANCH~3..BRANCH for "
                "the last three.",
            )
        return commit


def _open(remote: str) -> Repository:
    """Return a local repository as it is, and any other as a mirror in the cache."""
    address = remotes.address(remote)
    if (folder := Path(address)).is_dir():
        if clone := Repository.of(folder):
            return Repository(clone.git_dir)
        if (folder / "objects").is_dir():
            return Repository(folder)
        raise ForkError(f"{remote} is not the top folder of a git repository.")
    public = credentials.remove(address)
    if public != address:
        git.use_credentials(public, credentials.escape(address))
    mirror = store.open_repository(f"history/{storage.key('branches', public)}.git")
    refspecs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*", "+HEAD:refs/default")
    with store.lock_for_writing(mirror), console.progress(f"Fetching {public}"):
        try:
            mirror.fetch(public, *refspecs, depth=["--prune", "--update-shallow"])
        except CommandFailed as failure:
            raise ForkError(
                f"Cannot fetch {public}:{failure.tail}", "Check the address and the network."
            ) from None
        mirror.run("symbolic-ref", "HEAD", "refs/default")
    return mirror


def _nearest_release(repository: Repository, commit: str, *options: str) -> str | None:
    tags = ("--tags", "--abbrev=0", "--match=v[0-9]*", "--exclude=*[-+_]*")
    return repository.text_or_none("describe", *tags, *options, commit)


def _patches(
    repository: Repository, start: str, tip: str, commits: list[str]
) -> list[IncomingPatch]:
    """Return the commits that change a file. If there are merges, each has the net change too."""
    patches = [
        _incoming(repository, f"{commit}^", commit, _describe(repository, commit))
        for commit in commits
    ]
    patches = [incoming for incoming in patches if incoming.patch.files]
    if not repository.run("rev-list", "--merges", "-1", f"{start}..{tip}"):
        return patches
    description = replace(_describe(repository, tip), subject=MERGES_SUBJECT, body="")
    total = _incoming(repository, start, tip, description)
    if not patches and total.patch.files:
        return [total]
    return [replace(incoming, total=total) for incoming in patches]


def _describe(repository: Repository, commit: str) -> Description:
    fields = ("--format=%an%x00%ae%x00%ad%x00%B", "--date=raw", "--encoding=UTF-8")
    text = repository.text("log", "-1", "--no-show-signature", *fields, commit)
    description = Description.of(*text.split("\0", 3))
    return replace(description, subject=description.subject or f"Commit {commit[:12]}")


def _incoming(
    repository: Repository, parent: str, commit: str, description: Description
) -> IncomingPatch:
    name, changes = f"commit {commit[:12]}", patch_files.diff(repository, parent, commit)
    series.check_size(name, len(changes))
    files = diff.parse(changes, Dialect.FOREIGN)
    return IncomingPatch(Patch(name, changes, description, changes, files), description.subject)


def _is_clone(repository: Repository, start: str, pin: Pin) -> bool:
    """Whether it is a clone of upstream. The commits of any other are applied as patches are."""
    upstream = store.ensure(pin)
    pinned = upstream.entries(pin.commit)
    if len(pinned.keys() & repository.entries(start).keys()) < len(pinned) / 2:
        return False
    return bool(repository.entries(start, Tree.of(upstream, pin.commit, pin).package))


def _base_of(repository: Repository, start: str, tip: str, pin: Pin) -> Pin | None:
    """Return the commit that the branch starts on, which need not be a release, as a pin.

    None stands for our own pin, if it has the same files where they matter.
    """
    pinned = store.ensure(pin).entries(pin.commit)
    if all(change.old == pinned.get(change.path) for change in repository.changes(start, tip)):
        return None
    promisor = _promisor(repository)
    try:
        base = remotes.fetch_pin(pin, promisor or str(repository.git_dir), start)
    except ForkError as error:
        if not promisor:
            raise
        raise ForkError(
            f"This is a partial clone, which lacks files of the branch's base. {error.cause}",
            "Use a full clone, or name the release that the branch starts on with --base.",
        ) from None
    return replace(base, rev=_nearest_release(repository, start, "--exact-match"))


def _promisor(repository: Repository) -> str | None:
    """Return the address of the remote that has what a partial clone lacks."""
    settings = repository.text_or_none("config", "--get-regexp", r"^remote\..*\.promisor$", "true")
    if not settings:
        return None
    return repository.text_or_none("config", settings.split()[0].removesuffix("promisor") + "url")
