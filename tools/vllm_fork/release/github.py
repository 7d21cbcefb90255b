"""The one door to `gh`. It acts on the repository of `origin`, and finds its token by itself."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vllm_fork import credentials, process, scratch
from vllm_fork.errors import ForkError
from vllm_fork.git import Repository
from vllm_fork.patchset.fork import Fork
from vllm_fork.text import decode, encode

REMOTE = "origin"

_LEAST_VERSION = (2, 23)
_MOST_CHARACTERS = 60_000  # GitHub refuses a body of more than 65,536.


@dataclass(frozen=True)
class GitHub:
    root: Path
    url: str
    is_private: bool
    """Whether it takes a login to read the repository."""
    has_issues: bool

    @classmethod
    def of(cls, fork: Fork) -> "GitHub":
        """Return the fork's repository on GitHub. Raise if `gh` cannot reach it."""
        address = fork.repository and fork.repository.text_or_none("remote", "get-url", REMOTE)
        if not address:
            raise ForkError(
                f"The fork has no remote named {REMOTE}, which says where it is on GitHub.",
                f"Add one with `git remote add {REMOTE} URL`.",
            )
        # gh resolves an SSH alias only in a remote, and among several it prefers `upstream`.
        with scratch.folder() as folder:
            alone = Repository(folder / ".git", folder)
            alone.create()
            alone.run("remote", "add", "--", REMOTE, credentials.remove(address))
            view = ["gh", "repo", "view", "--json", "url,isPrivate,hasIssuesEnabled"]
            facts = json.loads(process.run(view, env=_environment(), cwd=folder))
        return cls(fork.root, facts["url"], facts["isPrivate"], facts["hasIssuesEnabled"])

    def run(self, *args: str, body: str | None = None) -> str:
        given = [] if body is None else ["--body-file", "-"]
        return self._run([*args, *given], body or "")

    def list(self, kind: str, *filters: str, fields: str) -> Any:
        return json.loads(self.run(kind, "list", *filters, "--json", fields))

    def edit_pull_request(self, number: int, title: str, body: str) -> None:
        """Before gh 2.82.1, `pr edit` asks for the classic projects, which GitHub has removed."""
        request = ["api", "--method", "PATCH", f"repos/{{owner}}/{{repo}}/pulls/{number}"]
        self._run([*request, "--raw-field", f"title={title}", "--field", "body=@-"], body)

    def releases(self) -> Any:
        listing = self.run("api", "--paginate", "--jq", ".[]", "repos/{owner}/{repo}/releases")
        return [json.loads(line) for line in listing.split("\n") if line]

    def _run(self, args: Sequence[str], stdin: str) -> str:
        # `gh api` takes only the owner and the name from GH_REPO.
        env = _environment() | {"GH_REPO": self.url, "GH_HOST": urlsplit(self.url).netloc}
        output = process.run(["gh", *args], stdin=encode(stdin), env=env, cwd=self.root)
        return decode(output).strip()


def require_gh() -> None:
    """Raise if `gh` is missing or too old."""
    process.require_version("gh", _LEAST_VERSION, "Publishing on GitHub")


def _environment() -> dict[str, str]:
    """Return our variables, without those that lead gh to another repository or colour its JSON."""
    ignored = ("CLICOLOR_FORCE", "GH_FORCE_TTY", "GH_REPO", "GIT_DIR", "GIT_WORK_TREE")
    return {name: value for name, value in os.environ.items() if name not in ignored}


def truncate_body(body: str) -> str:
    """Return the text cut, at a paragraph, to the length that GitHub accepts."""
    if len(body) <= _MOST_CHARACTERS:
        return body.strip()
    return body[:_MOST_CHARACTERS].rpartition("\n\n")[0] + "\n\nThe rest is in the run's artifact."
