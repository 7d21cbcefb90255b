"""The repositories that upstream's CMake would fetch, and local copies to use instead."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from vllm_fork.build.source import cmake
from vllm_fork.build.source.toolchain import Toolchain
from vllm_fork.process import CommandFailed
from vllm_fork.series.stack import Stack

_VARIABLE = re.compile(r"DEFINED ENV\{(\w+_SRC_DIR)\}")
_REMOTE = re.compile(r'(?:GIT_REPOSITORY|_REPO|_GIT)\s+"?(\w+://[^\s")]+)')


def check(
    applied: Stack, scripts: Mapping[str, str], copies: Path | None, toolchain: Toolchain
) -> None:
    """Note a problem for each repository that these CMake scripts need and that cannot be had."""
    every = _fetched(cmake.read_scripts(applied.repository, applied.tip))
    names = {v: v.removeprefix("VLLM_").removesuffix("_SRC_DIR").lower() for v in every}
    folders = sorted(copies.glob("[!.]*/")) if copies else []
    for folder in folders:
        if folder.name not in names.values():
            toolchain.problems.append(f"{folder} is none of {', '.join(sorted(names.values()))}")
    for variable, remote in _fetched(scripts).items():
        copy: Path | None = copies and copies / names[variable]
        if not (copy and copy.exists()):
            copy = Path(os.environ[variable]).absolute() if os.environ.get(variable) else None
        if copy and any(copy.glob("*")):
            toolchain.variables[variable] = str(copy)
            toolchain.versions.append(f"a local {names[variable]}")
        elif copy:
            toolchain.problems.append(f"{copy}, the copy of {names[variable]}, has no files")
        elif remote and not _answers(applied, remote):
            toolchain.problems.append(
                f"{remote} cannot be reached; put a copy in DIR/{names[variable]} and give "
                "--sources DIR"
            )


def _fetched(scripts: Mapping[str, str]) -> dict[str, str | None]:
    revisions = dict[str, str | None]()
    for text in scripts.values():
        for variable in _VARIABLE.finditer(text):
            remote = _REMOTE.search(text, variable.end())
            revisions.setdefault(variable[1], remote[1] if remote else None)
    return revisions


def _answers(applied: Stack, remote: str) -> bool:
    try:
        applied.repository.run_remote("ls-remote", "--", remote, "HEAD")
    except CommandFailed:
        return False
    return True
