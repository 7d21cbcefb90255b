"""`add --script`: what a script that edits an installed vLLM does to the patched tree."""

import ast
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vllm_fork import console, git, process
from vllm_fork.build import spliceability, vendoring
from vllm_fork.build.official import OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File, is_leftover
from vllm_fork.git import Repository
from vllm_fork.intake import edited_package, scratch_install, subjects
from vllm_fork.intake.edited_package import Edits
from vllm_fork.intake.fitting import Fitted
from vllm_fork.intake.scratch_install import ScratchInstall, Stamps
from vllm_fork.intake.sources import unnumbered
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.patchset.patch import Description
from vllm_fork.process import CommandFailed
from vllm_fork.pysource import parsing
from vllm_fork.series import stack
from vllm_fork.sync import resolve_pin, store
from vllm_fork.text import as_utf8, decode, encode

_SHOWN_LINES = 60
_SAYS_NOTHING = re.compile(r"(apply|install|main|run|setup|patch)([-_](all|patch(es)?|vllm))?")
_FINDING_VLLM = (
    "It runs in the scratch site-packages, unless --cwd names a folder. In its arguments, {vllm} "
    "and {site-packages} stand for those folders."
)


@dataclass(frozen=True)
class Script:
    """The way in for a Python or shell script. It runs with the user's rights."""

    path: Path
    args: Sequence[str] = ()
    requirements: Sequence[str] = ()
    cwd: Path | None = None

    def __call__(self, fork: Fork, pin: Pin, base: str | None, exclude: Sequence[str]) -> Fitted:
        edited_package.require_vllm(pin, "--script")
        source = pin if base is None else resolve_pin.resolve(fork.root, pin, base)
        repository, start, beside = store.ensure(source), source.commit, {}
        if source == pin:
            start = stack.apply(repository, pin, fork.series(VLLM)).tip
            beside = _other_packages(fork)
        with (
            edited_package.open_official_wheel(source) as wheel,
            tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder,
        ):
            scratch = ScratchInstall(Path(folder).resolve())
            with console.progress(f"Making a scratch install of {source}"):
                scratch.create(wheel, beside | _patched_files(repository, source, start))
            requirements = list(self.requirements)
            if re.search(r"\bpip3?\b", self._text) and not scratch_install.bundled_pip():
                requirements.append("pip")
            if requirements:
                scratch.install(requirements, wheel.version)
            before = scratch.stamps()
            output = self._run(scratch)
            edits, outside = _read_edits(scratch, before, wheel, repository.entries(start, VLLM))
            fitted = edited_package.as_patch(
                source, start, wheel, edits, exclude, self._description, self._stem
            )
        if outside:
            console.warn(
                f"{self.path.name} also changed these, which are not vLLM's, so no patch has them. "
                f"A package of your own belongs in patchset/overlay/:{itemize(outside)}"
            )
        if not (fitted.patches or fitted.excluded):
            raise ForkError(
                f"{self.path.name} changed nothing in vLLM.{_quote(output)}",
                f"Is it applied already, or meant for another release (--base)? {_FINDING_VLLM}",
            )
        if output:
            console.say(f"{self.path.name} has ended.{_quote(output)}")
        self._check(fitted, scratch)
        return fitted

    @cached_property
    def _text(self) -> str:
        """A shell takes a byte-order mark or a CR for part of a word."""
        return decode(as_utf8(self.path.read_bytes())).replace("\r\n", "\n")

    @cached_property
    def _interpreter(self) -> list[str]:
        """Empty for Python, which must be the scratch install's."""
        shebang = self._text.partition("\n")[0] if self._text.startswith("#!") else ""
        if self.path.suffix == ".py" or "python" in shebang:
            return []
        if words := shebang.removeprefix("#!").split():
            return words
        is_python = not self.path.suffix and re.search(r"(?m)^(import|from) \w", self._text)
        return [] if is_python and parsing.parse(encode(self._text)) else ["bash"]

    @property
    def _stem(self) -> str:
        is_vague = _SAYS_NOTHING.fullmatch(self.path.stem.lower())
        folder = self.path.absolute().parent.name
        return f"{folder}-{self.path.stem}" if is_vague else unnumbered(self.path.stem)

    @property
    def _description(self) -> Description:
        module = None if self._interpreter else parsing.parse(encode(self._text))
        comment = re.match(r"(?:#!.*\n|#.*(?:coding[:=]|SPDX).*\n|\n)*((?:#.*\n)*)", self._text)
        note = (module and ast.get_docstring(module)) or (comment[1] if comment else "")
        subject = subjects.first_sentence(note) or f"Apply {self.path.name}"
        body = f"Made by running {self.path.name} on an installed vLLM."
        return Description(git.NAME, git.EMAIL, git.DATE, subject, body)

    def _run(self, scratch: ScratchInstall) -> list[str]:
        """Run the script, and return the lines that it printed."""
        file, text = self.path.absolute(), scratch.redirect(self._text)
        if text != self._text:
            console.say(f"The site-packages that {file.name} names now means the scratch one.")
        if encode(text) != file.read_bytes():
            file = _stand_in(file.resolve(), encode(text), scratch.folder / "script")
        args = [self._expand(arg, scratch) for arg in self.args]
        command = [*(self._interpreter or [str(scratch.python)]), str(file), *args]
        cwd, output = self.cwd or scratch.site_packages, []
        env = scratch.variables() | {"PWD": str(cwd)}
        title = f"Running {shlex.join([self.path.name, *self.args])} with your rights, unconfined"
        try:
            with console.progress(title):
                for line in process.run_logged(command, env=env, cwd=cwd, log=Path(os.devnull)):
                    output.append(line.rstrip())
        except CommandFailed:
            remedy = f"Nothing was added. {_FINDING_VLLM}"
            if missing := re.findall(r"No module named '?(?!vllm\b)(\w+)", "\n".join(output)):
                remedy = (
                    f"It needs {missing[-1]}. Name its package with --with, or use --with vllm "
                    "for all of vLLM's dependencies."
                )
            raise ForkError(f"{self.path.name} failed.{_quote(output)}", remedy) from None
        return output

    def _expand(self, arg: str, scratch: ScratchInstall) -> str:
        """A relative path keeps its meaning, unless it names something in the scratch install."""
        site = scratch.site_packages
        arg = scratch.redirect(arg).replace("{vllm}", f"{site}/{VLLM}")
        arg = arg.replace("{site-packages}", str(site))
        if self.cwd or os.path.exists(site / arg) or not os.path.exists(arg):
            return arg
        is_path = "/" in arg or os.path.isfile(arg)
        return scratch.redirect(os.path.abspath(arg)) if is_path else arg

    def _check(self, fitted: Fitted, scratch: ScratchInstall) -> None:
        if any(encode(str(scratch.folder)) in each.patch.diff for each in fitted.patches):
            raise ForkError(
                f"{self.path.name} wrote the path of its site-packages into vLLM, which would be "
                "wrong wherever the wheel is installed.",
                "Make the code that it adds find its files through `__file__`.",
            )
        if any(path.endswith(".rej") for path in fitted.leftovers):
            console.warn(f"{self.path.name} left .rej files, so some of its hunks did not apply.")


