"""Whether a carried edit is right. It shares no code with the merge that it judges."""

import ast
import itertools
from collections import Counter

from edit_sites import MARK


def is_right(result: str, expected: str, base: str) -> bool:
    """The same lines and syntax, but for the edit's place among members that are new upstream."""
    try:
        compile(result, "result", "exec", dont_inherit=True)
    except SyntaxError:
        return False
    lines = [Counter(filter(None, map(str.strip, t.split("\n")))) for t in (result, expected)]
    old = {line.strip() for line in base.split("\n")}
    return lines[0] == lines[1] and _shape(result, old) == _shape(expected, old)


def _shape(source: str, old: set[str]) -> object:
    module, lines = ast.parse(source), ["", *(line.strip() for line in source.split("\n"))]
    places = []
    for node in ast.walk(module):
        for field, members in ast.iter_fields(node):
            if not isinstance(members, list) or not all(hasattr(m, "lineno") for m in members):
                continue
            if ours := [each for each in members if MARK in lines[each.lineno]]:
                others = [each for each in members if each not in ours]
                before, after = members[: members.index(ours[0])], members[members.index(ours[0]) :]
                if isinstance(ours[0], ast.AnnAssign):
                    before = [each for each in before if isinstance(each, ast.AnnAssign)]
                    places.append(_documented(members))
                    if any(isinstance(n, ast.AnnAssign) and not n.value for n in after):
                        places.append("a required field follows one with a default")
                if not isinstance(ours[0], ast.Expr | ast.Assign):  # Code must not move at all.
                    before = [each for each in before if lines[each.lineno] in old]
                places.append(str(len(before)))
                setattr(node, field, others + ours)
    return places, ast.dump(module)


def _documented(body: list[ast.stmt]) -> str:
    pairs = itertools.pairwise(body)
    return str(sorted(ast.dump(a) + ast.dump(b) for a, b in pairs if isinstance(b, ast.Expr)))
