"""`add --git`: the commits of a branch, with their authors and messages."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_fork import console, credentials, git, storage
from vllm_fork.errors import ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.intake import placing
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.applying import Applier
from vllm_fork.intake.base_search import AUTO
from vllm_fork.intake.sources import IncomingPatch
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset import patch, series
from vllm_fork.patchset.config import Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Description
from vllm_fork.process import CommandFailed
from vllm_fork.series import patch_files, stack
from vllm_fork.sync import remotes, store


@dataclass(frozen=True)
class Branch:
    """A range of commits, which are merged from the commit that they start on."""

    remote: str
    span: str
    fuzzy: bool = False

    def __call__(
        self, fork: Fork, pin: Pin, base: str | None, exclude: Sequence[str]
    ) -> AppliedPatches:
        repository = _open(self.remote)
        start, tip = self._ends(repository)
        commits = repository.text(
            "rev-list", "--reverse", "--topo-order", "--no-merges", f"{start}..{tip}"
        ).split()
        series.check_length(self.span, len(commits))
        incoming = list(_patches(repository, start, tip, commits))
        if not incoming:
            raise ForkError(f"{self.span} has no commit that changes a file.")
        applier = Applier(incoming, self.fuzzy, exclude)
        if base is not None and base != AUTO:
            return placing.place(fork, pin, applier, base)
        return placing.place(fork, pin, applier, _choose_base(repository, start, tip, pin) or base)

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
        if found := Repository.of(folder):
            return Repository(found.git_dir)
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
) -> Iterator[IncomingPatch]:
    """Yield patches that lead from `start` to exactly the files of `tip`.

    What merge commits changed, and any commit that fits only through a merge, is the last patch.
    """
    objects = repository.text("rev-parse", "--path-format=absolute", "--git-path", "objects")
    with tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder:
        scratch = Repository(Path(folder))  # So that nothing is written to the user's repository.
        scratch.create()
        Path(folder, "objects/info/alternates").write_text(f"{objects}\n")
        tree, folded = start, []
        with stack.scratch_index(scratch) as index:
            for commit in commits:
                description = _describe(repository, commit)
                try:
                    changes = patch_files.diff(repository, f"{commit}^", commit)
                    result = index.apply(tree, changes) if changes else tree
                except CommandFailed:
                    folded.append(f"{commit[:12]} {description.subject} ({description.author})")
                    continue
                if changes:
                    yield _incoming(commit, description, patch_files.diff(scratch, tree, result))
                tree = result
        if rest := patch_files.diff(scratch, tree, tip):
            subject = "Keep what the branch's merges changed"
            body = "".join(f"Includes {each}\n" for each in folded)
            if folded:
                console.warn(f'these commits fit only as part of "{subject}":{itemize(folded)}')
            last = _describe(repository, tip)
            yield _incoming(tip, replace(last, subject=subject, body=body.strip()), rest)


def _describe(repository: Repository, commit: str) -> Description:
    fields = ("--format=%an%x00%ae%x00%ad%x00%B", "--date=raw", "--encoding=UTF-8")
    text = repository.text("log", "-1", "--no-show-signature", *fields, commit)
    description = Description.of(*text.split("\0", 3))
    return replace(description, subject=description.subject or f"Commit {commit[:12]}")


def _incoming(commit: str, description: Description, changes: bytes) -> IncomingPatch:
    name = f"commit {commit[:12]}"
    series.check_size(name, len(changes))
    found = patch.parse(name, patch.render(description, changes), foreign=True)
    return IncomingPatch(found, description.subject)


def _choose_base(repository: Repository, start: str, tip: str, pin: Pin) -> Pin | None:
    """Return the commit that the branch starts on, which need not be a release, as a pin.

    None stands for our own pin: it has the same files where they matter, or the repository is no
    clone of upstream, and its patches are applied as any others.
    """
    upstream = store.ensure(pin)
    ours = upstream.entries(pin.commit)
    if all(change.old == ours.get(change.path) for change in repository.changes(start, tip)):
        return None
    package = Tree.of(upstream, pin.commit, pin).package
    if len(ours.keys() & repository.entries(start).keys()) < len(ours) / 2 or not (
        repository.entries(start, package)
    ):
        return None
    with suppress(ForkError):  # A partial clone cannot hand the commit over.
        found = remotes.fetch_pin(pin, str(repository.git_dir), start)
        return replace(found, rev=_nearest_release(repository, start, "--exact-match"))
    return None
