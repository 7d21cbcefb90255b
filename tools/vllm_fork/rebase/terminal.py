"""A rebase's report as plain text."""

from collections.abc import Iterable, Iterator

from vllm_fork import console
from vllm_fork.rebase import report
from vllm_fork.rebase.report import Report, ReportLine


def render(document: Report, limit: int | None = 40) -> str:
    lines = [report.title(document), ""]
    width = max((len(patch["name"]) for patch in document["patches"]), default=0)
    for patch in document["patches"]:
        result = ", ".join(filter(None, (report.outcome(document, patch), report.effect(patch))))
        lines += [
            f"{patch['name']:{width}}  {result}",
            *_indented(report.patch_lines(document, patch), limit),
        ]
    if overlay := list(_indented(report.overlay_lines(document), limit)):
        lines += ["the overlay", *overlay]
    for file, entries in report.test_sections(document).items():
        lines += [file, *_indented(entries, limit)]
    if len(lines) > 2:
        lines.append("")
    lines.append(report.summary(document))
    return "\n".join(console.printable(line).replace("\n", "\\n") for line in lines)


def _indented(entries: Iterable[ReportLine], limit: int | None) -> Iterator[str]:
    for entry in entries:
        yield f"    {entry.label + ':':10}{entry.text}"
        yield from (f"{'':14}{line}".rstrip() for line in report.clipped(entry.diff, limit))
