"""Refuse Python that a series or the overlay leaves unable to compile."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_fork import console, storage
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import File
from vllm_fork.git import Repository
from vllm_fork.patchset.config import OVERLAY, Pin
from vllm_fork.pysource import compiling
from vllm_fork.series import delta
from vllm_fork.sync import store
from vllm_fork.text import parse_toml

_FORMAT = 1


@dataclass(frozen=True)
class Source:
    """A Python file of ours."""

    path: str
    text: bytes
    origin: str
    """What to blame for it, in a few words."""
    read_original: Callable[[], bytes] = bytes
    """Return what it was before we changed it, which is nothing for a new file."""


def changed_sources(
    repository: Repository, old: str, new: str, blame: Callable[[str], str]
) -> list[Source]:
    """Return the Python files that the tree `new` adds or changes."""
    changed = {
        change.path: change.new.id
        for change in repository.changes(old, new)
        if change.new and delta.is_python(change.path, change.new)
    }

    def source(path: str, text: bytes) -> Source:
        def read_original() -> bytes:
            return next(f.before for f in delta.between(repository, old, new) if f.path == path)

        return Source(path, text, blame(path), read_original)

    return list(map(source, changed, repository.blobs(changed.values())))


def overlay_sources(overlay: Mapping[str, File]) -> list[Source]:
    return [
        Source(f"patchset/{OVERLAY}/{path}", file.content, "the overlay")
        for path, file in overlay.items()
        if path.endswith((".py", ".pyi"))
    ]


def require_compiling(sources: list[Source], vllm: Pin, remedy: str) -> None:
    """Raise if a file compiles on none of the wheel's Pythons, unless its original does not either.

    Warn if it needs a newer one than the oldest of them.
    """
    checker = _Checker(vllm)
    if problems := list(checker.problems(sources)):
        raise ForkError(f"This Python does not compile:{itemize(problems)}", remedy)


@dataclass(frozen=True)
class _Checker:
    vllm: Pin

    def problems(self, sources: list[Source]) -> Iterator[str]:
        unseen = [source for source in sources if not storage.renew(self._marker(source))]
        if not unseen:
            return
        oldest = min(self._pythons)
        on_oldest = compiling.grammar_errors([source.text for source in unseen], oldest)
        for source, too_new in zip(unseen, on_oldest, strict=True):
            if error := compiling.find_error(source.text, self._pythons):
                if not compiling.find_error(source.read_original(), self._pythons):
                    yield _describe(source, error)
            elif not too_new:
                self._marker(source).touch()
            elif compiling.grammar_errors([source.read_original()], oldest) == [[]]:
                problem = _describe(source, too_new[0])
                console.warn(f"the wheel is also for Python 3.{oldest}, which rejects {problem}")

    def _marker(self, source: Source) -> Path:
        """An empty file says that this text has compiled, so a build compiles only what changed."""
        digest = hashlib.sha256(source.text).hexdigest()
        return self._markers / storage.key(_FORMAT, sys.version, self.vllm.commit, digest)

    @cached_property
    def _markers(self) -> Path:
        return storage.cache("compiled")

    @cached_property
    def _pythons(self) -> list[int]:
        from packaging.specifiers import SpecifierSet

        raw = store.ensure(self.vllm).read(self.vllm.commit, "pyproject.toml") or b""
        project = parse_toml(raw, f"pyproject.toml of {self.vllm}").get("project", {})
        wanted = SpecifierSet(project.get("requires-python", ""))
        return [minor for minor in compiling.PYTHONS if f"3.{minor}.99" in wanted]


def _describe(source: Source, error: compiling.CompileError) -> str:
    return f"{source.path}, line {error.line} (in {source.origin}): {error.message}"
