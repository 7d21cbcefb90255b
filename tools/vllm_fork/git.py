"""The one door to git, sealed against the user's configuration, hooks and variables."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from vllm_fork import process
from vllm_fork.process import CommandFailed
from vllm_fork.text import decode, encode

FILE = "100644"
EXECUTABLE = "100755"
SYMLINK = "120000"
GITLINK = "160000"

NAME = "vllm-fork"
EMAIL = "vllm-fork@invalid"
DATE = "946684800 +0000"

_LEAST_VERSION = (2, 32)  # An older one ignores GIT_CONFIG_GLOBAL, and reads the user's settings.
_LEAST_TO_MERGE = (2, 38)  # For `merge-tree --write-tree`.
_SETTINGS = {
    "core.attributesFile": os.devnull,
    "core.excludesFile": os.devnull,
    "core.fsmonitor": "false",
    "core.hooksPath": os.devnull,
    "gc.auto": "0",
    "maintenance.auto": "false",
    "submodule.recurse": "false",
}
_FETCH = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head")
# These say how to reach a remote, and cannot change what a commit id stands for.
_TRANSPORT_VARIABLES = (
    "GIT_ALLOW_PROTOCOL",
    "GIT_ASKPASS",
    "GIT_EXEC_PATH",
    "GIT_HTTP_",
    "GIT_PROXY_",
    "GIT_SSH",
    "GIT_SSL_",
    "GIT_TERMINAL_PROMPT",
)
_TRANSPORT_SETTINGS = (
    r"^(credential|http|protocol|safe|ssh|url)\.|^core\.(askpass|gitproxy|sshcommand)$"
)
_given_credentials: dict[str, str] = {}


@dataclass(frozen=True)
class Entry:
    """What a tree holds at one path."""

    mode: str
    id: str


@dataclass(frozen=True)
class Change:
    """One path in two trees. A rename is two changes: a deletion and an addition."""

    path: str
    old: Entry | None
    new: Entry | None


@dataclass(frozen=True)
class Repository:
    """A repository named by its git directory, so that git never finds an enclosing one."""

    git_dir: Path
    work_tree: Path | None = None
    _reader: process.Pipes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, work_tree: Path) -> "Repository | None":
        """Return the repository whose top folder is exactly `work_tree`."""
        try:
            git_dir = cls(work_tree / ".git", Path(os.sep)).text("rev-parse", "--absolute-git-dir")
        except CommandFailed:
            return None
        return cls(Path(git_dir), work_tree)

    @classmethod
    def enclosing(cls, folder: Path) -> "Repository | None":
        """Return the nearest repository above `folder`, which need not exist.

        Like git, this passes over a stranger's repository, whose settings could run commands.
        """
        owners = {os.geteuid(), folder.stat().st_uid} if folder.exists() else {os.geteuid()}
        for parent in folder.parents:
            if os.path.exists(parent / ".git") and (repository := cls.of(parent)):
                return repository if (parent / ".git").stat().st_uid in owners else None
        return None

    def create(self) -> None:
        """Make the repository, or complete it. Its checkouts hold each blob byte for byte."""
        (self.git_dir / "info").mkdir(parents=True, exist_ok=True)
        (self.git_dir / "info" / "attributes").write_text(
            "* -text -filter -ident -working-tree-encoding\n"
        )
        bare = [] if self.work_tree else ["--bare"]
        options = "--template=", "--initial-branch=main", "--object-format=sha1"
        self.run("init", "--quiet", *options, *bare)

    def uses_sha1(self) -> bool:
        """Return whether its ids are like upstream's, so that it can hold a gitlink to that."""
        return self.text("rev-parse", "--show-object-format") == "sha1"

    def run(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> bytes:
        """Run a git command, and return its output."""
        return process.run(
            ["git", *args], stdin=stdin, env={**self._environment(), **(env or {})}, cwd=self._cwd
        )

    def text(self, *args: str, stdin: bytes = b"", env: Mapping[str, str] | None = None) -> str:
        """Run a git command, and return its output as text without the last newline."""
        return decode(self.run(*args, stdin=stdin, env=env)).removesuffix("\n")

    def query(self, *args: str) -> tuple[bytes, bool]:
        """Run a git command that answers by its status. Return its output and the answer."""
        return process.query(["git", *args], env=self._environment(), cwd=self._cwd)

    @contextmanager
    def open_reader(self) -> Iterator["Repository"]:
        """Yield this repository with one process for all of `read`, `content` and `find`."""
        command = ["git", "cat-file", "--batch"]
        with process.coprocess(command, env=self._environment(), cwd=self._cwd) as pipes:
            yield replace(self, _reader=pipes)

    def feed(self, *args: str) -> AbstractContextManager[IO[bytes]]:
        """Start a git command, and yield its stdin."""
        return process.feed(["git", *args], env=self._environment(), cwd=self._cwd)

    def text_or_none(self, *args: str) -> str | None:
        """Return the output of a query that answers "no such thing" by failing."""
        try:
            return self.text(*args)
        except CommandFailed:
            return None

    def resolve(self, revision: str) -> str | None:
        """Return the id of the commit that `revision` names, or None."""
        return self.text_or_none("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}")

    def fetch(self, remote: str, *refspecs: str, depth: Iterable[str] = ("--depth=1",)) -> None:
        self.run_remote(*_FETCH, *depth, "--", remote, *refspecs)

    def run_remote(self, *args: str) -> str:
        """Talk to a remote, with the user's proxy, certificate and credential settings."""
        given = [(f"url.{full}.insteadOf", remote) for remote, full in _given_credentials.items()]
        settings = _as_variables([*given, *_users_transport_settings(), *_SETTINGS.items()])
        return self.text(*args, env=settings)

    def copy_from(self, other: "Repository", refspec: str) -> None:
        """Take a commit from a repository on this machine, and depend on it no further."""
        # In one release's files, a search for deltas takes seconds and saves next to nothing.
        options = "--update-shallow", "--upload-pack=git -c pack.window=0 upload-pack"
        self.run(*_FETCH, *options, str(other.git_dir), refspec, env={"GIT_ALLOW_PROTOCOL": "file"})

    def entries(self, tree: str, *paths: str) -> dict[str, Entry]:
        """Return every file of a tree, or those at or under `paths`."""
        entries = {}
        for record in self.text("ls-tree", "-r", "-z", tree, "--", *paths).split("\0")[:-1]:
            facts, _, path = record.partition("\t")
            mode, _, object_id = facts.split()
            entries[path] = Entry(mode, object_id)
        return entries

    def staged(self, path: str) -> dict[str, Entry]:
        """Return what the index holds at or under `path`."""
        entries = {}
        for record in self.text("ls-files", "--stage", "-z", "--", path).split("\0")[:-1]:
            facts, _, name = record.partition("\t")
            mode, object_id, _ = facts.split()
            entries[name] = Entry(mode, object_id)
        return entries

    def ignores(self, path: str) -> bool:
        """Return whether a path is untracked, and `git add` would leave it so."""
        try:  # This command refuses literal pathspecs, and expands no pattern anyway.
            self.run("check-ignore", "--quiet", f"./{path}", env={"GIT_LITERAL_PATHSPECS": "0"})
        except CommandFailed:
            return False
        return True

    def blobs(self, names: Iterable[str]) -> list[bytes]:
        """Return the contents of objects that are known to exist, through one process."""
        listing = encode("".join(f"{name}\n" for name in names))
        stream = self.run("cat-file", "--batch", "--buffer", stdin=listing)
        contents, start = [], 0
        while start < len(stream):
            body = stream.index(b"\n", start) + 1
            end = body + int(stream[start:body].split()[2])
            contents.append(stream[body:end])
            start = end + 1
        return contents

    def read(self, tree: str, path: str) -> bytes | None:
        """Return a file of a tree, or None if it has no such file."""
        kind, content = self.find(f"{tree}:{path}") or (None, None)
        return content if kind == "blob" else None

    def content(self, entry: Entry | None) -> bytes:
        """Return an entry's bytes, which are empty for an absent file and for a submodule."""
        stored = entry and entry.mode != GITLINK and self.find(entry.id)
        return stored[1] if stored else b""

    def find(self, name: str) -> tuple[str, bytes] | None:
        """Return an object's type and content."""
        if self._reader is None or "\n" in name:
            kind = self.text_or_none("cat-file", "-t", name)
            return (kind, self.run("cat-file", kind, name)) if kind else None
        questions, answers = self._reader
        questions.write(encode(f"{name}\n"))
        questions.flush()
        *facts, size = answers.readline().split()
        return (decode(facts[1]), answers.read(int(size) + 1)[:-1]) if size.isdigit() else None

    def store(self, content: bytes, kind: str = "blob") -> str:
        """Write an object, and return its id."""
        return self.text("hash-object", "-t", kind, "-w", "--stdin", stdin=content)

    def tree_of(self, commit: str) -> str:
        """Return the id of a commit's tree. A tree's id is returned as it is."""
        stored = self.find(commit)
        return decode(stored[1].split()[1]) if stored and stored[0] == "commit" else commit

    def changes(self, old: str, new: str) -> list[Change]:
        """Return the paths at which two trees differ."""
        fields = self.text("diff-tree", "-r", "-z", "--no-renames", old, new).split("\0")[:-1]
        changes = []
        for facts, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_id, new_id, kind = facts.removeprefix(":").split()
            before = None if kind == "A" else Entry(old_mode, old_id)
            after = None if kind == "D" else Entry(new_mode, new_id)
            changes.append(Change(path, before, after))
        return changes

    def is_dirty(self) -> bool:
        """Return whether the work tree has changes or new files that are not committed."""
        return bool(
            self.run("--no-optional-locks", "status", "--porcelain", "--untracked-files=normal")
        )

    @property
    def _cwd(self) -> Path:
        return self.work_tree or self.git_dir

    def _environment(self) -> dict[str, str]:
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name.startswith(_TRANSPORT_VARIABLES)
        }
        env |= _as_variables(_SETTINGS.items()) | {
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_COMMITTER_EMAIL": EMAIL,
            "GIT_COMMITTER_NAME": NAME,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_DIR": str(self.git_dir),
            "GIT_LITERAL_PATHSPECS": "1",
            "LC_ALL": "C",
        }
        if self.work_tree:
            env["GIT_WORK_TREE"] = str(self.work_tree)
        return env


def require_version(merges: bool = False) -> None:
    """Raise if git is too old for a command, which needs a later one if it `merges` patches."""
    if merges:
        process.require_version("git", _LEAST_TO_MERGE, "Merging patches")
    else:
        process.require_version("git", _LEAST_VERSION, "vllm-fork")


def use_credentials(remote: str, with_credentials: str) -> None:
    """Reach `remote` at another address until this process ends, without storing that."""
    _given_credentials[remote] = with_credentials


def _as_variables(settings: Iterable[tuple[str, str]]) -> dict[str, str]:
    env: dict[str, str] = {}
    for number, (name, value) in enumerate(settings):
        env |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
    return env | {"GIT_CONFIG_COUNT": str(len(env) // 2)}


def _users_transport_settings() -> list[tuple[str, str]]:
    listing = b""
    with suppress(CommandFailed):  # Git fails when nothing matches.
        listing = process.run(
            ["git", "config", "--null", "--get-regexp", _TRANSPORT_SETTINGS],
            env={**os.environ, "GIT_DIR": os.devnull},
        )
    records = (record.partition("\n") for record in decode(listing).split("\0")[:-1])
    return [(name, value if has_value else "true") for name, has_value, value in records]
