"""`add --script`: what a script that edits an installed vLLM does to the patched tree."""

import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from vllm_fork import console, git, process
from vllm_fork.build import spliceability
from vllm_fork.build.official import OfficialWheel
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File, is_leftover
from vllm_fork.git import Repository
from vllm_fork.intake import edited_package, real_installs, scratch_install, stale_files
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.edited_package import Edit, Edits
from vllm_fork.intake.scratch_install import ScratchInstall, Stamps
from vllm_fork.intake.script_file import ScriptFile
from vllm_fork.intake.tree import blob_id
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import Fork
from vllm_fork.process import CommandFailed
from vllm_fork.series import stack
from vllm_fork.sync import resolve_pin, store
from vllm_fork.text import encode

_SHOWN_LINES = 60
_FINDING_VLLM = (
    "It runs in the scratch site-packages unless --cwd names a folder, with an empty home and "
    "no package but vLLM and those of --with. In its arguments, {vllm} and {site-packages} stand "
    "for the scratch folders."
)


@dataclass(frozen=True)
class Script:
    """A Python or shell script. It runs with the user's rights."""

    path: Path
    args: Sequence[str] = ()
    requirements: Sequence[str] = ()
    cwd: Path | None = None

    def __call__(
        self, fork: Fork, pin: Pin, base: str | None, exclude: Sequence[str]
    ) -> AppliedPatches:
        edited_package.require_vllm(pin, "--script")
        source = pin if base is None else resolve_pin.resolve(fork.root, pin, base)
        repository, start, beside = store.ensure(source), source.commit, {}
        if base is None:
            start = stack.apply(repository, pin, fork.series(VLLM)).tip
            beside = edited_package.other_packages(fork)
        with (
            edited_package.open_official_wheel(source) as wheel,
            tempfile.TemporaryDirectory(prefix="vllm-fork-") as folder,
        ):
            scratch = ScratchInstall(Path(folder).resolve())
            with console.progress(f"Making a scratch install of {source}"):
                scratch.create(wheel, beside | _patched_files(repository, source, start))
            self._install_requirements(scratch, wheel.version)
            rewritten = self._file.rewrite(scratch.redirect)
            before = scratch_install.stamp_files(scratch.site_packages)
            output = self._run(scratch, rewritten)
            edits, outside = _read_edits(scratch, before, wheel, repository.entries(start, VLLM))
            edits = _as_saved(edits, rewritten)
            applied = edited_package.as_patch(
                source, start, wheel, edits, exclude, self._file.description, self._file.stem
            )
        if outside:
            console.warn(
                f"{self.path.name} also changed these, which are not vLLM's, so no patch has them. "
                "A package of your own belongs in patchset/overlay/:"
                + itemize(outside, len(outside))
            )
        if not (applied.patches or applied.excluded):
            raise ForkError(
                f"{self.path.name} changed nothing in vLLM.{_quote(output)}",
                f"Is it applied already, or meant for another release (--base)? {_FINDING_VLLM}",
            )
        if output:
            console.say(f"{self.path.name} has ended.{_quote(output)}")
        self._check(applied, scratch)
        if base is None:
            stale_files.refuse(fork, applied)
        return applied

    @cached_property
    def _file(self) -> ScriptFile:
        return ScriptFile(self.path)

    def _install_requirements(self, scratch: ScratchInstall, version: str) -> None:
        requirements = list(self.requirements)
        if re.search(r"\bpip3?\b", self._file.text) and not scratch_install.bundled_pip():
            requirements.append("pip")
        if requirements:
            scratch.install(requirements, version)

    def _run(self, scratch: ScratchInstall, rewritten: Mapping[Path, bytes]) -> list[str]:
        """Run the script, and return the lines that it printed."""
        file = self.path.absolute()
        if rewritten:
            file = self._file.copy(rewritten, scratch.folder / "script")
        args = [self._expand(arg, scratch) for arg in self.args]
        command = [*(self._file.interpreter or [str(scratch.python)]), str(file), *args]
        cwd, output = self.cwd or scratch.site_packages, []
        env = scratch.variables() | {"PWD": str(cwd)}
        installs = real_installs.find([self.path.resolve().parent, self.cwd or Path.cwd()])
        others = [install for install in installs if not install.is_relative_to(scratch.folder)]
        title = f"Running {shlex.join([self.path.name, *self.args])} with your rights, unconfined"
        with real_installs.guard(others, scratch.site_packages / VLLM) as launcher:
            lines = process.run_logged(
                [*launcher, *command], env=env, cwd=cwd, log=Path(os.devnull)
            )
            try:
                with console.progress(title):
                    for line in lines:
                        output.append(line.rstrip())
            except CommandFailed:
                cause = f"{self.path.name} failed.{_quote(output)}"
                raise ForkError(cause, f"Nothing was added. {_advise(output)}") from None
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

    def _check(self, applied: AppliedPatches, scratch: ScratchInstall) -> None:
        if any(encode(str(scratch.folder)) in commit.patch.diff for commit in applied.patches):
            raise ForkError(
                f"{self.path.name} wrote the path of its site-packages into vLLM, which would be "
                "wrong wherever the wheel is installed.",
                "Make the code that it adds find its files through `__file__`.",
            )
        if any(path.endswith(".rej") for path in applied.leftovers):
            console.warn(f"{self.path.name} left .rej files, so some of its hunks did not apply.")


