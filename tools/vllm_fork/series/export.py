"""Write a workspace's commits back as patches, touching only the files that must change."""

from collections.abc import Callable, Hashable

from vllm_fork import console
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.patchset import backups, patch, pending, series
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Description, Patch
from vllm_fork.patchset.series import Series
from vllm_fork.series import compile_check, lineage, membership, patch_files
from vllm_fork.series.patch_files import Commit, FileUpdates
from vllm_fork.series.workspace import BRANCH, Workspace, diverged
from vllm_fork.sync import store

_LOG_FIELDS = ("%H", "%P", "%T", "%an", "%ae", "%ad", "%B")


def export(fork: Fork, name: str | None, *, check: bool = False, force: bool = False) -> list[str]:
    """Export one open series or all of them together. Returns a line for each file changed."""
    with fork.locked():
        fork.require_no_rebase()
        names = [fork.pin(name).name] if name else list(fork.config().pins)
        workspaces = [
            opened for series_name in names if (opened := Workspace.find(fork, series_name))
        ]
        if not workspaces and not check:
            raise ForkError(
                f"{f'The series {name} is not' if name else 'No series is'} open for editing.",
                f"Run `vllm-fork edit{f' {name}' if name else ''}` first.",
            )
        changes: FileUpdates = {}
        heads = {}
        for workspace in workspaces:
            if planned := _plan(fork, workspace, check, force):
                heads[workspace] = planned[0]
                changes = _with_features(fork, workspace.name, changes | planned[1])
        report = patch_files.describe(fork, changes)
        if check:
            if report:
                raise CheckFailed(
                    f"The patchset is behind work/:{itemize(report)}", "Run `vllm-fork export`."
                )
            return report
        if force:
            backups.keep_files(fork, changes)
        if changes:
            pending.commit(fork.patchset, changes)
        for workspace, head in heads.items():
            fingerprint = fork.series(workspace.name).fingerprint
            workspace.record_sync_point(fork.pin(workspace.name).commit, head, fingerprint)
        return report


def _plan(
    fork: Fork, workspace: Workspace, check: bool, force: bool
) -> tuple[str, FileUpdates] | None:
    """The commit to export and the files that this changes; None if there is nothing to export."""
    pin, current = fork.pin(workspace.name), fork.series(workspace.name)
    head = _finished_head(workspace, CheckFailed if check else ForkError)
    sync_point = workspace.sync_point
    if head == sync_point.head and not force:
        if not sync_point.covers(pin, current):
            console.say(f"{workspace} is behind the patchset: run `vllm-fork edit {pin.name}`.")
        return None
    repository = store.ensure(pin)  # Unlike the workspace, it has no settings of the user's.
    repository.copy_from(workspace.repository, head)
    changes = _changes(repository, current, _commits(repository, workspace, pin, head))
    if changes and not sync_point.covers(pin, current) and not (force or check):
        raise diverged(workspace, "commits that are not exported")
    if changes and not check:
        compile_check.require_compiling(
            compile_check.changed_sources(repository, pin.commit, head, lambda _: str(workspace)),
            fork.pin(VLLM),
            f"Nothing was exported. Your commits are still in {workspace}: mend them there.",
        )
    return head, changes


def _with_features(fork: Fork, name: str, changes: FileUpdates) -> FileUpdates:
    """Give each new patch the features of the one that it came from.

    That is a patch whose lines it took over, or one that is gone and had its author and date.
    """
    current = fork.series(name)
    updates = {
        path.removeprefix(f"{name}/"): changes[path]
        for path in changes
        if path.startswith(f"{name}/")
    }
    before = {old.name: old for old in current.patches if old.name in updates}
    after = {
        file: patch.parse(file, content)
        for file, content in updates.items()
        if content is not None and file != series.LISTING
    }
    gone = [old for old in before.values() if old.name not in after]
    old_names: dict[str, str] = {}
    for file, donors in lineage.donors(before, after).items():
        if file not in before:
            namesakes = [old.name for old in gone if _authorship(old) == _authorship(after[file])]
            if donors or len(namesakes) == 1:
                old_names[file] = (donors or namesakes)[0]
        features = membership.features_of(fork, name, old_names.get(file, file))
        for donor in donors:
            if lacking := sorted({*membership.features_of(fork, name, donor)} - {*features}):
                console.warn(
                    f"{file} has lines of {donor}, but is not of its feature {', '.join(lacking)}. "
                    "If it should be, list it there in patchset/fork.toml."
                )
    for old in gone:
        features = membership.features_of(fork, name, old.name)
        if features and old.name not in old_names.values() and after.keys() - before.keys():
            console.warn(
                f"{old.name} of the feature {', '.join(features)} is gone. If a new patch takes "
                "its place, list it under that feature in patchset/fork.toml."
            )
    return membership.with_features(fork, name, changes, old_names)


