"""Read what a script has changed in its scratch install, for each project."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from vllm_fork import git
from vllm_fork.filetree import is_leftover
from vllm_fork.intake import edited_package
from vllm_fork.intake.distributions import Distribution
from vllm_fork.intake.edited_package import Edit, Edits
from vllm_fork.intake.scratch_install import Changes, ScratchInstall
from vllm_fork.intake.script_projects import Project
from vllm_fork.intake.targets import Targets
from vllm_fork.intake.tree import blob_id
from vllm_fork.patchset.config import VLLM
from vllm_fork.sync import packages


def divide(
    targets: Targets,
    projects: Mapping[str, Project],
    changes: Mapping[Distribution | None, Changes],
    resources: ExitStack,
) -> tuple[list[tuple[Project, Changes]], dict[Distribution | None, list[str]]]:
    """Return each project with its changes, and by distribution the paths that are of none."""
    vllm = projects[VLLM]
    edited: list[tuple[Project, Changes]] = [(vllm, {})]
    outside = defaultdict(list)
    for owner, files in changes.items():
        is_reinstalled = any(path.partition("/")[0].endswith(".dist-info") for path in files)
        if owner and owner.name in targets.requirements and not is_reinstalled:
            project = projects.get(owner.name)
            if project is None or project.pin.version != owner.version:  # It came by --with.
                release = packages.fetch_release(owner.name, owner.version)
                targets.pin(owner.name, release)
                project = Project.stock(release, resources)
            edited.append((project, files))
            continue
        for path, change in files.items():
            is_upstreams = path in vllm.source or path in vllm.wheel.members
            if path.startswith(f"{VLLM}/") and (is_upstreams or not change.before):
                edited[0][1][path] = change
            elif not is_leftover(path):
                outside[owner].append(path)
    return edited, outside


def read(
    project: Project, changes: Changes, install: ScratchInstall, rewritten: Mapping[Path, bytes]
) -> Edits:
    """Return a project's edits. A copy of a `rewritten` script gets that script's own text."""
    originals = {blob_id(content): path for path, content in rewritten.items()}
    edits: dict[str, Edit | None] = {}
    for path, change in changes.items():
        if change.after is None:
            edits[path] = None
            continue
        edit = Edit(install.site_packages / path, change.after.executable)
        entry = project.source.get(path)
        if entry and change.before and change.before.executable == edit.executable:
            # A few files are executable in the source only.
            edit = replace(edit, executable=entry.mode == git.EXECUTABLE)
        if entry or not edited_package.is_as_in_wheel(edit.location, project.wheel, path):
            if originals and edit.blob in originals:
                edit = replace(edit, location=originals[edit.blob])
            edits[path] = edit
    return edits
