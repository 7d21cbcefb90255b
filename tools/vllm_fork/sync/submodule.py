"""`upstream/`: a checkout of the pin, and the gitlink that records it in the fork's repository."""

import os
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import console, credentials, git, process, storage
from vllm_fork.errors import CheckFailed, ForkError, itemize
from vllm_fork.git import Repository
from vllm_fork.patchset import backups
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.sync import store, subfolder
from vllm_fork.text import encode

PATH = "upstream"
GITHUB = "https://github.com/vllm-project/vllm.git"
# A user's `submodule.recurse` overrides `.gitmodules`, and has git look for a commit that no remote
# has. These settings of the clone override it in turn.
_NO_RECURSION = (f"submodule.{PATH}.active", "fetch.recurseSubmodules")
_PINS = "refs/pins/"
_UNFINISHED = "vllm-fork-syncing"


@dataclass(frozen=True)
class SubmoduleState:
    commit: str | None
    """What is checked out, or None while `upstream/` is empty."""
    gitlink: str | None
    """What the fork's index records, or None if it has no gitlink."""
    problems: list[str]


def inspect(fork: Fork, pin: Pin) -> SubmoduleState:
    """Compare `upstream/`, the gitlink and `.gitmodules` with the pin, without any download."""
    problems, commit, gitlink = [], None, None
    if checkout := Repository.of(fork.root / PATH):
        commit = checkout.resolve("HEAD")
        if (checkout.git_dir / _UNFINISHED).exists():
            problems.append("the last sync was cut short")
        elif commit != pin.commit:
            problems.append(f"{PATH}/ is at {commit}, not at the pin")
        elif checkout.is_dirty():
            problems.append(f"{PATH}/ has local changes")
    if (parent := fork.repository) is None:
        return SubmoduleState(commit, gitlink, problems)
    if has_gitlink(fork):
        gitlink = _gitlink(fork, parent)
        if gitlink != pin.commit:
            problems.append(f"the gitlink is {gitlink or 'missing'}, not the pin {pin.commit}")
    if not _manages_submodule(fork):
        problems += subfolder.problems(fork, parent)
    else:
        problems += [f".gitmodules lacks {k} = {v}" for k, v in _unset(parent, pin).items()]
    return SubmoduleState(commit, gitlink, problems)


def has_gitlink(fork: Fork) -> bool:
    """Return whether `upstream/` is a submodule. In a sub-folder, only its user makes it one."""
    if fork.repository is None:
        return False
    return _manages_submodule(fork) or subfolder.is_submodule(fork, fork.repository, PATH)


def _manages_submodule(fork: Fork) -> bool:
    """Return whether the fork has a repository of its own, and one that can hold the gitlink."""
    return fork.repository is not None and not fork.subfolder and fork.repository.uses_sha1()


def check(fork: Fork) -> None:
    """Raise unless the submodule agrees with the pin."""
    with fork.locked():
        pin = fork.pin(VLLM)
        store.ensure(pin)
        if problems := inspect(fork, pin).problems:
            raise CheckFailed(
                f"{PATH}/ is not as fork.toml and git need it:{itemize(problems)}"
                if fork.repository and not _manages_submodule(fork)
                else f"The submodule does not match fork.toml:{itemize(problems)}",
                "Run `vllm-fork sync`, and commit what it changes.",
            )


def sync(fork: Fork, force: bool = False) -> Pin:
    """Check out the pin in `upstream/`, stage any gitlink, and return the pin."""
    with fork.locked():
        pin = fork.pin(VLLM)
        source, parent = store.ensure(pin), fork.repository
        is_managed = _manages_submodule(fork)
        if parent and not is_managed:
            with storage.locked_folder(parent.git_dir):  # Other forks share its index.
                subfolder.keep_out(fork, parent)
        checkout = _open(fork.root / PATH, parent if is_managed else None)
        _check_out(fork, source, checkout, pin, force)
        if parent and has_gitlink(fork):
            with storage.locked_folder(parent.git_dir):
                _record(fork, parent, pin)
        return pin


def require_pristine(fork: Fork, pin: Pin) -> None:
    """Fail now if a later `sync` would."""
    checkout = _existing(fork.root / PATH)
    if checkout and not (checkout.git_dir / _UNFINISHED).exists():
        _require_no_changes(checkout, pin)


def url(root: Path, pin: Pin) -> str | None:
    """Return the git remote of a pin, or for vLLM's archive, the one that `.gitmodules` names."""
    if pin.git or pin.name != VLLM:
        return pin.git
    setting = ("config", "--file=.gitmodules", f"submodule.{PATH}.url")
    return Repository(root / ".git", root).text_or_none(*setting) or GITHUB


def warn_if_stale(fork: Fork, pin: Pin) -> None:
    checkout = Repository.of(fork.root / PATH)
    if checkout and checkout.resolve("HEAD") != pin.commit and has_gitlink(fork):
        console.warn(
            f"{PATH}/ is not at the pin, so `git commit -a` would record the wrong gitlink. "
            "Run `vllm-fork sync`."
        )


