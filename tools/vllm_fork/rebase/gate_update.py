"""What a move to another vLLM changes in the tests that the patchset lists."""

from dataclasses import dataclass, field

from vllm_fork.gate import listed_tests, settings
from vllm_fork.gate.listed_tests import EntryChange
from vllm_fork.gate.moved_tests import MovedTests
from vllm_fork.git import Repository
from vllm_fork.patchset.config import VLLM
from vllm_fork.patchset.fork import GATE, Fork
from vllm_fork.rebase.job import RebaseJob
from vllm_fork.series.patch_files import FileUpdates


@dataclass(frozen=True)
class GateUpdate:
    changes: list[EntryChange] = field(default_factory=list)
    files: FileUpdates = field(default_factory=dict)
    """`gate.toml` and `fork.toml` with the changes made. One that needs none is left out."""


def plan(fork: Fork, job: RebaseJob, repository: Repository) -> GateUpdate:
    """Return the update for a job. Only one that moves vLLM's pin has any."""
    if job.command != "rebase" or job.series != VLLM or job.variant or job.source == job.target:
        return GateUpdate()
    moves = MovedTests(repository, job.source.commit, job.target.commit)
    rules = settings.load(fork.patchset) if (fork.patchset / GATE).is_file() else None
    ours = listed_tests.fork_tests(fork, rules, fork.series(VLLM))
    changes = listed_tests.in_gate(moves, rules, ours) if rules else []
    changes += listed_tests.in_features(moves, fork.config().features, ours)
    files: FileUpdates = {}
    for file in dict.fromkeys(change.file for change in changes):
        raw = (fork.patchset / file).read_bytes()
        if (rewritten := listed_tests.rewrite(raw, file, changes)) != raw:
            files[file] = rewritten
    return GateUpdate(changes, files)
