"""What a script's scratch install holds: vLLM, and those of its packages that it looks for."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from vllm_fork import console, git
from vllm_fork.build import spliceability
from vllm_fork.build.official import OfficialWheel
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File
from vllm_fork.intake import edited_package
from vllm_fork.intake.script_file import ScriptFile
from vllm_fork.intake.targets import Targets
from vllm_fork.patchset import series
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.series import stack
from vllm_fork.sync import packages, resolve_pin, store
from vllm_fork.text import as_utf8, decode

_AS_A_LOCATION = [
    r"-packages\}?/(\w+)",
    r"\$\{?\w+\}?[\"']?/(\w+)/",
    r"(?m)^(?:---|\+\+\+) (?:\w+/)?(?:src/)?(\w+)/",
    r"(?m)^(?:---|\+\+\+) (\w+)/",
    r"\b(\w+)\.__(?:file|path)__",
    r"\b(?:find_spec|import_module|files)\(\s*[\"'](\w+)",
    r"(?:/|join\(.*,)\s*[\"'](\w+)[\"']",
    r"[\"'\s](\w+)/[\w/]+\.(?:py|cuh?|jinja)\b",
]
_HAS_TEXT = (".py", ".sh", ".patch", ".diff")


@dataclass(frozen=True)
class Project:
    """An official wheel, installed as the commit `start` has it."""

    pin: Pin
    start: str
    wheel: OfficialWheel
    files: dict[str, File | None] = field(default_factory=dict)
    """What differs from the wheel."""

    @classmethod
    def stock(cls, pin: Pin, resources: ExitStack) -> "Project":
        wheel = resources.enter_context(edited_package.open_official_wheel(pin))
        return cls(pin, pin.commit, wheel)

    @cached_property
    def source(self) -> dict[str, git.Entry]:
        return edited_package.source_of(store.ensure(self.pin), self.pin, self.start)


def choose(
    targets: Targets,
    base: str | None,
    script: ScriptFile,
    args: Sequence[str],
    resources: ExitStack,
) -> dict[str, Project]:
    """Return each project by its name, vLLM first."""
    pins = {VLLM: targets.fork.pin(VLLM), targets.name: targets.chosen}
    folders = _folders_named(script, args, targets.by_folder)
    for name in sorted({targets.by_folder[folder] for folder in folders} - pins.keys()):
        if pin := _find_pin(targets, name):
            pins[name] = pin
    projects = {}
    for name, pin in pins.items():
        if release := targets.base_for(name, base):
            pin = resolve_pin.resolve(targets.fork.root, pin, release)
            projects[name] = Project.stock(pin, resources)
        else:
            projects[name] = _patched(targets, Project.stock(pin, resources))
    return projects


def _find_pin(targets: Targets, name: str) -> Pin | None:
    """A package with binaries, such as torch, does not even load without its dependencies."""
    try:
        is_wanted = name in targets.fork.config().pins
        if is_wanted or packages.is_pure(name, targets.requirements[name]):
            return targets.pin(name)
    except ForkError as error:
        console.warn(f"the scratch install lacks {name}, which the script names. {error.cause}")
    return None


def _patched(targets: Targets, stock: Project) -> Project:
    pin, repository = stock.pin, store.ensure(stock.pin)
    tip = stack.apply(repository, pin, targets.fork.series(pin.name)).tip
    files: dict[str, File | None] = {}
    if pin.name == VLLM:
        files |= edited_package.other_packages(targets.fork)
    for change in repository.changes(pin.commit, tip):
        if pin.is_package or spliceability.is_shipped(change.path):
            files[change.path] = None
            if new := change.new:
                files[change.path] = File(repository.content(new), new.mode == git.EXECUTABLE)
    return Project(pin, tip, stock.wheel, files)


def _folders_named(script: ScriptFile, args: Sequence[str], known: Collection[str]) -> set[str]:
    """Return the `known` folders that it, or a file that it uses, names as a place on disk."""
    text = "\n".join([script.text, *args])
    beside = script.path.resolve().parent.iterdir()
    used = [path for path in beside if path.name in text or f"*{path.suffix}" in text]
    for path in (*used, *map(Path, args)):
        is_readable = path.suffix in _HAS_TEXT and os.path.isfile(path) and os.access(path, os.R_OK)
        if is_readable and path.stat().st_size <= series.MAX_PATCH_BYTES:
            text += "\n" + decode(as_utf8(path.read_bytes()))
    names = {name for pattern in _AS_A_LOCATION for name in re.findall(pattern, text)}
    return names.intersection(known)
