"""Which tests to run again on either wheel, and what their new results change."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from vllm_fork.gate import comparison, failures
from vllm_fork.gate.comparison import Case
from vllm_fork.gate.runner import NOT_RUN, OWN, PASSED, TestJob, TestResults
from vllm_fork.gate.settings import GateSettings

Retries = dict[TestJob, list[str]]
"""The tests to run again, by a job that runs just those."""


@dataclass
class Results:
    """Both wheels' results so far, and how often each test has been retried on each."""

    stock: dict[TestJob, TestResults]
    ours: dict[TestJob, TestResults]
    cached: set[TestJob]
    """The files whose official results are from an earlier gate."""
    settings: GateSettings
    quick: bool
    flaky: set[tuple[TestJob, str]] = field(default_factory=set)
    _stock_tries: Counter[tuple[TestJob, str]] = field(default_factory=Counter)
    _our_tries: Counter[tuple[TestJob, str]] = field(default_factory=Counter)

    def cases(self) -> list[Case]:
        return list(comparison.cases(self.stock, self.ours, self.flaky, self.settings.differences))

    def due_on_stock(self) -> Retries:
        """Return the official wheel's failures that excuse ours, and may be passing glitches.

        The whole gate's first retry is of the whole file, as a test may need those before it.
        """
        excuses = dict.fromkeys(excuse for case in self.cases() for excuse in case.excuses)
        due = _by_job(
            (job, name)
            for job, name in excuses
            if self._stock_tries[job, name] < self._stock_retries(job)
        )
        if self.quick or self._stock_tries:
            return due
        return {retry.whole: names for retry, names in due.items()}

    def due_on_ours(self) -> Retries:
        """Return the tests that fail the gate and have a retry left."""
        return _by_job(
            (case.job, case.name)
            for case in self.cases()
            if case.status.fails and self._our_tries[case.job, case.name] < self._retries(case.job)
        )

    def update_stock(self, retry: TestJob, names: list[str], new: TestResults) -> None:
        """Replace the official wheel's failures with its latest results."""
        job = retry.whole
        results = self.stock[job]
        if job.file in names and job.file not in new:  # Its tests have now run for the first time.
            del results[job.file]
            results |= {
                n: r for n, r in new.items() if n not in results or results[n].outcome == NOT_RUN
            }
        for name in names:
            self._stock_tries[job, name] += 1
            old, result = results.get(name), new.get(name) or new.get(job.file)
            if old and result:
                results[name] = replace(result, varies=failures.differ_in_words(old, result))

    def update_ours(self, retry: TestJob, names: list[str], new: TestResults) -> None:
        """Take the passes, which are flaky, and keep the first failure of the others."""
        job = retry.whole
        results = self.ours[job]
        if job.file in names and job.file not in new:  # Its tests have now run for the first time.
            del results[job.file]
            names = [*names, *(new.keys() - results.keys())]
        self._our_tries.update((job, name) for name in set(names))
        for name in set(names) & new.keys():
            if new[name].outcome == PASSED:
                self.flaky.add((job, name))
            if new[name].outcome == PASSED or name not in results:
                results[name] = new[name]

    def _retries(self, job: TestJob) -> int:
        return self.settings.own_retries if job.suite == OWN else self.settings.retries

    def _stock_retries(self, job: TestJob) -> int:
        """A cached failure is always run again, since its glitch may have outlasted the retries."""
        if self.quick:
            return int(job in self.cached or self.settings.retries > 0)
        return max(1, self.settings.retries)


def _by_job(tests: Iterable[tuple[TestJob, str]]) -> Retries:
    """A file that failed as a whole, which has a result under its own name, is run whole."""
    by_file = defaultdict(list)
    for job, name in tests:
        by_file[job].append(name)
    return {
        replace(job, only=None if job.file in names else tuple(names)): names
        for job, names in by_file.items()
    }
