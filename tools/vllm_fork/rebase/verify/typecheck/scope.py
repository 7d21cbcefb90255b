"""Which files and functions ty must check."""

import re
from collections.abc import Iterable, Mapping

from vllm_fork.rebase.verify.typecheck import interfaces, judging
from vllm_fork.rebase.verify.typecheck.checkout import IN_OVERLAY
from vllm_fork.rebase.verify.typecheck.faults import OVERRIDES, OVERRIDES_NOTHING, Fault
from vllm_fork.rebase.verify.typecheck.trimming import Wanted
from vllm_fork.series.delta import FileDelta

_MEMBER = re.compile(rb"(?m)^[ \t]+(?:async )?def (\w+)|^[ \t]{1,4}(\w+) *[:=]")
_ASSIGNED = re.compile(rb"(?m)^(?:[ \t]+self\.|[ \t]{,4})(\w+) *[:=]")
_WORD = r"{0}(?<!\w{0})"
"""A name at the start of a word. `re` finds a leading literal far faster than a leading `\\b`."""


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

        checked = self.probed.union(self._patched, *classes.values())
        for module, name in changes.imported:
            checked |= {path for path in self._having(name) if module.encode() in files[path]}
        functions = changes.functions | self._aliases(changes.functions)
        for name in functions:
            checked |= self._having(name)
        for name in changes.members:
            checked |= self._having(name, r"\.{0}\b") | self._having(name, _WORD + "=")
        for name in classes:
            checked |= self._having(name, _WORD + r"(\(|\[.*\]\(| as )")

        self._names = frozenset(changes.names | functions | classes.keys())
        self.checked: dict[str, Wanted | None] = dict.fromkeys(checked, Wanted(words=self._names))
        """Each file to check, with the functions that may be broken, or None for all."""
        self.checked |= {path: None for path in checked if path.startswith(IN_OVERLAY)}
        for path, file in self._patched.items():
            lines = frozenset([*file.added_lines, *(hunk.new_start for hunk in file.hunks)])
            part = Wanted(lines, self._names | _found(_ASSIGNED, [added[path]]))
            self.checked[path] = None if b"import *" in file.before else part

    def covers(self, fault: Fault) -> bool:
        """Return False for what is upstream's own affair, and so need not be proved old."""
        file = self._patched.get(fault.path)
        if fault.path.startswith(IN_OVERLAY) or (file and {*fault.lines} & {*file.added_lines}):
            return True
        if fault.rule in (OVERRIDES, OVERRIDES_NOTHING):
            _, owner, name = fault.key
            return name in self._members or owner in self._rebased
        return not (judging.is_about_annotations(fault) and self._names.isdisjoint(fault.names))

    def _families(self, classes: set[str]) -> dict[str, set[str]]:
        """The classes and all that derive from them, each with the files of its subclasses."""
        found: dict[str, set[str]] = {}
        pending = set(classes)
        while pending:
            name = pending.pop()
            found[name] = set()
            for deriving in (r"class (\w+)(?:\[.*\])?\([^)]*\b{0}\b", _WORD + r" as (\w+)"):
                paths = self._having(name, deriving)
                found[name] |= paths
                texts = (self._files[path] for path in paths)
                pending |= _found(_for_name(deriving, name), texts) - found.keys()
        return found

    def _aliases(self, names: set[str]) -> set[str]:
        found = set()
        for name in names:
            word = re.escape(name).encode()
            alias = re.compile(rb"(?m)\b%b as (\w+)|^(\w+) = [\w.]*\b%b$" % (word, word))
            found |= _found(alias, (self._files[path] for path in self._having(name)))
        return found

    def _having(self, name: str, pattern: str = _WORD + r"\b") -> set[str]:
        word, exact = name.encode(), _for_name(pattern, name)
        if word not in self._with_word:
            self._with_word[word] = [path for path, text in self._files.items() if word in text]
        return {path for path in self._with_word[word] if exact.search(self._files[path])}


def _for_name(pattern: str, name: str) -> re.Pattern[bytes]:
    return re.compile(pattern.format(re.escape(name)).encode())


def _found(pattern: re.Pattern[bytes], texts: Iterable[bytes]) -> set[str]:
    """What the pattern's last matching group holds at each match."""
    matches = (match for text in texts for match in pattern.finditer(text))
    return {match[match.lastindex or 0].decode() for match in matches}
