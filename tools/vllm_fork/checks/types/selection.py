"""Which files ty must check, and which of their faults can be ours."""

import re
from collections.abc import Collection, Iterable, Mapping

from vllm_fork.checks import interfaces
from vllm_fork.checks.types import judging
from vllm_fork.checks.types.faults import OVERRIDES, OVERRIDES_NOTHING, Fault
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import Function
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import decode

_MEMBER = re.compile(rb"(?m)^[ \t]+(?:async )?def (\w+)|^[ \t]{1,4}(\w+) *[:=]")
_ASSIGNED = re.compile(rb"(?m)^(?:[ \t]+self\.|[ \t]{,4})(\w+) *[:=]")
_WORD = r"{0}(?<!\w{0})"
"""A name at the start of a word. `re` finds a leading literal far faster than a leading `\\b`."""


class Selection:
    """The patched files, the overlay, and upstream's files that use what the series changes."""

    def __init__(
        self, changed: list[FileDelta], whole: Collection[str], files: Mapping[str, bytes]
    ) -> None:
        """In the files of `whole`, such as the overlay's, every line counts."""
        self._whole = whole
        self._files, self._with_word = files, dict[bytes, list[str]]()
        self._patched = {file.path: file for file in changed if file.is_python}
        added = {
            path: b"\n".join(line for hunk in file.hunks for line in hunk.added)
            for path, file in self._patched.items()
        }
        changes = interfaces.compare(changed)
        classes, rebased = self._families(changes.classes), self._families(changes.rebased)
        self._rebased = rebased.keys()
        self._members = {name for _, name in changes.inherited} | _captured(_MEMBER, added.values())

        self.probed = set(whole)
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
        self._assigned = {path: _captured(_ASSIGNED, [text]) for path, text in added.items()}
        self.checked = checked

    def covers(self, fault: Fault) -> bool:
        """Return False for what is upstream's own affair, and so need not be proved old."""
        if fault.path in self._whole or self.is_on_our_lines(fault):
            return True
        if fault.rule in (OVERRIDES, OVERRIDES_NOTHING):
            _, owner, name = fault.key
            return name in self._members or owner in self._rebased
        if judging.is_about_annotations(fault) and self._names.isdisjoint(fault.names):
            return False
        return self._is_within_reach(fault)

    def is_on_our_lines(self, fault: Fault) -> bool:
        file = self._patched.get(fault.path)
        return file is not None and any(walking.has_line(file.added_lines, n) for n in fault.lines)

    def _is_within_reach(self, fault: Fault) -> bool:
        """A function that has no hunk, and none of the names that changed, is as it was."""
        text, file = self._files[fault.path], self._patched.get(fault.path)
        around = walking.definitions_at(text, fault.lines[0])
        function = next((node for node in around if isinstance(node, Function)), None)
        if (
            function is None
            or function.lineno in fault.lines
            or (file and b"import *" in file.before)
        ):
            return True
        first, last = function.lineno, function.end_lineno or function.lineno
        if file and any(first - 1 <= hunk.new_start <= last for hunk in file.hunks):
            return True
        words = re.findall(r"\w+", decode(b"\n".join(text.split(b"\n")[first - 1 : last])))
        return not (self._names | self._assigned.get(fault.path, set())).isdisjoint(words)

    def _families(self, classes: set[str]) -> dict[str, set[str]]:
        """The classes and all that derive from them, each with the files of its subclasses."""
        families: dict[str, set[str]] = {}
        pending = set(classes)
        while pending:
            name = pending.pop()
            families[name] = set()
            for deriving in (r"class (\w+)(?:\[.*\])?\([^)]*\b{0}\b", _WORD + r" as (\w+)"):
                paths = self._having(name, deriving)
                families[name] |= paths
                texts = (self._files[path] for path in paths)
                pending |= _captured(_for_name(deriving, name), texts) - families.keys()
        return families

    def _aliases(self, names: set[str]) -> set[str]:
        aliases = set()
        for name in names:
            word = re.escape(name).encode()
            alias = re.compile(rb"(?m)\b%b as (\w+)|^(\w+) = [\w.]*\b%b$" % (word, word))
            aliases |= _captured(alias, (self._files[path] for path in self._having(name)))
        return aliases

    def _having(self, name: str, pattern: str = _WORD + r"\b") -> set[str]:
        word, exact = name.encode(), _for_name(pattern, name)
        if word not in self._with_word:
            self._with_word[word] = [path for path, text in self._files.items() if word in text]
        return {path for path in self._with_word[word] if exact.search(self._files[path])}


def _for_name(pattern: str, name: str) -> re.Pattern[bytes]:
    return re.compile(pattern.format(re.escape(name)).encode())


def _captured(pattern: re.Pattern[bytes], texts: Iterable[bytes]) -> set[str]:
    """What the pattern's last matching group holds at each match."""
    matches = (match for text in texts for match in pattern.finditer(text))
    return {match[match.lastindex or 0].decode() for match in matches}
