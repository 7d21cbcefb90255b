"""A rebase's report as plain text."""

from collections.abc import Iterable, Iterator

from vllm_fork import console
from vllm_fork.rebase import report
from vllm_fork.rebase.report import Remark, Report


def render(document: Report, limit: int | None = 40) -> str:
    lines = [report.title(document), ""]
    width = max((len(patch["name"]) for patch in document["patches"]), default=0)
    for patch in document["patches"]:
        result = ", ".join(filter(None, (report.outcome(document, patch), report.effect(patch))))
        lines += [f"{patch['name']:{width}}  {result}", *_indented(report.remarks(patch), limit)]
    if overlay := list(_indented(report.overlay_remarks(document), limit)):
        lines += ["the overlay", *overlay]
    lines += [""] * (len(lines) > 2) + [report.summary(document)]
    return "\n".join(console.printable(line).replace("\n", "\\n") for line in lines)


def _indented(remarks: Iterable[Remark], limit: int | None) -> Iterator[str]:
    for remark in remarks:
        yield f"    {remark.label + ':':10}{remark.text}"
        yield from (f"{'':14}{line}".rstrip() for line in report.clipped(remark.diff, limit))
