"""What an unfinished run of the gate has done, so that the next one can go on from there."""

from dataclasses import dataclass
from pathlib import Path

from vllm_fork import records, storage
from vllm_fork.gate.conditions import Conditions
from vllm_fork.gate.runner import CRASHED, HUNG, TestJob, TestResults


@dataclass(frozen=True)
class Journal:
    """Each finished job's results for one wheel, by the step of the run that it belongs to.

    A step follows from the results before it, so a run that reads these takes the same steps.
    """

    folder: Path
    conditions: Conditions

    def read(self, step: str, job: TestJob) -> TestResults | None:
        return records.read_cached(self._file(step, job), TestResults)

    def write(self, step: str, job: TestJob, results: TestResults) -> None:
        """Keep a job's results, unless whatever ends this run may be their cause."""
        if not any(result.outcome in (HUNG, CRASHED) for result in results.values()):
            records.write(self._file(step, job), results)

    def _file(self, step: str, job: TestJob) -> Path:
        return self.folder / f"{storage.key(step, self.conditions.key(job))}.json"
