"""What a move to another vLLM changes in the tests that the patchset lists."""

from dataclasses import dataclass, field

from vllm_fork import storage
from vllm_fork.gate import listed_tests, settings
from vllm_fork.gate.listed_tests import EntryChange
from vllm_fork.gate.moved_tests import MovedTests
from vllm_fork.git import Repository
from vllm_fork.patchset.config import VLLM, Pin
from vllm_fork.patchset.fork import GATE, Fork
from vllm_fork.series.patch_files import FileUpdates


@dataclass(frozen=True)
class GateUpdate:
    inputs: str = ""
    """A checksum of the lists, which a person may edit at a stop."""
    changes: list[EntryChange] = field(default_factory=list)


def plan(fork: Fork, old: Pin, new: Pin, repository: Repository, earlier: GateUpdate) -> GateUpdate:
    """Return what becomes of the listed tests when a pin moves. Only vLLM's has any."""
    if old.name != VLLM or old == new:
        return GateUpdate()
    rules = settings.load(fork.patchset) if (fork.patchset / GATE).is_file() else None
    ours, features = listed_tests.fork_tests(fork, rules, fork.series(VLLM)), fork.config().features
    inputs = storage.key(rules, features, sorted(ours))
    if inputs == earlier.inputs:
        return earlier
    moves = MovedTests(repository, old.commit, new.commit)
    changes = listed_tests.in_gate(moves, rules, ours) if rules else []
    return GateUpdate(inputs, changes + listed_tests.in_features(moves, features, ours))


def rewrite(fork: Fork, changes: list[EntryChange]) -> FileUpdates:
    """Return `gate.toml` and `fork.toml` with the changes made. One that needs none is left out."""
    files: FileUpdates = {}
    for file in dict.fromkeys(change.file for change in changes):
        raw = (fork.patchset / file).read_bytes()
        if (rewritten := listed_tests.rewrite(raw, file, changes)) != raw:
            files[file] = rewritten
    return files