def _existing(folder: Path) -> Repository | None:
    checkout = Repository.of(folder)
    if not checkout and any(not p.match(".*.partial") for p in folder.glob("*")):
        raise ForkError(
            f"{folder} has files, but is not a git checkout.",
            "Move them away and run `vllm-fork sync` again.",
        )
    return checkout


def _require_no_changes(checkout: Repository, pin: Pin) -> None:
    own_commits = checkout.resolve("HEAD") not in (None, pin.commit) and not checkout.run(
        "for-each-ref", "--count=1", "--contains=HEAD"
    )
    if own_commits or checkout.is_dirty():
        raise ForkError(
            f"{PATH}/ has {'commits of its own' if own_commits else 'local changes'}. "
            "It is meant to stay pristine, and no build reads it.",
            "Make changes in `vllm-fork edit`. `vllm-fork sync --force` sets these aside.",
        )


def _open(folder: Path, parent: Repository | None) -> Repository:
    if existing := _existing(folder):
        return existing
    folder.mkdir(exist_ok=True)
    checkout = Repository(parent.git_dir / "modules" / PATH if parent else folder / ".git", folder)
    with process.uninterrupted():
        checkout.create()
        (checkout.git_dir / _UNFINISHED).touch()
        if parent:  # Relative links, as git's own, let the fork be moved or copied.
            checkout.run("config", "core.worktree", os.path.relpath(folder, checkout.git_dir))
            link = f"gitdir: {os.path.relpath(checkout.git_dir, folder)}\n"
            storage.write(folder / ".git", encode(link))
    return checkout


def _check_out(fork: Fork, source: Repository, checkout: Repository, pin: Pin, force: bool) -> None:
    unfinished, head = checkout.git_dir / _UNFINISHED, checkout.resolve("HEAD")
    if unfinished.exists():
        (checkout.git_dir / "index.lock").unlink(missing_ok=True)
    elif not force:
        _require_no_changes(checkout, pin)
        if head == pin.commit:
            return
    with console.progress(f"Checking out {pin} in {PATH}/"):
        checkout.copy_from(source, f"+{pin.commit}:{_PINS}{pin.commit}")
        if head and (force or unfinished.exists()):
            _keep_edits(fork, checkout, pin, head)
        with process.uninterrupted():
            unfinished.touch()
            checkout.run("checkout", "--quiet", "--force", "--detach", pin.commit)
            checkout.run("clean", "--quiet", "--force", "-d")
            unfinished.unlink()


def _keep_edits(fork: Fork, checkout: Repository, pin: Pin, head: str) -> None:
    """Copy the changes, if some file is neither the last pin's nor this one's."""
    pins = checkout.text("for-each-ref", "--merged=HEAD", "--format=%(objectname)", _PINS).split()
    base = head if head in pins else next(iter(pins), pin.commit)
    for tree in dict.fromkeys([*backups.edited_trees(checkout), checkout.tree_of(head)]):
        others = {change.path for change in checkout.changes(pin.commit, tree)}
        if any(change.new and change.path in others for change in checkout.changes(base, tree)):
            diff = checkout.run("diff-tree", "-p", "--binary", "--full-index", base, tree)
            backups.keep_diff(fork, PATH, diff)


def _record(fork: Fork, parent: Repository, pin: Pin) -> None:
    with process.uninterrupted():
        if _gitlink(fork, parent) != pin.commit:
            entry = f"{git.GITLINK},{pin.commit},{fork.in_repository(PATH)}"
            parent.run("update-index", "--add", "--cacheinfo", entry)
            console.say(f"Staged the gitlink {pin.commit}.")
        if fork.subfolder:
            return  # The larger repository's `.gitmodules` is its owner's.
        if unset := _unset(parent, pin):
            for key, value in unset.items():
                parent.run("config", "--file=.gitmodules", f"submodule.{PATH}.{key}", value)
            parent.run("update-index", "--add", ".gitmodules")
        if parent.text_or_none("config", f"submodule.{PATH}.url") is None:
            parent.run("submodule", "--quiet", "init", PATH)
        for key in _NO_RECURSION:
            if parent.text_or_none("config", key) != "false":
                parent.run("config", key, "false")


def _gitlink(fork: Fork, parent: Repository) -> str | None:
    path = fork.in_repository(PATH)
    entry = parent.staged(path).get(path)
    return entry.id if entry and entry.mode == git.GITLINK else None


def _unset(parent: Repository, pin: Pin) -> dict[str, str]:
    """The settings that `.gitmodules` should have and does not."""
    assert parent.work_tree is not None
    remote = url(parent.work_tree, pin) or GITHUB
    wanted = {
        "path": PATH,
        "url": credentials.remove(remote),
        # Cloning the fork must not fetch upstream, where an archive's commit does not even exist.
        "update": "none",
        "fetchRecurseSubmodules": "false",
    }
    present = (parent.text_or_none("config", "--file=.gitmodules", "--list") or "").splitlines()
    return {k: v for k, v in wanted.items() if f"submodule.{PATH}.{k.lower()}={v}" not in present}
