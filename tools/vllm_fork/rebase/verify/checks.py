"""Run every check on one carried patch."""

import warnings
from collections.abc import Sequence

from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.parsing import parse
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.moves import Move
from vllm_fork.rebase.verify import duplicates, fields, imports, names, scopes
from vllm_fork.series.delta import FileDelta


def check(
    old: list[FileDelta],
    new: list[FileDelta],
    trees: tuple[Modules, Modules],
    moves: Sequence[Move] | None,
) -> tuple[list[Finding], list[Finding]]:
    """Return a carried patch's problems and its warnings.

    `moves` is None if a person chose where the hunks go.
    """
    same = {(file.path, file.old, file.new) for file in old}
    changed = [f for f in new if f.is_python and (f.path, f.old, f.new) not in same]
    earlier = [file for file in old if file.is_python]
    problems: list[Finding] = []
    cautions: list[Finding] = []
    sound = []
    for file in changed:
        if (error := _compile_error(file.after)) is None:
            sound.append(file)
        elif _compile_error(file.before) or any(_compile_error(f.after) for f in earlier):
            detail = f"not verified, as it did not compile with this Python before either: {error}"
            cautions.append(Finding("unverified", file.path, "", detail))
        else:
            problems.append(Finding("compile", file.path, "", f"it no longer compiles: {error}"))
    problems += names.newly_undefined(earlier, sound)
    problems += duplicates.newly_duplicated(earlier, sound)
    problems += fields.newly_disordered(earlier, sound)
    problems += duplicates.shadowed_modules(new, *trees)
    if moves is not None:
        misplaced, renamed = scopes.misplaced(
            earlier, [f for f in new if f.is_python and (f in sound or f not in changed)], moves
        )
        problems, cautions = problems + misplaced, cautions + renamed
    for file in new:
        if file.is_python and file.added_lines:
            problems += imports.newly_missing(file.path, file.after, *trees, lines=file.added_lines)
    return problems, cautions + names.vanished_attributes(earlier, sound)


def _compile_error(text: bytes) -> str | None:
    """Parsing is not enough: a repeated keyword argument, for one, passes it."""
    with warnings.catch_warnings(action="ignore"):
        try:
            compile(parse(text) or text, "file", "exec", dont_inherit=True)
        except SyntaxError as error:
            return f"{error.msg} (line {error.lineno})"
        except (ValueError, RecursionError, MemoryError) as error:
            return str(error)
    return None