def _quote(output: list[str]) -> str:
    if not output:
        return " It printed nothing."
    which = "Its output" if len(output) <= _SHOWN_LINES else "The end of its output"
    return f" {which}:" + "".join(f"\n  {line}" for line in output[-_SHOWN_LINES:])


def _advise(output: list[str]) -> str:
    if missing := re.findall(r"No module named '?(?!vllm\b)(\w+)", "\n".join(output)):
        return (
            f"It needs {missing[-1]}. Name its package with --with, or use --with vllm for all of "
            "vLLM's dependencies."
        )
    return _FINDING_VLLM


def _as_saved(edits: Edits, rewritten: Mapping[Path, bytes]) -> Edits:
    """A file beside the script that was only copied into vLLM keeps its own text."""
    originals = {blob_id(content): path for path, content in rewritten.items()}
    restored = dict(edits)
    for path, edit in edits.items():
        if edit and edit.blob in originals:
            restored[path] = replace(edit, location=originals[edit.blob])
    return restored


def _patched_files(repository: Repository, pin: Pin, tip: str) -> dict[str, File | None]:
    def read(entry: git.Entry | None) -> File | None:
        return File(repository.content(entry), entry.mode == git.EXECUTABLE) if entry else None

    changes = repository.changes(pin.commit, tip)
    return {
        change.path: read(change.new) for change in changes if spliceability.is_shipped(change.path)
    }


def _read_edits(
    scratch: ScratchInstall, before: Stamps, wheel: OfficialWheel, source: dict[str, git.Entry]
) -> tuple[Edits, list[str]]:
    """Return what changed in `vllm/`, and the paths that changed elsewhere in site-packages."""
    after = scratch_install.stamp_files(scratch.site_packages)
    edits: dict[str, Edit | None] = {}
    outside = []
    for path in scratch_install.changed_paths(before, after):
        is_upstreams = path in source or path in wheel.members
        if not path.startswith(f"{VLLM}/") or (path in before and not is_upstreams):
            if not is_leftover(path):
                outside.append(path)
            continue
        if path not in after:
            edits[path] = None
            continue
        edit = Edit(scratch.site_packages / path, after[path].executable)
        if path in source and path in before and before[path].executable == edit.executable:
            # A few files are executable in the source only.
            edits[path] = replace(edit, executable=source[path].mode == git.EXECUTABLE)
        elif path in source or not edited_package.is_as_in_wheel(edit.location, wheel, path):
            edits[path] = edit
    return edits, outside
