"""Warn of a module that our code imports as it loads, and that the wheel does not require."""

import ast
import re
import sys
from collections.abc import Iterable, Mapping

from vllm_fork import console, storage
from vllm_fork.errors import itemize
from vllm_fork.filetree import File
from vllm_fork.pysource import parsing
from vllm_fork.series.stack import Stack
from vllm_fork.text import decode

# Parsing every file would take longer than the rest of a build, so this picks the ones to parse.
_IMPORT = re.compile(rb"(?m)^(?:from[ \t]+(\w+)|import[ \t]+(.*))")


def warn_of_unrequired(
    files: Mapping[str, File], members: Iterable[str], metadata: bytes, vllm: Stack
) -> None:
    """Check the unconditional imports of `files`, in a wheel with these members and METADATA."""
    available = {path.partition("/")[0].partition(".")[0] for path in members}
    available |= sys.stdlib_module_names | {"triton"}  # torch requires it.
    for requirement in re.findall(r"(?m)^Requires-Dist: *([\w.-]+)", decode(metadata)):
        name = re.sub(r"[-.]", "_", requirement.lower())
        available |= {name, name.removeprefix("py"), *name.split("_")}
    problems = []
    for path, file in files.items():
        if not path.endswith(".py") or _mentioned(file.content) <= available:
            continue
        for line, module in _imports(file.content):
            if module in available or module.lower() in available:
                continue
            if _upstream_imports(vllm, module):
                available.add(module)
            else:
                problems.append(f"{path}, line {line}: {module}")
    if problems:
        console.warn(
            f"the wheel requires no package by the name of these imports:{itemize(problems)}\n"
            "Add each to requirements/common.txt in a patch, or import it only where it is used."
        )


def _mentioned(source: bytes) -> set[str]:
    modules = set()
    for package, listed in _IMPORT.findall(source):
        modules |= set(re.findall(r"(?:^|,)\s*(\w+)", decode(package or listed)))
    return modules


def _imports(source: bytes) -> list[tuple[int, str]]:
    """Return the line and the top-level package of each absolute import that always runs."""
    imports = []
    module = parsing.parse(source)
    for node in module.body if module else []:
        if isinstance(node, ast.Import):
            imports += [(node.lineno, alias.name.partition(".")[0]) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            imports.append((node.lineno, node.module.partition(".")[0]))
    return imports


def _upstream_imports(vllm: Stack, module: str) -> bool:
    """What stock vLLM imports in the same way comes with its dependencies, under whatever name."""
    marker = storage.cache("verified") / storage.key("imports", vllm.pin.commit, module)
    if not storage.renew(marker):
        pattern = rf"^(from|import) {module}([ .,]|$)"
        search = ("grep", "--quiet", "--extended-regexp", pattern, vllm.pin.commit, "--", "vllm")
        if not vllm.repository.query(*search)[1]:
            return False
        marker.touch()
    return True
