"""Which files ty must check, and which of their faults the series may have caused."""

import re
from collections.abc import Iterable, Mapping

from vllm_fork.rebase.verify.typecheck import interfaces
from vllm_fork.rebase.verify.typecheck.checkout import IN_OVERLAY
from vllm_fork.rebase.verify.typecheck.faults import KINDS, OVERRIDES, OVERRIDES_NOTHING, Fault
from vllm_fork.series.delta import FileDelta

_WORD = re.compile(rb"\w+")
_MEMBER = re.compile(rb"(?m)^[ \t]+(?:async )?def (\w+)|^[ \t]{1,4}(\w+) *[:=]")
_ASSIGNED = re.compile(rb"(?m)^(?:[ \t]+self\.|[ \t]{,4})(\w+) *[:=]")
_OUTER_DEFINITION = re.compile(rb"[ \t]{,4}(async def|def|class) ")


class Scope:
    """The patched files, the overlay, and upstream's files that use what the series changes."""

    def __init__(self, changed: list[FileDelta], files: Mapping[str, bytes]) -> None:
        self._files, self._with_word = files, dict[bytes, list[str]]()
        self._patched = {file.path: file for file in changed if file.is_python}
        added = {
            path: b"\n".join(line for hunk in file.hunks for line in hunk.added)
            for path, file in self._patched.items()
        }
        changes = interfaces.compare(changed)
        classes, rebased = self._families(changes.classes), self._families(changes.rebased)
        self._rebased = rebased.keys()
        self._names = changes.names | classes.keys() | _found(_ASSIGNED, added.values())
        self._members = {name for _, name in changes.inherited} | _found(_MEMBER, added.values())

        self.probed = {path for path in files if path.startswith(IN_OVERLAY)}
        """The files in which an override may have lost or gained its base."""
        for path, file in self._patched.items():
            removed = b"\n".join(line for hunk in file.hunks for line in hunk.removed)
            if _MEMBER.search(added[path] + b"\n" + removed):
                self.probed.add(path)
        for name, paths in rebased.items():
            self.probed |= paths | self._having(name, r"class {0}\b")
        for owner, name in changes.inherited:
            defining = self._having(name, r"(?m)^[ \t]+((async )?def {0}\b|{0} *[:=])")
            self.probed |= defining & set().union(*self._families({owner}).values())

        self.checked = self.probed.union(self._patched, *classes.values())
        for module, name in changes.imported:
            self.checked |= {path for path in self._having(name) if module.encode() in files[path]}
        for name in changes.functions:
            self.checked |= self._having(name)
        for name in changes.members:
            self.checked |= self._having(name, r"\.{0}\b|\b{0}=")
        for name in classes:
            self.checked |= self._having(name, r"\b{0}(\(|\[.*\]\(| as )")

    def covers(self, fault: Fault) -> bool:
        """Return whether a fault is in our code, or near something that we changed.

        Upstream has thousands of others, and to prove each one old would double the time.
        """
        file = self._patched.get(fault.path)
        if fault.path.startswith(IN_OVERLAY) or (file and set(fault.lines) & {*file.added_lines}):
            return True
        if fault.rule in (OVERRIDES, OVERRIDES_NOTHING):
            _, owner, name = fault.key
            return name in self._members or owner in self._rebased
        if not self._names.isdisjoint(fault.names):
            return True
        if file and KINDS[fault.rule] in ("undefined", "field", "import", "override"):
            return True
        lines = self._files[fault.path].splitlines()[: fault.lines[-1]]
        starts = (n for n in range(len(lines), 0, -1) if _OUTER_DEFINITION.match(lines[n - 1]))
        first = next(starts, 1)
        if file and any(first <= hunk.new_start <= len(lines) for hunk in file.hunks):
            return True
        return not self._names.isdisjoint(_found(_WORD, lines[first - 1 :]))

    def _families(self, classes: set[str]) -> dict[str, set[str]]:
        """The classes and all that derive from them, each with the files of its subclasses."""
        found: dict[str, set[str]] = {}
        pending = set(classes)
        while pending:
            name = pending.pop()
            word = re.escape(name)
            deriving = rf"class (\w+)(?:\[.*\])?\([^)]*\b{word}\b|\b{word} as (\w+)"
            found[name] = self._having(name, deriving)
            texts = (self._files[path] for path in found[name])
            pending |= _found(re.compile(deriving.encode()), texts) - found.keys()
        return found

    def _having(self, name: str, pattern: str = r"\b{0}\b") -> set[str]:
        word, exact = name.encode(), re.compile(pattern.format(re.escape(name)).encode())
        if word not in self._with_word:
            self._with_word[word] = [path for path, text in self._files.items() if word in text]
        return {path for path in self._with_word[word] if exact.search(self._files[path])}


def _found(pattern: re.Pattern[bytes], texts: Iterable[bytes]) -> set[str]:
    """What the pattern's last matching group holds, or the pattern itself, at each match."""
    matches = (match for text in texts for match in pattern.finditer(text))
    return {match[match.lastindex or 0].decode() for match in matches}
