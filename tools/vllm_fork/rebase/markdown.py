"""A rebase's report as Markdown for a pull request. Text from patches stays text."""

import re
from collections.abc import Iterable, Iterator

from vllm_fork import console, markup
from vllm_fork.rebase import report
from vllm_fork.rebase.report import Report, ReportLine

_DIFF_LINES = 80


def render(document: Report) -> str:
    lines = [f"## {markup.text(report.title(document))}", "", report.summary(document), ""]
    rows = [
        (patch["name"], patch["subject"], report.outcome(document, patch), report.effect(patch))
        for patch in document["patches"]
    ]
    lines += markup.table(["Patch", "Subject", "Outcome", "Effect"], rows) if rows else []
    sections = [
        (patch["name"], report.patch_lines(document, patch)) for patch in document["patches"]
    ]
    sections.append(("The overlay", report.overlay_lines(document)))
    for name, entries in (*sections, *report.test_sections(document).items()):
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
            body = markup.block(report.clipped(entry.diff, _DIFF_LINES), "diff")
            yield from (f"  {line}" for line in body)
