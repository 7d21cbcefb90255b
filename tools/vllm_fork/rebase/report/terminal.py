"""A rebase's report as plain text."""

from collections.abc import Iterable, Iterator

from vllm_fork import console
from vllm_fork.rebase.report import wording
from vllm_fork.rebase.report.records import Report
from vllm_fork.rebase.report.wording import ReportLine


def render(report: Report, limit: int | None = 40) -> str:
    return "\n\n".join(_render_series(part, limit) for part in report.parts)


def _render_series(report: Report, limit: int | None) -> str:
    lines = [wording.title(report), ""]
    width = max((len(patch.name) for patch in report.patches), default=0)
    for patch in report.patches:
        result = ", ".join(filter(None, (wording.outcome(report, patch), wording.effect(patch))))
        lines += [
            f"{patch.name:{width}}  {result}",
            *_indented(wording.patch_lines(report, patch), limit),
        ]
    if overlay := list(_indented(wording.overlay_lines(report), limit)):
        lines += ["the overlay", *overlay]
    for file, entries in wording.test_sections(report).items():
        lines += [file, *_indented(entries, limit)]
    if len(lines) > 2:
        lines.append("")
    lines.append(wording.summary(report))
    return "\n".join(console.printable(line).replace("\n", "\\n") for line in lines)


def _indented(entries: Iterable[ReportLine], limit: int | None) -> Iterator[str]:
    for entry in entries:
        yield f"    {entry.label + ':':10}{entry.text}"
        yield from (f"{'':14}{line}".rstrip() for line in wording.clipped(entry, limit))
