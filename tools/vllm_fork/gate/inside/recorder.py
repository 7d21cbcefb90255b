"""A pytest plugin that writes each event as it happens, so that a crash or a hang loses none."""

import json
import re
from pathlib import Path
from typing import Any

import pytest


class Recorder:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.root = str(Path.cwd())  # Taken now, since a test may change it.

    def _name(self, nodeid: str) -> str:
        return nodeid.replace(self.root, "")  # A parameter may hold the scratch folder.

    def _write(
        self,
        nodeid: str,
        outcome: str,
        seconds: float = 0,
        message: str = "",
        line: int | None = None,
    ) -> None:
        with open(self.job["events"], "a") as file:
            print(json.dumps([self._name(nodeid), outcome, seconds, message, line]), file=file)

    def _line(self, report: pytest.TestReport) -> int | None:
        """The last line of the test's own file in the traceback. It is the same on both wheels."""
        name = re.escape(Path(self.job["file"]).name)
        lines = re.findall(rf"(?m)^(?:\S*/)?{name}:(\d+): in ", report.longreprtext)
        return int(lines[-1]) if lines else None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        only, done, excluded = self.job["only"], set(self.job["done"]), self.job["excluded"]
        starts = tuple(entry + separator for entry in excluded for separator in ("[", "::"))

        def is_wanted(name: str) -> bool:
            is_out = name in done or name in excluded or name.startswith(starts)
            return not is_out and (only is None or name in only)

        items[:] = [item for item in items if is_wanted(self._name(item.nodeid))]
        if self.job["skip_cleanup"]:
            for item in items:
                item.add_marker("skip_global_cleanup")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            outcome = "skipped" if report.skipped else "error"
            self._write(self.job["file"], outcome, message=_message(report))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            outcome = "error" if report.failed and report.when != "call" else report.outcome
            line = self._line(report)
            self._write(report.nodeid, outcome, report.duration, _message(report), line)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._write(nodeid, "finished")


def _message(report: pytest.CollectReport | pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    text = str(crash.message if crash else report.longreprtext)
    return text[:2000] if crash else text[-2000:]
