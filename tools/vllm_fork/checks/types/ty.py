"""The one door to ty, sealed against the user's configuration, variables and packages."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from ruff.__main__ import find_ruff_bin
from ty import find_ty_bin

from vllm_fork import process
from vllm_fork.checks.types import stubs
from vllm_fork.text import decode

UNDEFINED = "unresolved-reference"

_PYTHON = "3.12"
# ty does not look for undefined names in `__all__`, nor in a branch that its types rule out.
_RUFF = (
    "check", "--isolated", "--no-cache", "--ignore-noqa", "--quiet", "--select=F821,F822,F823",
    "--output-format=gitlab", f"--target-version=py{_PYTHON.replace('.', '')}",
)  # fmt: skip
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

    def check(self, paths: list[str]) -> dict[str, list[Diagnostic]]:
        """Return the diagnostics of some files in `source`, by path."""
        from_ty = json.loads(self._run("gitlab", paths))
        from_ruff = json.loads(self._run_sealed([find_ruff_bin(), *_RUFF], paths))
        diagnostics: dict[str, list[Diagnostic]] = {}
        for item in from_ty + [item for item in from_ruff if item["check_name"].startswith("F")]:
            name, location = item["check_name"], item["location"]
            start, end = (location["positions"][side] for side in ("begin", "end"))
            diagnostics.setdefault(location["path"], []).append(
                Diagnostic(
                    UNDEFINED if name.startswith("F") else name,
                    item["description"].removeprefix(f"{name}: "),
                    (start["line"], start["column"]),
                    (end["line"], end["column"]),
                )
            )
        return diagnostics

    def explain(self, paths: list[str]) -> dict[tuple[str, str, int], str]:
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

    def _run(self, output_format: str, paths: list[str]) -> str:
        options = ["--config-file=../settings.toml", f"--output-format={output_format}"]
        return self._run_sealed([find_ty_bin(), "check", *options], paths)

    def _run_sealed(self, command: list[str], paths: list[str]) -> str:
        # A second thread costs about as much CPU time again, since the files share most imports.
        env = {"TY_MAX_PARALLELISM": "1", "XDG_CONFIG_HOME": str(self._folder)}
        arguments = ["--exit-zero", *(f"./{path}" for path in paths)]
        return decode(process.run([*command, *arguments], env=env, cwd=self.source))
