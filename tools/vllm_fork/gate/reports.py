"""A verdict as Markdown, and the tests behind it as JUnit XML."""

import itertools
from xml.etree import ElementTree

from vllm_fork import console, markup
from vllm_fork.gate.comparison import Case, Status
from vllm_fork.gate.options import QUICK
from vllm_fork.gate.runner import FAILED, UPSTREAM
from vllm_fork.gate.verdict import NotableTest, Verdict

_TITLES = {
    Status.PASSED: "Passed",
    Status.PASSED_ON_OURS: "Passed, not compared",
    Status.REGRESSED: "Regressed",
    Status.BROKEN: "Broken",
    Status.FLAKY: "Flaky",
    Status.INTENDED: "Intended differences",
    Status.FAILS_DIFFERENTLY: "Failing differently",
    Status.FAILS_ON_BOTH: "Failing on both",
    Status.NEWLY_PASSING: "Passing on ours only",
    Status.SKIPPED: "Skipped",
}


def headline(verdict: Verdict) -> str:
    """Return the verdict in a few sentences."""
    hardware = verdict.hardware
    where = ", ".join(hardware.gpus) or f"the CPU testbed ({hardware.cpu}), with no GPU"
    result = "passed" if verdict.passed else "FAILED"
    tally = f"{verdict.passed_on_both} of upstream's tests passed on both wheels"
    if QUICK in verdict.partial:
        uncompared = verdict.counts.get(UPSTREAM, {}).get(Status.PASSED_ON_OURS, 0)
        tally += f", and {uncompared} that passed on ours did not run on the official one"
    text = f"The gate {result} on {where}. {tally}."
    if verdict.partial:
        text += f" This was a partial run ({' '.join(verdict.partial)}), not fit for a release."
    return text


def summary(verdict: Verdict, limit: int | None = None) -> str:
    """Return the verdict as Markdown, with at most `limit` tests under each heading."""
    wheel = verdict.wheel
    lines = ["## The gate", "", markup.text(headline(verdict)), ""]
    lines += [f"- **{markup.text(objection)}**" for objection in verdict.objections]
    lines += [f"- Wheel: {markup.text(wheel.name)}, sha256 {markup.text(wheel.sha256)}"]
    if verdict.variant:
        lines.append(f"- Built with: {markup.text(str(verdict.variant))}")
    lines.append("")
    columns = dict(_TITLES)
    if QUICK not in verdict.partial:
        del columns[Status.PASSED_ON_OURS]
    counts = ([suite, *(n.get(s, 0) for s in columns)] for suite, n in verdict.counts.items())
    lines += markup.table(["Tests", *columns.values()], counts)

    unreached = [[path] for path in verdict.unreached]
    lines += _section("Patched files that no chosen test reaches", ["File"], unreached, limit)
    for status, title in _TITLES.items():
        rows = [
            [test.test, test.stock or "not run", test.ours, _reason(test)]
            for test in verdict.tests_with(status)
        ]
        is_minor = status in (Status.FAILS_ON_BOTH, Status.NEWLY_PASSING)
        headings = ["Test", "Official wheel", "Ours", "Reason"]
        lines += _section(title, headings, rows, limit, fold=is_minor)
    for title, reasons in ("Left out", verdict.excluded), ("Chosen files", verdict.files):
        rows = [list(row) for row in reasons.items()]
        lines += _section(title, ["Tests", "Reason"], rows, limit, fold=True)
    return "\n".join(lines) + "\n"


def _section(
    title: str, headings: list[str], rows: list[list[str]], limit: int | None, fold: bool = False
) -> list[str]:
    if not rows:
        return []
    shown = rows[:limit]
    body = markup.table(headings, shown)
    if len(shown) < len(rows):
        body += ["", f"And {len(rows) - len(shown)} more."]
    if fold:
        return ["", f"<details><summary>{title}</summary>", "", *body, "", "</details>"]
    return ["", f"### {title}", "", *body]


def _reason(test: NotableTest) -> str:
    if isinstance(test.stock_message, str):
        return f"Official: {_gist(test.stock_message)}. Ours: {_gist(test.message)}"
    return _gist(test.message)


def _gist(message: str) -> str:
    lines = message.strip().splitlines() or [""]
    errors = [line.removeprefix("E ").strip() for line in lines if line.startswith("E ")]
    return (errors[-1] if errors else lines[0])[:160]


def junit(every: list[Case], verdict: Verdict) -> bytes:
    """Return the tests as JUnit XML.

    Only what fails the gate is a failure. A test that fails on both wheels shows as skipped.
    """
    root = ElementTree.Element("testsuites", name=verdict.wheel.name)

    def add(parent: ElementTree.Element, tag: str, **facts: object) -> ElementTree.Element:
        text = {name: console.printable(str(fact)) for name, fact in facts.items()}
        return ElementTree.SubElement(parent, tag, text)

    for name, cases in itertools.groupby(every, lambda case: case.job.suite):
        suite = add(root, "testsuite", name=name)
        for case in cases:
            title, seconds = case.name.partition("::")[2] or case.name, case.ours.seconds
            test = add(
                suite, "testcase", classname=case.job.file, name=title, time=f"{seconds:.3f}"
            )
            message = f"{_TITLES[case.status]}: {case.ours.outcome}: {case.ours.message}"
            if case.status.fails:
                add(test, "failure" if case.ours.outcome == FAILED else "error", message=message)
            elif case.status is Status.FLAKY:
                add(test, "system-out").text = "Flaky: it passed when it was run again."
            elif case.ours.outcome != "passed":
                add(test, "skipped", message=message)
    overall = add(add(root, "testsuite", name="gate"), "testcase", classname="gate", name="verdict")
    if verdict.objections:
        add(overall, "failure", message=" ".join(verdict.objections))
    for suite in root:
        suite.set("tests", str(len(suite)))
        for total, tag in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
            suite.set(total, str(len(suite.findall(f"*/{tag}"))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
