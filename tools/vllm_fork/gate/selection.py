"""Choose test files: a standing list, and those that bear on the files that the series touches."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_fork.build import spliceability
from vllm_fork.errors import ForkError, itemize
from vllm_fork.gate.settings import GateSettings, covers
from vllm_fork.pysource import modules, walking
from vllm_fork.pysource.nodes import Definition, name_of
from vllm_fork.pysource.parsing import parse
from vllm_fork.series import delta
from vllm_fork.series.delta import FileDelta
from vllm_fork.series.stack import Stack
from vllm_fork.text import decode

_IS_TEST = re.compile(r"tests/(.*/)?test_[^/]*\.py")
_NEEDS_A_GPU = re.compile(
    r"\b(vllm_runner|VllmRunner|hf_runner|Remote\w+Server|multi_gpu_\w+|ray\.init|torchrun)\b"
    r"|\bLLM\(|\.from_(engine_args|vllm_config)\(|\bEngineCore\w*\(|device ?= ?.cuda|\.cuda\(\)"
)
_MORE_ON_A_GPU = 3


@dataclass(frozen=True)
class Selection:
    """The test files that the gate runs."""

    upstream: dict[str, str]
    """Files as upstream wrote them, each with why it is chosen."""
    patched: list[str]
    """Files that a patch adds or changes."""
    own: list[str]
    standing: dict[str, list[str]]
    """The files of each entry in the standing list."""
    users: dict[str, set[str]]
    """For each patched file that is built into the wheel, the test files that import it."""

    @property
    def reasons(self) -> dict[str, str]:
        """Each file that runs on both wheels, with why."""
        return self.upstream | dict.fromkeys(self.patched, "changed by a patch")


def choose(applied: Stack, settings: GateSettings, root: Path, on_gpu: bool) -> Selection:
    """Return the test files to run for a series."""
    repository = applied.repository
    pristine, texts = read_tests(applied, applied.pin.commit), read_tests(applied, applied.tip)
    changed = [path for path, text in texts.items() if pristine.get(path) != text]
    entries = (*settings.standing, *(settings.gpu if on_gpu else ()))
    standing = {entry: matching(entry, pristine) for entry in entries}
    own = {entry: own_tests(root, entry) for entry in settings.own}
    if empty := [entry for entry, files in (*standing.items(), *own.items()) if not files]:
        raise ForkError(
            f"These entries of gate.toml name no test file, on {applied.pin}:{itemize(empty)}",
            "Correct them: the tests may have moved.",
        )

    def is_wanted(path: str) -> bool:
        return not any(covers(entry, path) for entry in settings.excluded)

    chosen = {path: "standing" for files in standing.values() for path in files}
    users = {}
    limit = settings.related * (_MORE_ON_A_GPU if on_gpu else 1)
    for file in delta.between(repository, applied.pin.commit, applied.tip):
        if spliceability.is_shipped(file.path) or file.path.startswith(("csrc/", "rust/")):
            ranked = _related_tests(file, texts | pristine)
            users[file.path] = {*ranked, *_related_tests(file, {p: texts[p] for p in changed})}
            fit = (p for p in ranked if p in pristine and is_wanted(p))
            fit = (p for p in fit if on_gpu or not _NEEDS_A_GPU.search(pristine[p]))
            for path in list(fit)[:limit]:
                chosen.setdefault(path, f"bears on {file.path}")
    for path in (entry.partition("::")[0] for entry in settings.differences):
        if path in pristine:
            chosen.setdefault(path, "has an intended difference")
    return Selection(
        upstream={path: reason for path, reason in chosen.items() if is_wanted(path)},
        patched=list(filter(is_wanted, changed)),
        own=[path for files in own.values() for path in files if is_wanted(path)],
        standing=standing,
        users=users,
    )


def read_tests(applied: Stack, commit: str) -> dict[str, str]:
    """Return the text of each test file in a commit."""
    entries = applied.repository.entries(commit, "tests")
    found = {path: entry.id for path, entry in entries.items() if _IS_TEST.fullmatch(path)}
    return dict(zip(found, map(decode, applied.repository.blobs(found.values())), strict=True))


def matching(entry: str, paths: Iterable[str]) -> list[str]:
    """Return the paths that an entry of `gate.toml` names."""
    head = re.split(r"[*?\[]", entry)[0].rstrip("/")
    near = (path for path in paths if path.startswith(head))
    return [path for path in near if covers(entry, path) or fnmatch.fnmatchcase(path, entry)]


def own_tests(root: Path, entry: str) -> list[str]:
    """Return the fork's own test files that an entry names."""
    files = (root / entry.partition("/")[0]).rglob("test_*.py")
    return matching(entry, sorted(path.relative_to(root).as_posix() for path in files))


def _related_tests(file: FileDelta, tests: dict[str, str]) -> list[str]:
    """The tests that use a file, those that are most about the patched part of it first."""
    folder, stem = posixpath.split(re.sub(r"(/__init__)?\.\w+$", "", file.old_path))
    words = set(re.split(r"[/_]", f"{folder}/{stem}")) - {"vllm", ""}
    around = {
        str(name_of(node))
        for hunk in (file.hunks if file.is_python else [])
        for node in walking.definitions_at(file.after, hunk.new_start)
    }
    # Each pattern starts with plain text, which makes it far quicker alone than in an alternation.
    uses = [re.compile(pattern) for pattern in _usage(file, folder, stem)]

    def score(path: str) -> tuple[int, str]:
        is_namesake = posixpath.basename(path) == f"test_{stem}.py"
        mentions = sum(name in tests[path] for name in around if not name.startswith("__"))
        shared = words & set(re.split(r"[/_.]", path))
        return -(4 * is_namesake + 2 * mentions + len(shared)), path

    users = (path for path, text in tests.items() if any(use.search(text) for use in uses))
    return sorted(users, key=score)


def _usage(file: FileDelta, folder: str, stem: str) -> list[str]:
    """Return patterns for the module's name, and for imports of it or of what it defines."""
    if not file.old_path.endswith(".py"):
        return [rf"\b{re.escape(stem)}\b"]
    module, tree = modules.name_of_file(file.old_path), parse(file.before or file.after)
    names = [node.name for node in (tree.body if tree else []) if isinstance(node, Definition)]
    packages = [folder[: at.start()].replace("/", ".") for at in re.finditer("/|$", folder)]

    def imported(origins: list[str], wanted: list[str]) -> str:
        origin, name = ("|".join(map(re.escape, each)) for each in (origins, wanted))
        return rf"from (?:{origin}) import (?:\([^)]*|.*)\b(?:{name})\b"

    end = r"(?![\w.])" if file.old_path.endswith("/__init__.py") else r"\b"
    patterns = [re.escape(module) + end, imported(packages[-1:], [stem])]
    if names:
        patterns.append(imported(packages, names))
    return patterns
