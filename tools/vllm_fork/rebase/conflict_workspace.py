"""Hand a stopped patch to a person in `work/`, and take back what they made of it."""

from pathlib import Path

from vllm_fork import console
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.git import Entry, Repository
from vllm_fork.patchset import diff
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.series import Series
from vllm_fork.rebase import git_merge
from vllm_fork.rebase.carry import Decision, Step
from vllm_fork.rebase.plan import Plan
from vllm_fork.rebase.stored_formats import Stop
from vllm_fork.series import patch_files, stack, workspace
from vllm_fork.series.stack import Stack
from vllm_fork.series.workspace import Workspace
from vllm_fork.text import encode

_MARKERS = (b"<<<<<<< ", b">>>>>>> ")


def notes_file(fork: Fork, series: str) -> Path:
    """Return the path of the report that is left beside a stopped workspace."""
    return fork.root / "work" / f"{series}.conflict.txt"


def stage_conflict(fork: Fork, plan: Plan) -> Stop:
    """Commit the patches so far in the workspace, and stage the stopped one as git would."""
    repository, job, step = plan.repository, plan.job, plan.stopped_step
    commits = list(plan.start)
    for done in plan.steps:
        if not (done.outcome.drops or done.outcome.stops):
            commits.append(stack.commit(repository, done.tree, commits[-1], done.patch.description))
    so_far = Stack(repository, job.target, Series(job.series, b"", []), commits)
    with console.progress(f"Opening the rebase in work/{job.series}"):
        if opened := Workspace.find(fork, job.series):
            reset(opened, so_far)
        else:
            opened = workspace.create(fork, so_far)
        if step:
            _stage(opened.repository, repository, step, so_far.tip)
    return Stop(step.patch.name if step else None, so_far.tip)


def reset(opened: Workspace, applied: Stack) -> None:
    """Replace whatever the rebase has put in the workspace, even if it was killed doing so."""
    git_dir = opened.repository.git_dir
    for stale in (*git_dir.glob("*.lock"), *git_dir.glob("refs/*/*.lock")):
        stale.unlink()
    opened.load(applied, force=True)


def is_unresolved(opened: Workspace) -> bool:
    """Return whether a file is still in conflict, or a resolution of it is not staged."""
    return bool(_names(opened.repository, "ls-files", "--unmerged"))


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

    result = git_merge.commit_on(repository, repository.text("write-tree"), stop.head)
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
    return Decision(store.tree_of(stop.head), changes)


def _names(repository: Repository, *command: str) -> list[str]:
    return sorted(set(repository.text(*command, "-z").split("\0")[:-1]))


def _stage(target: Repository, store: Repository, step: Step, head: str) -> None:
    unmerged_paths = [each.unmerged for each in step.conflicts if any(each.unmerged.stages)]
    shown = {}
    for unmerged in unmerged_paths:
        entry = unmerged.upstream or unmerged.ours
        shown[unmerged.path] = (
            Entry(entry.mode, store.store(unmerged.marked)) if entry and unmerged.marked else entry
        )
    with stack.scratch_index(store) as index:
        commit = git_merge.commit_on(store, index.put(step.tree, shown), head)
    target.copy_from(store, f"+{commit}:refs/vllm-fork/stopped")
    target.run("read-tree", "--reset", "-u", commit)
    index_info = stack.index_info(dict.fromkeys(shown))
    for unmerged in unmerged_paths:
        for number, entry in enumerate(unmerged.stages, 1):
            if entry:
                target.store(store.content(entry))
                index_info += stack.index_info({unmerged.path: entry}, number)
    target.run("update-index", "-z", "--index-info", stdin=index_info)
    (target.git_dir / "MERGE_MSG").write_bytes(encode(step.patch.description.message))
