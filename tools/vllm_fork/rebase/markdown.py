"""A rebase's report as Markdown for a pull request. Text from patches stays text."""

import re
from collections.abc import Iterable, Iterator

from vllm_fork import console, markup
from vllm_fork.rebase import report
from vllm_fork.rebase.report import Remark, Report

_DIFF_LINES = 80


def render(document: Report) -> str:
    lines = [f"## {markup.text(report.title(document))}", "", report.summary(document), ""]
    rows = [
        (patch["name"], patch["subject"], report.outcome(document, patch), report.effect(patch))
        for patch in document["patches"]
    ]
    lines += markup.table(["Patch", "Subject", "Outcome", "Effect"], rows) if rows else []
    sections = [(patch["name"], report.remarks(patch)) for patch in document["patches"]]
    for name, remarks in (*sections, ("The overlay", report.overlay_remarks(document))):
        if items := list(_items(remarks)):
            lines += ["", f"### {markup.text(name)}", "", *items]
    return "\n".join(lines).strip() + "\n"


def _items(remarks: Iterable[Remark]) -> Iterator[str]:
    for remark in remarks:
        parts = re.split(r"(`[^`\n]+`)", remark.text)
        text = "".join(
            console.printable(p) if n % 2 else markup.text(p) for n, p in enumerate(parts)
        )
        yield f"- **{remark.label.capitalize()}:** {text}"
        if remark.diff:
            body = markup.block(report.clipped(remark.diff, _DIFF_LINES), "diff")
            yield from (f"  {line}" for line in body)
