"""Hand a stopped patch to a person in `work/`, and take back what they made of it."""

from pathlib import Path

from vllm_fork import console
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.git import Entry, Repository
from vllm_fork.merge import cherry_pick, three_way
from vllm_fork.patchset import backups, diff
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.rebase.picking import Pick
from vllm_fork.rebase.plan import Plan
from vllm_fork.rebase.transaction import Decision, Stop
from vllm_fork.series import patch_files, stack, workspace
from vllm_fork.series.stack import Index, Stack
from vllm_fork.series.workspace import Workspace
from vllm_fork.text import encode

_MARKERS = (b"<<<<<<< ", b"||||||| ", b">>>>>>> ")
_SHOWN = "refs/vllm-fork/stopped"
"""The files as a stop has left them, before any edit."""
_TAKEN = "refs/vllm-fork/taken"
"""The last resolution that has gone into the transaction."""


def notes_file(fork: Fork, series: str) -> Path:
    """Return the path of the report that is left beside a stopped workspace."""
    return fork.root / "work" / f"{series}.conflict.txt"


def stage_conflict(fork: Fork, plan: Plan) -> Stop:
    """Commit the patches so far in the workspace, and stage the stopped one as git would."""
    repository, target, stopped = plan.index.repository, plan.transaction.target, plan.stopped_pick
    commits = list(plan.start)
    for pick in plan.picks:
        if pick is stopped:
            break
        if not pick.outcome.drops:
            commits.append(stack.commit(repository, pick.tree, commits[-1], pick.patch.description))
    so_far = Stack(repository, target, Series(target.name, b"", []), commits)
    with console.progress(f"Opening the rebase in work/{target.name}"):
        if opened := Workspace.find(fork, target.name):
            reset(fork, opened, so_far)
        else:
            opened = workspace.create(fork, so_far)
        if stopped is None:
            return Stop(None, so_far.tip)
        _stage(opened.repository, plan.index, stopped, so_far.tip)
    is_empty = stopped.tree == stopped.parent and not stopped.conflicts
    return Stop(stopped.name, so_far.tip, stopped.key, is_empty)


def reset(fork: Fork, opened: Workspace, applied: Stack) -> None:
    """Replace whatever is in the workspace, even after a kill. Edits are copied first."""
    repository = opened.repository
    for stale in (*repository.git_dir.glob("*.lock"), *repository.git_dir.glob("refs/*/*.lock")):
        stale.unlink()
    head = opened.sync_point.head
    known = {_tree(repository, name) for name in (head, _SHOWN, _TAKEN)}
    for tree in dict.fromkeys([*backups.edited_trees(repository), _tree(repository, "HEAD")]):
        if tree and tree not in known:
            backups.keep_diff(fork, opened.name, patch_files.diff(repository, head, tree))
    opened.load(applied, force=True)


def is_untouched(opened: Workspace) -> bool:
    """Return whether the conflict is as the stop has left it."""
    repository = opened.repository
    has_conflicts = bool(repository.run("ls-files", "--unmerged"))
    return has_conflicts and backups.edited_trees(repository) == [_tree(repository, _SHOWN)]


def mark_as_taken(opened: Workspace) -> None:
    """Note that what is staged is in the stored transaction, and so needs no copy."""
    repository = opened.repository
    commit = three_way.commit_on(repository, repository.text("write-tree"), None)
    repository.run("update-ref", _TAKEN, commit)


def read_resolution(opened: Workspace, stop: Stop, store: Repository) -> Decision:
    """Return what is staged in the workspace, committed or not, as the stopped patch."""
    repository = opened.repository
    if operation := opened.operation():
        raise ForkError(f"A git {operation} is under way in {opened}.", "Finish or abort it first.")
    if repository.text_or_none("merge-base", "--is-ancestor", stop.head, "HEAD") is None:
        raise ForkError(
            f"{opened} is no longer on the commit at which the rebase stopped.",
            f"Go back to {stop.head[:12]} there, or run `vllm-fork rebase --abort`.",
        )
    remedy = f"Edit them in {opened} and `git add` them, then run `vllm-fork rebase --continue`."
    for kinds, state in ("U", "are still in conflict"), ("u", "have changes that are not staged"):
        if paths := _names(
            repository, "diff", "--no-ext-diff", "--name-only", f"--diff-filter={kinds}"
        ):
            raise CheckFailed(f"These files {state}:{itemize(paths)}", remedy)
    if untracked := _names(repository, "ls-files", "--others", "--exclude-standard"):
        console.warn(f"these files in {opened} are not added, and stay out:{itemize(untracked)}")

    result = three_way.commit_on(repository, repository.text("write-tree"), stop.head)
    store.copy_from(repository, result)
    changes = patch_files.diff(store, stop.head, result)
    marked = [
        file.paths[-1]
        for file in diff.parse(changes, diff.Dialect.GIT_OUTPUT)
        if any(line.startswith(_MARKERS) for hunk in file.hunks for line in hunk.added)
    ]
    if marked:
        raise CheckFailed(f"These files still have conflict markers:{itemize(marked)}", remedy)
    if changes and stop.patch is None:
        raise ForkError(
            f"{opened} has changes, but the rebase stopped for the overlay, not for a patch.",
            "Put them aside with `git stash` there, and bring them back after the rebase.",
        )
    return Decision(store.tree_of(stop.head), changes, stop.key)


def _names(repository: Repository, *command: str) -> list[str]:
    return sorted(set(repository.text(*command, "-z").split("\0")[:-1]))


def _tree(repository: Repository, revision: str) -> str | None:
    return repository.text_or_none("rev-parse", "--verify", "--quiet", f"{revision}^{{tree}}")


def _stage(target: Repository, index: Index, pick: Pick, head: str) -> None:
    store, (base, ours) = index.repository, pick.merged_from
    unmerged_paths = [c.unmerged for c in pick.conflicts if any(c.unmerged.stages)]
    marked = {}
    if unmerged_paths:
        marked = cherry_pick.with_markers(store, base, pick.parent, ours, list(pick.conflicts))
    shown = {}
    for unmerged in unmerged_paths:
        entry = unmerged.upstream or unmerged.ours
        if entry and unmerged.path in marked:
            entry = Entry(entry.mode, store.store(marked[unmerged.path]))
        shown[unmerged.path] = entry
    commit = three_way.commit_on(store, index.put(pick.tree, shown), head)
    target.copy_from(store, f"+{commit}:{_SHOWN}")
    target.run("read-tree", "--reset", "-u", commit)
    index_info = stack.index_info(dict.fromkeys(shown))
    for unmerged in unmerged_paths:
        for number, entry in enumerate(unmerged.stages, 1):
            if entry:
                target.store(store.content(entry))
                index_info += stack.index_info({unmerged.path: entry}, number)
    target.run("update-index", "-z", "--index-info", stdin=index_info)
    (target.git_dir / "MERGE_MSG").write_bytes(encode(pick.patch.description.message))
