"""`add --script`: what a script that edits an installed vLLM does to the patched tree."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_fork import console, scratch
from vllm_fork.confinement import job, landlock
from vllm_fork.confinement.job import Job, Outcome
from vllm_fork.errors import ForkError, itemize
from vllm_fork.intake import (
    edited_package,
    scratch_install,
    script_edits,
    script_projects,
    script_report,
    stale_files,
)
from vllm_fork.intake.applied import AppliedPatches
from vllm_fork.intake.distributions import Distribution
from vllm_fork.intake.scratch_install import Changes, ScratchInstall, Snapshot
from vllm_fork.intake.script_copy import ScriptCopy
from vllm_fork.intake.script_file import ScriptFile
from vllm_fork.intake.script_projects import Project
from vllm_fork.intake.script_redirects import Redirects
from vllm_fork.intake.targets import Targets
from vllm_fork.patchset.config import VLLM
from vllm_fork.text import encode

DEFAULT_SECONDS = 600


@dataclass(frozen=True)
class ScriptRun:
    """What a script did to a scratch install."""

    install: ScratchInstall
    outcome: Outcome
    changes: dict[Distribution | None, Changes]
    rewritten: dict[Path, bytes]
    """The scripts that ran with another text than their own."""
    copy: ScriptCopy


@dataclass(frozen=True)
class Script:
    """A Python or shell script. It can write only to a scratch install."""

    path: Path
    args: Sequence[str] = ()
    requirements: Sequence[str] = ()
    cwd: Path | None = None
    seconds: int = DEFAULT_SECONDS
    is_confined: bool = True

    def __call__(
        self, targets: Targets, base: str | None, exclude: Sequence[str]
    ) -> list[AppliedPatches]:
        edited_package.require_installed(targets.chosen, "--script")
        if self.is_confined:
            _require_landlock()
        with ExitStack() as resources:
            projects = script_projects.choose(targets, base, self._file, self.args, resources)
            run = resources.enter_context(self._run_to_its_end(list(projects.values())))
            edited, outside = script_edits.divide(targets, projects, run.changes, resources)
            results = []
            for project, changes in edited:
                edits = script_edits.read(project, changes, run.install, run.rewritten)
                description, stem = self._file.description, self._file.stem
                results.append(
                    edited_package.as_patch(
                        project.pin, project.start, project.wheel, edits, exclude, description, stem
                    )
                )
        self._name_what_is_left_out(outside)
        output = script_report.quote(run.outcome)
        if not any(applied.patches or applied.excluded for applied in results):
            raise ForkError(
                f"{self.path.name} changed nothing in vLLM.{output}",
                "Is it applied already, or meant for another release (--base)? "
                + script_report.FINDING_VLLM,
            )
        if run.outcome.output:
            console.say(f"{self.path.name} has ended.{output}")
        for applied in results:
            self._check(applied, run.install)
            if targets.base_for(applied.pin.name, base) is None:
                stale_files.refuse(targets.fork, applied)
        return results

    @cached_property
    def _file(self) -> ScriptFile:
        return ScriptFile(self.path)

    @contextmanager
    def _run_to_its_end(self, projects: Sequence[Project]) -> Iterator[ScriptRun]:
        """Start again on a new install for as long as that can spare it a blocked write."""
        redirects = Redirects()
        names = ", ".join(f"{project.pin.name} {project.wheel.version}" for project in projects)
        own_folders = [self.path.resolve().parent, *filter(None, [self.cwd])]
        while True:
            with scratch.folder() as folder:
                install = ScratchInstall(folder)
                with console.progress(f"Making a scratch install of {names}"):
                    install.create([(project.wheel, project.files) for project in projects])
                self._install_requirements(install, projects[0].wheel.version)
                run = self._run(install, redirects)
                blocked = list(map(Path, run.outcome.blocked))
                extended = redirects.extend(blocked, install, own_folders)
                if extended == redirects or run.outcome.exceeded:
                    self._describe_copy(run.copy)
                    script_report.require_success(self.path.name, run.outcome, self.seconds)
                    yield run
                    return
            console.say(
                f"{self.path.name} was kept from changing these, and starts again with scratch "
                f"folders in their place:{itemize(run.outcome.blocked)}"
            )
            redirects = extended

    def _install_requirements(self, install: ScratchInstall, version: str) -> None:
        requirements = list(self.requirements)
        if re.search(r"\bpip3?\b", self._file.text) and not scratch_install.bundled_pip():
            requirements.append("pip")
        if requirements:
            install.install(requirements, version)

    def _run(self, install: ScratchInstall, redirects: Redirects) -> ScriptRun:
        rewritten = self._file.rewrite(lambda text: redirects.apply(text, install))
        file, cwd = self.path.absolute(), self.cwd or install.site_packages
        copy = ScriptCopy(install.folder / "script")
        if rewritten or redirects.folders:
            script = self.path.resolve()
            text = "\n".join([*self._file.sources.values(), *self.args])
            contents = {script: script.read_bytes(), **rewritten}
            copy.create([script.parent, *sorted(redirects.folders)], text, contents)
            file = copy.path_of(script)
            if cwd in redirects.folders:
                cwd = copy.path_of(cwd)
        args = [self._expand(redirects.apply(arg, install), install) for arg in self.args]
        env = {name: redirects.apply(text, install) for name, text in install.variables().items()}
        request = Job(
            command=[*(self._file.interpreter or [str(install.python)]), str(file), *args],
            env=env | {"PWD": str(cwd)},
            cwd=str(cwd),
            seconds=self.seconds,
            writable=[str(install.folder)] if self.is_confined else None,
            mounts=redirects.mounts(install),
        )
        snapshot = Snapshot(install.site_packages)
        title = f"Running {shlex.join([self.path.name, *self.args])}"
        with console.progress(title if self.is_confined else f"{title} unconfined"):
            outcome = job.run(request, install.folder / "supervisor.log")
        changes = snapshot.changes()
        for path in (path for files in changes.values() for path in files):
            redirects.restore_tmp(install.site_packages / path, install, rewritten.values())
        return ScriptRun(install, outcome, changes, rewritten, copy)

    def _expand(self, arg: str, install: ScratchInstall) -> str:
        """A relative path keeps its meaning, unless it names something in the scratch install."""
        site = install.site_packages
        arg = arg.replace("{vllm}", f"{site}/{VLLM}").replace("{site-packages}", str(site))
        if self.cwd or os.path.exists(site / arg) or not os.path.exists(arg):
            return arg
        is_path = "/" in arg or os.path.isfile(arg)
        return install.redirect(os.path.abspath(arg)) if is_path else arg

    def _describe_copy(self, copy: ScriptCopy) -> None:
        if copy.too_large:
            console.warn(
                f"{self.path.name} ran from a copy, which has only links to these, for their size. "
                "`find` and `cp -r` do not follow links:" + itemize(list(map(str, copy.too_large)))
            )
        if changed := copy.changed_originals():
            console.warn(
                f"{self.path.name} changed its copy of these, and the originals are as they were:"
                + itemize(list(map(str, changed)))
            )

    def _name_what_is_left_out(self, outside: Mapping[Distribution | None, list[str]]) -> None:
        for owner, paths in outside.items():
            listing = itemize(paths, len(paths))
            if owner and owner.name != VLLM:
                console.warn(
                    f"{self.path.name} also changed {owner.name} {owner.version}, which vLLM "
                    f"does not require, or installed it anew. So no patch has these:{listing}"
                )
            else:
                console.warn(
                    f"{self.path.name} also changed these, which are not vLLM's, so no patch has "
                    f"them. A package of your own belongs in patchset/overlay/:{listing}"
                )

    def _check(self, applied: AppliedPatches, install: ScratchInstall) -> None:
        if any(encode(str(install.folder)) in commit.patch.diff for commit in applied.patches):
            raise ForkError(
                f"{self.path.name} wrote the path of its site-packages into vLLM, which would be "
                "wrong wherever the wheel is installed.",
                "Make the code that it adds find its files through `__file__`.",
            )
        if any(path.endswith(".rej") for path in applied.leftovers):
            console.warn(f"{self.path.name} left .rej files, so some of its hunks did not apply.")


def _require_landlock() -> None:
    """Raise unless this system can confine a script."""
    if not landlock.version():
        raise ForkError(
            "Nothing here can keep a script from changing your files: that needs Landlock, which "
            "is in Linux 5.13 and later, unless it is turned off or a container forbids it.",
            "If you have read the script and trust it, `add --script` takes --unconfined.",
        )
