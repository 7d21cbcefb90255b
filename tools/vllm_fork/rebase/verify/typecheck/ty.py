"""The one door to ty, sealed against the user's configuration, variables and packages."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ty import find_ty_bin

from vllm_fork import process
from vllm_fork.rebase.verify.typecheck import stubs
from vllm_fork.text import decode

_PYTHON = "3.12"
_SETTINGS = f"""\
[environment]
root = ["."]
python = "../environment"
python-version = "{_PYTHON}"
python-platform = "linux"

[src]
respect-ignore-files = false

[analysis]
respect-type-ignore-comments = false

[rules]
missing-override-decorator = "warn"
"""


@dataclass(frozen=True)
class Diagnostic:
    """One message of ty's. Lines and columns count from 1, and `end` is exclusive."""

    rule: str
    message: str
    start: tuple[int, int]
    end: tuple[int, int]


class Project:
    """A scratch folder in which ty sees `source`, the standard library and our stubs."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.source = folder, folder / "source"
        self.source.mkdir()
        (folder / "settings.toml").write_text(_SETTINGS)
        for path, text in stubs.FILES.items():
            file = folder / f"environment/lib/python{_PYTHON}/site-packages" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)

    def check(self, paths: Iterable[str]) -> dict[str, list[Diagnostic]]:
        """Return the diagnostics of some files in `source`, by path."""
        found: dict[str, list[Diagnostic]] = {}
        for item in json.loads(self._run("gitlab", paths)):
            rule, location = item["check_name"], item["location"]
            begin, end = (location["positions"][side] for side in ("begin", "end"))
            found.setdefault(location["path"], []).append(
                Diagnostic(
                    rule,
                    item["description"].removeprefix(f"{rule}: "),
                    (begin["line"], begin["column"]),
                    (end["line"], end["column"]),
                )
            )
        return found

    def explain(self, paths: Iterable[str]) -> dict[tuple[str, str, int], str]:
        """Return the first note on each error, by its rule, path and line.

        Only ty's format for people has the notes.
        """
        notes = {}
        for block in re.split(r"(?m)^(?=(?:error|warning)\[)", self._run("full", paths)):
            heading = re.match(r"error\[(.+?)\].*\n *--> (.+):(\d+):\d+\n", block)
            note = re.search(r"(?m)^info: (?!This violates)(.+)$", block)
            if heading and note:
                notes[heading[1], heading[2], int(heading[3])] = note[1]
        return notes

    def _run(self, output_format: str, paths: Iterable[str]) -> str:
        options = ["--config-file=../settings.toml", f"--output-format={output_format}"]
        command = [find_ty_bin(), "check", *options, "--exit-zero", "--", *paths]
        # A second thread costs about as much CPU time again, since the files share most imports.
        env = {"TY_MAX_PARALLELISM": "1", "XDG_CONFIG_HOME": str(self._folder)}
        return decode(process.run(command, env=env, cwd=self.source))
