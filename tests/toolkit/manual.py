"""The manual's pages, and a reader who types a guide's commands in order."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from sandbox import AUTHOR, write

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TOOLKIT_PAGES = [
    ROOT / "docs" / f"{name}.md"
    for name in (
        *("guides/forks", "guides/adding-patches", "guides/releasing"),
        *("concepts/rebase", "concepts/build", "concepts/gate"),
        *("reference/commands", "reference/files", "reference/environment"),
    )
]

_FENCED = re.compile(r"(?ms)^ *```(\w*)[^\n]*\n(.*?)^ *```")
# A shell would only split such a line into words, so it can start faster without one.
_PLAIN_CALL = re.compile(r"vllm-fork ([\w ./-]+)(?: #.*)?")


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        """An example file names itself in its first line."""
        return re.match(r"# (\S+)\n", self.text)[1]


def blocks(page):
    return [Block(*match) for match in _FENCED.findall(page.read_text())]


def prose(page):
    return _FENCED.sub("", page.read_text())


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


class Reader:
    """Each method takes the guide's next block, so that none is passed over."""

    def __init__(self, name, fork):
        self.unread = blocks(ROOT / "docs/guides" / name)
        self.fork, self.cwd = fork, fork.root
        fork.install_program("vllm-fork", f'#!/bin/sh\nexec "{sys.executable}" -Pm vllm_fork "$@"')
        fork.install_program("editor", '#!/bin/sh\ntest -f "$1" && cp "$HOME/typed/$1" "$1"')
        fork.env["PATH"] += f":{Path(sys.executable).parent}"
        fork.env["EDITOR"] = "editor"

    def will_type(self, files):
        """Say what the next `$EDITOR` is to leave in a file."""
        write(Path(self.fork.env["HOME"], "typed"), files)

    def run(self, start, status=0):
        """Run each line of the block, and return the results. Each must exit with `status`."""
        results = []
        for line in self._next(start).text.splitlines():
            done = self._run_line(line)
            assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
            results.append(done)
        return results

    def save(self, name):
        """Put the example at the top of the file that it names."""
        example, file = self._next(f"# {name}\n").text, self.cwd / name
        file.write_text(example + (file.read_text() if file.exists() else ""))

    def finish(self):
        assert not self.unread, f"No test runs this block:\n{self.unread[0].text}"

    def _next(self, start):
        block = self.unread.pop(0)
        assert block.text.startswith(start), f"No test runs this block:\n{block.text}"
        return block

    def _run_line(self, line):
        if plain := _PLAIN_CALL.fullmatch(line):
            return self.fork.server.run(plain[1].split(), self.cwd, self.fork.env)
        note = self.fork.folder / "cwd"
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", f"trap 'pwd > \"{note}\"' EXIT\n{line}"],
            cwd=self.cwd,
            env=self.fork.env | AUTHOR,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        self.cwd = Path(note.read_text().removesuffix("\n"))
        return done