def _authorship(of: Patch) -> tuple[str, str]:
    return of.description.email, of.description.date


def _finished_head(workspace: Workspace, error: type[ForkError]) -> str:
    """Exporting from the middle of an edit would delete the patches that come later."""
    repository = workspace.repository
    if operation := workspace.operation():
        raise error(f"A git {operation} is under way in {workspace}.", "Finish or abort it first.")
    if repository.is_dirty():
        raise error(
            f"{workspace} has uncommitted changes.",
            "Commit or stash them there (`git status` lists them), and run `vllm-fork export`.",
        )
    head = repository.resolve("HEAD")
    if head is None or repository.text_or_none("symbolic-ref", "--quiet", "HEAD") is None:
        raise error(
            f"{workspace} is not on a branch, so the series may be incomplete.",
            f"Run `git switch {BRANCH}` there, or `git switch -C {BRANCH}` to keep this commit.",
        )
    return head


def _commits(repository: Repository, workspace: Workspace, pin: Pin, head: str) -> list[Commit]:
    if repository.text_or_none("merge-base", "--is-ancestor", pin.commit, head) is None:
        raise ForkError(
            f"The commits in {workspace} do not start from the pin, {pin}.",
            f"Rename {workspace}, run `vllm-fork edit {pin.name}` and cherry-pick your commits.",
        )
    log = repository.text(
        "log", "--reverse", "-z", "--date=raw", f"--format={'%x00'.join(_LOG_FIELDS)}",
        f"{pin.commit}..{head}",
    )  # fmt: skip
    fields, width = log.split("\0")[:-1], len(_LOG_FIELDS)
    records = [fields[start : start + width] for start in range(0, len(fields), width)]
    series.check_length(str(workspace), len(records))
    commits, problems = [], []
    parent_tree = repository.text("rev-parse", f"{pin.commit}^{{tree}}")
    for commit_id, parents, tree, author, address, date, message in records:
        description = Description.of(author, address, date, message)
        title = f'{commit_id[:12]} "{description.subject}"'
        if len(parents.split()) != 1:
            problems.append(f"{title} is a merge")
        elif description.subject.startswith(("fixup! ", "squash! ", "amend! ")):
            problems.append(f"{title} is still to be squashed")
        elif tree == parent_tree:
            problems.append(f"{title} changes nothing")
        elif not description.subject:
            problems.append(f"{title} has no message")
        commits.append(Commit(parent_tree, tree, description))
        parent_tree = tree
    if problems:
        raise ForkError(
            f"Some commits in {workspace} cannot be patches:{itemize(problems)}",
            "Tidy them with `git rebase -i --autosquash` there, and export again.",
        )
    return commits


def _changes(repository: Repository, current: Series, commits: list[Commit]) -> FileUpdates:
    predecessors = _match([patch_files.render(repository, c) for c in commits], current.patches)
    taken = set(current.files)
    names = []
    for position, commit in enumerate(commits):
        if position in predecessors:
            names.append(predecessors[position].name)
        else:
            names.append(patch_files.claim_name(commit.description.subject, taken))
    return patch_files.changes(repository, current, dict(zip(names, commits, strict=True)))


def _match(fresh: list[Patch], existing: list[Patch]) -> dict[int, Patch]:
    """Which file each commit came from, so that amending or rewording it keeps the name."""
    keys: list[Callable[[Patch], Hashable]] = [
        lambda p: (p.description, tuple(p.paths)),
        lambda p: p.description.subject,
        lambda p: (p.description.email, p.description.date, tuple(p.paths)),
        lambda p: p.diff,
    ]
    matches: dict[int, Patch] = {}
    for key in keys:
        used = {candidate.name for candidate in matches.values()}
        free: dict[Hashable, list[Patch]] = {}
        for candidate in existing:
            if candidate.name not in used:
                free.setdefault(key(candidate), []).append(candidate)
        for position, new in enumerate(fresh):
            if position not in matches and (alike := free.get(key(new))):
                matches[position] = alike.pop(0)
    return matches
