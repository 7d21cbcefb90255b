"""A rebase's report as Markdown for a pull request. Text from patches stays text."""

import re
from collections.abc import Iterable, Iterator

from vllm_fork import console, markup
from vllm_fork.rebase.report import wording
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.report.wording import ReportLine

_DIFF_LINES = 80


def render(report: Report) -> str:
    return "\n".join(map(_render_series, report.parts))


def _render_series(report: Report) -> str:
    lines = [f"## {markup.text(wording.title(report))}", "", wording.summary(report), ""]
    rows = [
        (patch.name, patch.subject, wording.outcome(report, patch), wording.effect(patch))
        for patch in report.patches
    ]
    lines += markup.table(["Patch", "Subject", "Outcome", "Effect"], rows) if rows else []
    sections = [(patch.name, wording.patch_lines(report, patch)) for patch in report.patches]
    sections.append(("The overlay", wording.overlay_lines(report)))
    for name, entries in (*sections, *wording.test_sections(report).items()):
        if items := list(_items(entries)):
            lines += ["", f"### {markup.text(name)}", "", *items]
    return "\n".join(lines).strip() + "\n"


def _items(entries: Iterable[ReportLine]) -> Iterator[str]:
    for entry in entries:
        parts = re.split(r"(`[^`\n]+`)", entry.text)
        text = "".join(
            console.printable(p) if n % 2 else markup.text(p) for n, p in enumerate(parts)
        )
        yield f"- **{entry.label.capitalize()}:** {text}"
        if entry.diff:
            body = markup.block(wording.clipped(entry, _DIFF_LINES), "diff")
            yield from (f"  {line}" for line in body)
