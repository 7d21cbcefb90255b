"""The report of a rebase as a document, which is also its JSON, and the sentences that tell it."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from vllm_fork import console
from vllm_fork.gate import listed_tests
from vllm_fork.gate.listed_tests import EntryChange
from vllm_fork.patchset.config import VLLM
from vllm_fork.rebase import class_changes, diagnosis, next_steps
from vllm_fork.rebase.carry import Step
from vllm_fork.rebase.class_changes import ClassChange
from vllm_fork.rebase.diagnosis import Cause, Diagnosis, Fate
from vllm_fork.rebase.plan import Plan

FORMAT = 1

Report = dict[str, Any]

_OUTCOMES = {
    "clean": "merged cleanly",
    "resolved": "resolved automatically",
    "remembered": "resolved as remembered",
    "manual": "resolved by hand",
    "merged": "dropped, as upstream has merged it",
    "skipped": "dropped on request",
    "parked": "parked",
    "conflict": "conflict",
    "failed": "failed verification",
    "waiting": "not tried yet",
}


@dataclass(frozen=True)
class ReportLine:
    """One labelled line of a report, with the diff that goes under it."""

    label: str
    text: str
    diff: str = ""


def of(plan: Plan) -> Report:
    """Return a plan's report, in the form of its JSON."""
    job = plan.job
    waiting: Report = {"outcome": "waiting", "effect": None, "stop": None} | {
        key: [] for key in ("resolutions", "conflicts", "problems", "warnings", "classes")
    }
    subjects = {p.name: p.description.subject for p in job.incoming or plan.current.patches}
    document = {
        "format": FORMAT,
        "command": job.command,
        "series": job.series,
        "from": job.source.describe(),
        "to": job.target.describe(),
        "ok": plan.is_complete,
        "state": _state(plan),
        "patches": [_patch(plan, step) for step in plan.steps]
        + [{"name": name, "subject": subjects[name]} | waiting for name in plan.waiting],
        "overlay": {
            "problems": [asdict(finding) for finding in plan.overlay_problems],
            "warnings": [asdict(finding) for finding in plan.overlay_warnings],
            "fixed": [asdict(finding) for finding in plan.overlay_fixes],
        },
        "tests": [asdict(change) for change in plan.gate.changes],
    }
    return document | {"variant": job.variant.carry_options} if job.variant else document


def _state(plan: Plan) -> str:
    if plan.is_trial or (plan.is_complete and plan.job.variant):
        return "checked"
    return "landed" if plan.is_complete else "stopped"


def _patch(plan: Plan, step: Step) -> dict[str, object]:
    if step.stopped:
        return _patch(plan, step.stopped) | {"outcome": step.outcome.value, "effect": None}
    conflicts, found = [], plan.diagnoses.get(step.patch.name)
    for conflict in step.conflicts:
        changes = plan.upstream_side[step.patch.name, conflict.unmerged.path]
        fates = found.fates.get(conflict.unmerged.path, []) if found else []
        conflicts.append(
            {
                "path": conflict.unmerged.path,
                "reasons": conflict.reasons,
                "upstream_diff": changes.diff,
                "upstream_commits": [{"id": i, "subject": s} for i, s in changes.commits],
                "names": [asdict(fate) for fate in fates],
            }
        )
    return {
        "name": step.patch.name,
        "subject": step.patch.description.subject,
        "outcome": step.outcome.value,
        "stop": found and _stop(plan, step, found),
        "effect": step.effect and {"same": step.effect.is_same, **asdict(step.effect)},
        "resolutions": [asdict(finding) for finding in step.resolutions],
        "conflicts": conflicts,
        "problems": [asdict(finding) for finding in step.problems],
        "warnings": [asdict(finding) for finding in step.warnings],
        "classes": [asdict(change) for change in plan.classes.get(step.patch.name, [])],
    }


def _stop(plan: Plan, step: Step, found: Diagnosis) -> dict[str, str]:
    job = plan.job
    series = "" if job.series == VLLM else f" --series {job.series}"
    fix = f"fix it in work/{job.series}, `git add` it, and run `vllm-fork rebase --continue`"
    drop = "`vllm-fork rebase --skip`"
    if plan.is_trial:
        start = next_steps.start_command(replace(job, parks_stops=False))
        fix = f"run `{start}`, and fix it at the stop"
    if job.variant:
        drop = "`--without` its feature"
    elif plan.is_trial:
        drop = f"`vllm-fork drop{series} {shlex.quote(step.patch.name)}`"
    elif job.parks_stops:
        unpark = f"vllm-fork unpark{series} {shlex.quote(step.patch.name)}"
        fix = f"run `{unpark}`, and fix it at the stop"
        drop = f"`vllm-fork drop{series} {shlex.quote(step.patch.name)}`"
    advice = {
        Cause.ADOPTED: f"compare the two; {drop} drops the patch, or else {fix}",
        Cause.DELETED: f"{fix}; or {drop}, if it is obsolete",
    }
    return {"cause": found.cause, "detail": found.sentence, "next": advice.get(found.cause, fix)}


def title(report: Report) -> str:
    old, new = (
        p["version"] or p["rev"] or p["commit"][:12] for p in (report["from"], report["to"])
    )
    if "variant" in report:
        return f"{report['series']} {old} with {report['variant']}"
    if report["command"] == "rebase":
        return f"{report['series']} {old} to {new}"
    written_for = f", from {old}" if report["from"] != report["to"] else ""
    return f"{report['command'].capitalize()} on {report['series']} {new}{written_for}"


