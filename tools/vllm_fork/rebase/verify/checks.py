"""The checks that look at one carried patch, for what a type checker cannot see."""

import re
from collections.abc import Sequence

from vllm_fork.pysource import compiling
from vllm_fork.pysource.modules import Modules
from vllm_fork.rebase.finding import Finding, Findings
from vllm_fork.rebase.moves import Move
from vllm_fork.rebase.verify import attributes, duplicates, imports, scopes
from vllm_fork.series.delta import FileDelta


def check(
    old: list[FileDelta],
    new: list[FileDelta],
    trees: tuple[Modules, Modules],
    moves: Sequence[Move] | None,
    is_addition: bool,
) -> tuple[list[Finding], list[Finding]]:
    """Return a carried patch's problems and its warnings.

    `moves` is None if a person chose where the hunks go.
    """
    same = {(file.path, file.old, file.new) for file in old}
    changed = [f for f in new if f.is_python and (f.path, f.old, f.new) not in same]
    earlier = [file for file in old if file.is_python]
    problems, cautions = uncompilable([], new) if is_addition else uncompilable(earlier, changed)
    unsound = {finding.path for finding in problems + cautions}
    sound = [file for file in changed if file.path not in unsound]
    try:
        twice = duplicates.newly_duplicated(earlier, sound)
        problems, cautions = problems + twice.problems, cautions + twice.warnings
        problems += duplicates.shadowed_modules(new, *trees)
        if moves is not None:
            placed = [file for file in new if file.is_python and file.path not in unsound]
            misplaced, renamed = scopes.misplaced(earlier, placed, moves)
            problems, cautions = problems + misplaced, cautions + renamed
        for file in new:
            if file.is_python and (lines := file.added_lines):
                problems += imports.newly_missing(file.path, file.after, *trees, lines=lines)
    except RecursionError:
        cautions.append(Finding("unverified", "", "", "its code is nested too deeply to verify"))
    return problems, cautions + attributes.vanished(earlier, sound)


def uncompilable(
    accepted: list[FileDelta], files: list[FileDelta]
) -> tuple[list[Finding], list[Finding]]:
    """Return a problem for each file that a patch breaks, and a warning for each that was broken.

    `accepted` is the patch as the fork already has it.
    """
    problems, cautions = [], []
    for file in files:
        if not (file.is_python and (error := compiling.find_error(file.after))):
            continue
        own = [each for each in accepted if each.path == file.path]
        if compiling.find_error(file.before):
            detail = f"not verified, as it does not compile without the patch either: {error}"
            cautions.append(Finding("unverified", file.path, "", detail))
        elif any(compiling.find_error(each.after) for each in own):
            detail = f"not verified, as it did not compile on the old base either: {error}"
            cautions.append(Finding("unverified", file.path, "", detail))
        else:
            words = "no longer compiles" if file.old else "does not compile"
            problems.append(Finding("compile", file.path, "", f"it {words}: {error}"))
    return problems, cautions


def combine(own: Findings, from_types: Findings) -> tuple[list[Finding], list[Finding]]:
    """Return the problems and the warnings of both, with each fault once.

    Of an import, our own finding tells more. Of an attribute, the type check's is the sure one.
    """
    lost = {
        (finding.path, name)
        for finding in own.problems
        if finding.kind.startswith("import")
        for name in finding.where.split(".")
    }
    problems = [
        finding
        for finding in from_types.problems
        if finding.kind not in ("import", "attribute") or _subject(finding) not in lost
    ]
    sure = {_subject(finding) for finding in problems if finding.kind == "attribute"}
    warnings = [f for f in own.warnings if f.kind != "attribute" or _subject(f) not in sure]
    return own.problems + problems, warnings + from_types.warnings


def _subject(finding: Finding) -> tuple[str, str]:
    """The file, and the last name that the finding quotes."""
    return finding.path, "".join(re.findall(r"(\w+)`", finding.detail)[-1:])
