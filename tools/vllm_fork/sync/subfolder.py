"""Keep a fork's checkouts and state out of the larger repository that it is a sub-folder of.

`upstream/` is no submodule there. Git cannot fetch an archive's commit, and such a submodule makes
`git checkout` fail for everyone who has `submodule.recurse` set, whether they use the fork or not.
A SHA-256 repository is kept the same way, since it cannot hold a gitlink to a SHA-1 commit.
"""

from vllm_fork import console, git, storage
from vllm_fork.git import Repository
from vllm_fork.patchset.fork import LOCAL_STATE, Fork
from vllm_fork.text import as_utf8, decode, encode, line_end

_GITIGNORE = ".gitignore"
_CHECKOUTS = ("upstream", "work")


def is_submodule(fork: Fork, repository: Repository, name: str) -> bool:
    """Return whether the repository's `.gitmodules` declares this folder of the fork."""
    if not repository.uses_sha1():
        return False
    query = ("config", "--file=.gitmodules", "--null", "--get-regexp", r"^submodule\..*\.path$")
    records = (repository.text_or_none(*query) or "").split("\0")
    return fork.in_repository(name) in (record.partition("\n")[2] for record in records)


def problems(fork: Fork, repository: Repository) -> list[str]:
    """Return what would put the fork's checkouts or state into the repository's next commit."""
    messages = [f"git tracks {path} by mistake" for path in _tracked_by_mistake(fork, repository)]
    if "upstream" in _not_ignored(fork, repository) and (fork.root / "upstream/.git").exists():
        messages.append(f"{_GITIGNORE} lacks /upstream/")
    return messages


def keep_out(fork: Fork, repository: Repository) -> None:
    """Have git ignore what the toolkit writes, and stop tracking any of it. No file is deleted."""
    if names := _not_ignored(fork, repository):
        text = _gitignore(fork)
        newline = line_end(text)
        if text and not text.endswith("\n"):
            text += newline
        lines = [f"/{name}/" for name in names]
        storage.write(fork.root / _GITIGNORE, encode(text + newline.join(lines) + newline))
        console.say(f"Added {', '.join(lines)} to {fork.in_repository(_GITIGNORE)}.")
    if paths := _tracked_by_mistake(fork, repository):
        repository.run("update-index", "--force-remove", "--", *paths)
        console.say(f"Git no longer tracks {', '.join(paths)}. That change is staged.")


def _gitignore(fork: Fork) -> str:
    file = fork.root / _GITIGNORE
    return decode(as_utf8(file.read_bytes())) if file.exists() else ""


def _not_ignored(fork: Fork, repository: Repository) -> list[str]:
    listed = {line.rstrip().strip("/") for line in _gitignore(fork).splitlines()}
    missing = (name for name in (*_CHECKOUTS, "dist") if name not in listed)
    return [name for name in missing if not is_submodule(fork, repository, name)]


def _tracked_by_mistake(fork: Fork, repository: Repository) -> list[str]:
    """Return the clone's own state, and the gitlinks that `git submodule` would stop at."""
    paths = list(repository.staged(fork.in_repository(LOCAL_STATE)))
    for name in _CHECKOUTS:
        entries = repository.staged(fork.in_repository(name))
        gitlinks = [path for path, entry in entries.items() if entry.mode == git.GITLINK]
        if gitlinks and not is_submodule(fork, repository, name):
            paths += gitlinks
    return paths
