"""Pin a ref of a git remote, and fetch the history between two of its commits."""

import re
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from vllm_fork import console, credentials, git, storage
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.config import ARCHITECTURES, VLLM, Pin
from vllm_fork.process import CommandFailed
from vllm_fork.sync import releases, store

_DAY = 86_400
_ADVICE = "Give them to git through a credential helper or ~/.netrc."


def address(given: str) -> str:
    """Return a remote's address, with a folder's path made absolute."""
    if not given.strip() or given.startswith("-"):
        raise ForkError(f"{given!r} is not the address of a git remote.")
    return str(Path(given).resolve()) if Path(given).exists() else given


def withhold_credentials(remote: str) -> str:
    """Return the address to pin. Any credentials in it serve this command, and are not stored."""
    public = credentials.remove(remote)
    if public != remote:
        git.use_credentials(public, credentials.escape(remote))
        console.warn(f"the credentials for {public} are used now, but not stored. {_ADVICE}")
    return public


def fetch_pin(current: Pin, remote: str, ref: str | None) -> Pin:
    """Fetch a tag, branch or commit, by default the newest release's tag, and return its pin."""
    if remote != current.git:
        remote = withhold_credentials(remote)
    elif credentials.remove(remote) != remote:
        console.warn(f"fork.toml holds credentials for {remote}, for any reader to see. {_ADVICE}")
    if ref is None:
        ref = _newest_tag(remote)
        pinned, newest = releases.as_version(current.rev), releases.as_version(ref)
        if remote == current.git and pinned and newest and pinned >= newest:
            return current
    if not re.fullmatch(r"[^-+^\s:*][^\s:*]*", ref):
        raise ForkError(f"{ref!r} is not a version, a tag, a branch or a commit.")
    rev, commit = _fetch(remote, ref)
    if (remote, commit) == (current.git, current.commit):
        return current
    new = Pin(current.name, commit, git=remote, rev=rev, vendor=current.vendor)
    repository = store.open_repository()
    storage.hold(repository.git_dir / store.source_ref(new))
    with store.lock_for_writing(repository, store.source_ref(new)):
        repository.run("update-ref", store.source_ref(new), commit)
    version = releases.as_version(rev and rev.removeprefix("refs/tags/"))
    if version is None:
        return new
    new = replace(new, version=str(version))
    is_vllm = all(repository.read(commit, p) is not None for p in ("setup.py", "vllm/__init__.py"))
    if new.name == VLLM and is_vllm:
        try:
            wheels = releases.fetch_checksums(VLLM, version, {*ARCHITECTURES}, {ARCHITECTURES[0]})
        except ForkError as error:
            console.warn(f"no official wheel is pinned for {new}. {error.cause}")
        else:
            new = replace(new, wheels=wheels)
    return new


def fetch_history(old: Pin, new: Pin) -> Repository:
    """Fetch the commits between two pins, and return the repository that holds them.

    The store keeps none, to stay small.
    """
    assert new.git
    repository = _open_mirror(new.git)
    done = f"refs/between/{storage.key(*sorted((old.commit, new.commit)))}"
    if repository.resolve(done):
        return repository
    dates = store.open_repository().text("log", "--no-walk", "--format=%ct", old.commit, new.commit)
    since = f"--shallow-since=@{max(0, min(map(int, dates.split())) - _DAY)} +0000"
    refs = [f"refs/commits/{pin.commit}" for pin in (old, new)]
    with (
        store.lock_for_writing(repository, done, *refs),
        console.progress("Fetching upstream's history"),
    ):
        for pin, ref in zip((old, new), refs, strict=True):
            try:
                repository.fetch(pin.git or new.git, f"+{pin.commit}:{ref}", depth=[since])
            except CommandFailed:
                _fetch_everything(repository, pin.git or new.git)
        repository.run("update-ref", done, new.commit)
    return repository


def _open_mirror(remote: str) -> Repository:
    return store.open_repository(f"history/{storage.key(remote)}.git")


def _fetch_everything(repository: Repository, remote: str) -> None:
    depth = ["--unshallow"] if (repository.git_dir / "shallow").exists() else []
    refspecs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
    repository.fetch(remote, *refspecs, depth=depth)


def _fetch(remote: str, wanted: str) -> tuple[str | None, str]:
    """The name by which the remote knows it, if it has one, and the commit."""
    repository = store.open_repository()
    names = [wanted]
    if releases.as_version(wanted):
        names.append(wanted[1:] if wanted.startswith("v") else f"v{wanted}")
    refs = {name: f"refs/fetched/{storage.key(remote, name)}" for name in names}
    for ref in refs.values():
        storage.hold(repository.git_dir / ref)
    is_id = bool(re.fullmatch("[0-9a-f]{40}", wanted))
    needs_history = bool(re.search(r"^[0-9a-f]{4,40}$|[~^]", wanted))
    if is_id and repository.resolve(refs[wanted]):
        return None, wanted
    with (
        store.lock_for_writing(repository, *refs.values()),
        console.progress(f"Fetching {wanted} from {remote}"),
    ):
        for name, ref in refs.items():
            try:
                repository.fetch(remote, f"+{name}:{ref}")
            except CommandFailed as failure:
                if not re.search(
                    "find remote ref|invalid refspec|our ref|unadvert", failure.output
                ):
                    return _last_fetched(repository, refs, remote, failure)
            else:
                if commit := repository.resolve(ref):
                    return None if is_id else name, commit
        if needs_history:
            mirror = _open_mirror(remote)
            with store.lock_for_writing(mirror):
                _fetch_everything(mirror, remote)
            if commit := mirror.resolve(wanted):
                repository.fetch(str(mirror.git_dir), f"+{commit}:{refs[wanted]}")
                return None, commit
    raise ForkError(
        f"{remote} has no tag, branch or commit {wanted}.",
        "Check the name with `git ls-remote`.",
    )


def _last_fetched(
    repository: Repository, refs: dict[str, str], remote: str, failure: CommandFailed
) -> tuple[str, str]:
    for name, ref in refs.items():
        if commit := repository.resolve(ref):
            console.warn(f"cannot reach {remote}; using {name} as it was last fetched.")
            return name, commit
    raise _unreachable(remote, failure)


def fetch_release_tags(remote: str) -> dict[Version, str]:
    """Return the tag of each final release on a remote."""
    try:
        listing = store.open_repository().run_remote("ls-remote", "--tags", "--refs", "--", remote)
    except CommandFailed as failure:
        raise _unreachable(remote, failure) from None
    names: list[str] = re.findall(r"\trefs/tags/(.*)", listing)
    tags = {releases.as_version(name): name for name in names}
    return {
        version: name for version, name in tags.items() if version and not version.is_prerelease
    }


def _newest_tag(remote: str) -> str:
    tags = fetch_release_tags(remote)
    if not tags:
        raise ForkError(f"{remote} has no tag that names a release.", "Name a branch or a commit.")
    return tags[max(tags)]


def _unreachable(remote: str, failure: CommandFailed) -> ForkError:
    return ForkError(f"Cannot reach {remote}:{failure.tail}", "Check the address and the network.")
