"""The official wheel's results, kept for each test file."""

from dataclasses import dataclass

from vllm_fork import records, storage
from vllm_fork.gate.conditions import Conditions
from vllm_fork.gate.runner import CRASHED, HUNG, PASSED, SKIPPED, TestJob, TestResults


@dataclass(frozen=True)
class Baseline:
    """The cache of the official wheel's results under one set of conditions."""

    conditions: Conditions

    def cached(self, jobs: list[TestJob]) -> dict[TestJob, TestResults]:
        """Return the results of those of `jobs` that have been kept."""
        found = {job: self._read(job) for job in jobs}
        return {job: results for job, results in found.items() if results is not None}

    def _read(self, job: TestJob) -> TestResults | None:
        return records.read_cached(storage.cache("baselines") / self._name(job), TestResults)

    def keep(self, job: TestJob, results: TestResults) -> None:
        """Cache a file's results, unless they show a fault that may be the machine's.

        A cached failure never excuses anything by itself: see `retries`.
        """
        outcomes = {result.outcome for result in results.values()}
        is_plausible = PASSED in outcomes or outcomes <= {SKIPPED} or results.keys() == {job.file}
        if is_plausible and not outcomes & {HUNG, CRASHED}:
            file = storage.cache("baselines") / self._name(job)
            with storage.locked(file):
                records.write(file, results)

    def _name(self, job: TestJob) -> str:
        return f"{self.conditions.key(job)}.json"