def outcome(report: Report, patch: dict[str, Any]) -> str:
    """Return a patch's outcome in words."""
    if patch["outcome"] == "merged" and report["command"] != "rebase":
        return "dropped, as it would change nothing"
    if patch["outcome"] == "skipped" and "variant" in report:
        return "left out with its feature"
    return _OUTCOMES[patch["outcome"]]


def effect(patch: dict[str, Any]) -> str:
    """Return in words whether a patch's effect has changed."""
    if not patch["effect"]:
        return ""
    return "same effect" if patch["effect"]["same"] else "effect changed"


def summary(report: Report) -> str:
    """Return the sentence that counts the outcomes."""
    tally = Counter(patch["outcome"] for patch in report["patches"])
    parts = [f"{tally[name]} {name}" for name in _OUTCOMES if tally[name]]
    text = console.count(tally.total(), "patch") + (f": {', '.join(parts)}." if parts else ".")
    if problems := report["overlay"]["problems"]:
        text += f" The overlay has {console.count(len(problems), 'problem')}."
    for file in dict.fromkeys(change["file"] for change in report["tests"]):
        text += _tests_summary(file, report)
    return text


def _tests_summary(file: str, report: Report) -> str:
    changes = [change for change in report["tests"] if change["file"] == file]
    gone = sum(not change["now"] for change in changes)
    moved = sum(list(change["now"]) != [change["entry"]] for change in changes) - gone
    parts = [f"{number} {word}" for number, word in ((moved, "moved"), (gone, "gone")) if number]
    return f" Tests listed in {file}: {', '.join(parts)}." if parts else ""


def patch_lines(report: Report, patch: dict[str, Any]) -> Iterator[ReportLine]:
    if stop := patch["stop"]:
        yield ReportLine("why", f"{stop['detail']} Next: {stop['next']}.")
    for conflict in patch["conflicts"]:
        for reason in conflict["reasons"]:
            yield ReportLine("conflict", f"{conflict['path']}: {reason}")
        if conflict["names"]:
            yield ReportLine("names", _fates([Fate(**each) for each in conflict["names"]]))
        if conflict["upstream_diff"]:
            yield ReportLine(
                "upstream", f"its change to {conflict['path']}:", conflict["upstream_diff"]
            )
        for commit in conflict["upstream_commits"][:10]:
            yield ReportLine("commit", f"{commit['id'][:12]} {commit['subject']}")
    for label, key in ("problem", "problems"), ("warning", "warnings"), ("auto", "resolutions"):
        yield from (_line(label, finding) for finding in patch[key])
    if changed := patch["effect"]:
        before, after = changed["files_before"], changed["files_after"]
        for words, ones, others in ("no longer", before, after), ("now", after, before):
            if paths := [path for path in ones if path not in others]:
                yield ReportLine("effect", f"it {words} touches {', '.join(paths)}")
        for words, key in ("no longer makes", "no_longer"), ("now makes", "newly"):
            if changed[key]:
                yield ReportLine(
                    "effect", f"it {words} these changes:", "\n".join(changed[key]) + "\n"
                )
    yield from _review_lines(report, patch)


def _review_lines(report: Report, patch: dict[str, Any]) -> Iterator[ReportLine]:
    earlier = report["patches"][: report["patches"].index(patch)]
    lines = class_changes.describe(
        [ClassChange(**values) for values in patch["classes"]],
        around=patch["effect"]["changed_around"] if patch["effect"] else [],
        told=[ClassChange(**values) for other in earlier for values in other["classes"]],
    )
    return (ReportLine("review", line) for line in lines)


def test_sections(report: Report) -> dict[str, list[ReportLine]]:
    """Return the lines on listed tests by the file that lists them, those that are gone first."""
    sections: dict[str, list[ReportLine]] = defaultdict(list)
    changes = [EntryChange(**values) for values in report["tests"]]
    for change in sorted(changes, key=lambda change: bool(change.now)):
        lines = listed_tests.describe(change)
        sections[f"patchset/{change.file}"] += [ReportLine(*line) for line in lines]
    return sections


def _fates(fates: list[Fate]) -> str:
    """Names that went to the same place share a clause."""
    groups = defaultdict(list)
    for fate in fates:
        groups[fate.sure, tuple(fate.paths)].append(fate)
    return "; ".join(map(diagnosis.in_words, groups.values()))


def overlay_lines(report: Report) -> Iterator[ReportLine]:
    for label, key in ("problem", "problems"), ("warning", "warnings"), ("fixed", "fixed"):
        yield from (_line(label, finding) for finding in report["overlay"][key])


def _line(label: str, finding: dict[str, Any]) -> ReportLine:
    where = "" if finding["kind"].startswith("import") else finding["where"]
    place = ", ".join(filter(None, (finding["path"], where)))
    fix = f". The fix is mechanical: `{finding['fix']}`" if finding["fix"] else ""
    return ReportLine(label, f"{place}{': ' if place else ''}{finding['detail']}{fix}")


def clipped(diff: str, limit: int | None) -> list[str]:
    """Return a diff's lines, cut to `limit` with a note of how many are left out."""
    lines = diff.removesuffix("\n").split("\n") if diff else []
    if limit is None or len(lines) <= limit:
        return lines
    return [*lines[:limit], f"… and {len(lines) - limit} more lines"]
