"""A script as its author saved it: what runs it, what it says of itself, and its text to run."""

import ast
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_fork import git
from vllm_fork.intake import subjects
from vllm_fork.intake.sources import unnumbered
from vllm_fork.patchset.patch import Description
from vllm_fork.pysource import parsing
from vllm_fork.text import as_utf8, decode, encode, to_lf

_SAYS_NOTHING = re.compile(r"(apply|install|main|run|setup|patch)([-_](all|patch(es)?|vllm))?")
_OPENING_COMMENT = re.compile(r"(?:#!.*\n|#.*(?:coding[:=]|SPDX).*\n|\n)*((?:#.*\n)*)")


@dataclass(frozen=True)
class ScriptFile:
    path: Path

    @cached_property
    def text(self) -> str:
        return _read(self.path)

    @cached_property
    def interpreter(self) -> list[str]:
        """Empty for Python, which must be the scratch install's."""
        shebang = self.text.partition("\n")[0] if self.text.startswith("#!") else ""
        suffix = self.path.suffix.lower()
        if suffix == ".py" or "python" in shebang:
            return []
        if words := shebang.removeprefix("#!").split():
            return words
        has_imports = suffix != ".sh" and re.search(r"(?m)^(import|from) \w", self.text)
        if has_imports and parsing.parse(encode(self.text)):
            return []
        return ["bash"]

    @property
    def stem(self) -> str:
        """What to name its patch after. A name such as run.sh needs its folder's."""
        if _SAYS_NOTHING.fullmatch(self.path.stem.lower()):
            return f"{self.path.resolve().parent.name}-{self.path.stem}"
        return unnumbered(self.path.stem)

    @property
    def description(self) -> Description:
        """Its docstring or opening comment, which often says why the patch exists."""
        note = self._read_note().replace("\0", "")
        subject = subjects.first_sentence(note) or f"Apply {self.stem}{self.path.suffix}"
        origin = f"Made by running {self.path.name} on an installed vLLM."
        opening, _, rest = note.partition("\n\n")
        if " ".join(opening.split()).removesuffix(".") == subject:
            note = rest
        body = f"{note}\n\n{origin}".strip()
        return Description.of(git.NAME, git.EMAIL, git.DATE, f"{subject}\n\n{body}")

    def _read_note(self) -> str:
        module = None if self.interpreter else parsing.parse(encode(self.text))
        if module and (docstring := ast.get_docstring(module)):
            return docstring
        comment = _OPENING_COMMENT.match(self.text)
        assert comment is not None
        return re.sub(r"(?m)^#+ ?", "", comment[1]).strip()

    @cached_property
    def sources(self) -> dict[Path, str]:
        """Its own text and that of the scripts beside it, by their real paths."""
        script = self.path.resolve()
        beside = (path for path in script.parent.iterdir() if path.suffix in (".py", ".sh"))
        readable = (path for path in beside if path.is_file() and os.access(path, os.R_OK))
        return {path: _read(path) for path in readable} | {script: self.text}

    def rewrite(self, redirect: Callable[[str], str]) -> dict[Path, bytes]:
        """Return a new content for itself and for the scripts beside it, where they need one."""
        contents = {path: encode(redirect(text)) for path, text in self.sources.items()}
        return {path: new for path, new in contents.items() if new != path.read_bytes()}


def _read(path: Path) -> str:
    """A shell takes a byte-order mark or a CR for part of a word."""
    return decode(to_lf(as_utf8(path.read_bytes())))
