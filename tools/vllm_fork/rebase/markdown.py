"""A rebase's report as Markdown for a pull request. Text from patches stays text."""

import re
from collections.abc import Iterable, Iterator

from vllm_fork import console
from vllm_fork.rebase import report
from vllm_fork.rebase.report import Remark, Report

_DIFF_LINES = 80


def render(document: Report) -> str:
    lines = [f"## {_text(report.title(document))}", "", report.summary(document), ""]
    if document["patches"]:
        lines += ["| Patch | Subject | Outcome | Effect |", "| --- | --- | --- | --- |"]
    for patch in document["patches"]:
        cells = (
            patch["name"],
            patch["subject"],
            report.outcome(document, patch),
            report.effect(patch),
        )
        lines.append(f"| {' | '.join(map(_text, cells))} |")
    sections = [(patch["name"], report.remarks(patch)) for patch in document["patches"]]
    for name, remarks in (*sections, ("The overlay", report.overlay_remarks(document))):
        if items := list(_items(remarks)):
            lines += ["", f"### {_text(name)}", "", *items]
    return "\n".join(lines).strip() + "\n"


def _items(remarks: Iterable[Remark]) -> Iterator[str]:
    for remark in remarks:
        parts = re.split(r"(`[^`\n]+`)", remark.text)
        text = "".join(console.printable(p) if n % 2 else _text(p) for n, p in enumerate(parts))
        yield f"- **{remark.label.capitalize()}:** {text}"
        if remark.diff:
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", remark.diff)))
            body = map(console.printable, report.clipped(remark.diff, _DIFF_LINES))
            yield from (f"  {line}" for line in (f"{fence}diff", *body, fence))


def _text(text: str) -> str:
    """No markup, and nothing that a forge would turn into a mention, a reference or a link."""
    line = console.printable(text).replace("\n", " ")
    escaped = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[@#]|:(?=//)|\bwww(?=\.)", r"\g<0>&ZeroWidthSpace;", escaped)