def _quote(output: list[str]) -> str:
    if not output:
        return " It printed nothing."
    which = "Its output" if len(output) <= _SHOWN_LINES else "The end of its output"
    return f" {which}:" + "".join(f"\n  {line}" for line in output[-_SHOWN_LINES:])


def _stand_in(file: Path, content: bytes, root: Path) -> Path:
    """Write another text for a file, among links to all that lies around the real one."""
    for folder, name in zip(reversed(file.parents), file.parts[1:], strict=True):
        root.mkdir()
        for neighbour in os.listdir(folder) if os.access(folder, os.R_OK) else []:
            if neighbour != name:
                (root / neighbour).symlink_to(folder / neighbour)
        root /= name
    root.write_bytes(content)
    return root


def _patched_files(repository: Repository, pin: Pin, tip: str) -> dict[str, File | None]:
    def read(entry: git.Entry | None) -> File | None:
        return File(repository.content(entry), entry.mode == git.EXECUTABLE) if entry else None

    changes = repository.changes(pin.commit, tip)
    return {each.path: read(each.new) for each in changes if spliceability.is_shipped(each.path)}


def _other_packages(fork: Fork) -> dict[str, File | None]:
    """Return the overlay and the vendored packages, which the patched vLLM may import."""
    patchset = fork.load()
    files: dict[str, File | None] = dict(patchset.overlay)
    for name, pin in patchset.config.pins.items():
        if pin.vendor:
            files |= vendoring.files(stack.squash(store.ensure(pin), pin, patchset.series[name]))
    return files


def _read_edits(
    scratch: ScratchInstall, before: Stamps, wheel: OfficialWheel, source: dict[str, git.Entry]
) -> tuple[Edits, list[str]]:
    """Return what changed in `vllm/`, and the paths that changed elsewhere in site-packages."""
    after, edits, outside = scratch.stamps(), dict[str, File | None](), []
    for path in sorted({path for path, _ in before.items() ^ after.items()}):
        is_upstreams = path in source or path in wheel.members
        if not path.startswith(f"{VLLM}/") or (path in before and not is_upstreams):
            if not is_leftover(path):
                outside.append(path)
            continue
        if path not in after:
            edits[path] = None
            continue
        file = edited_package.read_file(scratch.site_packages / path)
        if path in source and path in before and before[path].executable == file.executable:
            # A few files are executable in the source only.
            edits[path] = replace(file, executable=source[path].mode == git.EXECUTABLE)
        elif path in source or path not in wheel.members or wheel.read(path) != file.content:
            edits[path] = file
    return edits, outside
