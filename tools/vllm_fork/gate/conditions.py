"""What a test file's results depend on, apart from our wheel."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_fork import storage
from vllm_fork.gate.runner import TestJob
from vllm_fork.gate.settings import covers


@dataclass(frozen=True)
class Conditions:
    environment: str
    """A digest of the official wheel, the packages beside it, the hardware and the models."""
    suites: Mapping[str, str]
    """A digest of each suite's files."""
    excluded: Sequence[str]

    def key(self, job: TestJob) -> str:
        """Return a name that changes whenever the job might give other results."""
        excluded = sorted(entry for entry in self.excluded if covers(job.file, entry))
        return storage.key(self.environment, self.suites[job.suite], excluded, job)


def digest_own_tests(root: Path, entries: Iterable[str]) -> str:
    """Return a digest of the top folders that hold the fork's own tests, with all that is there."""
    folders = {root / entry.partition("/")[0] for entry in entries}
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    sources = sorted(path for path in files if "__pycache__" not in path.parts)
    return storage.key([(path.relative_to(root), storage.sha256_of(path)) for path in sources])
