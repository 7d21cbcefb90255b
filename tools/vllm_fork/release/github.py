"""The one door to `gh`, which finds the repository and its token by itself."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_fork import process
from vllm_fork.text import decode, encode

_MOST_CHARACTERS = 60_000  # GitHub refuses a body of more than 65,536.


@dataclass(frozen=True)
class GitHub:
    root: Path

    def run(self, *args: str, body: str | None = None) -> str:
        given = [] if body is None else ["--body-file", "-"]
        stdin = encode(body or "")
        return decode(process.run(["gh", *args, *given], stdin=stdin, cwd=self.root)).strip()

    def list(self, kind: str, *filters: str, fields: str) -> Any:
        return json.loads(self.run(kind, "list", *filters, "--json", fields))

    def repository(self) -> tuple[str, bool]:
        """Return the repository's address, and whether it takes a login to read it."""
        facts = json.loads(self.run("repo", "view", "--json", "url,isPrivate"))
        return facts["url"], bool(facts.get("isPrivate"))

    def releases(self) -> Any:
        listing = self.run("api", "--paginate", "--slurp", "repos/{owner}/{repo}/releases")
        return [release for page in json.loads(listing) for release in page]


def truncate_body(body: str) -> str:
    """Return the text cut, at a paragraph, to the length that GitHub accepts."""
    if len(body) <= _MOST_CHARACTERS:
        return body.strip()
    return body[:_MOST_CHARACTERS].rpartition("\n\n")[0] + "\n\nThe rest is in the run's artifact."
