"""ty's diagnostics of one file, as faults that can be recognized in another version of it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from vllm_fork.checks.types.probes import Probes
from vllm_fork.checks.types.ty import UNDEFINED, Diagnostic
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import name_of

Key = tuple[str, ...]

# Three rules of our own: a member that overrides something, one that does not, and a file that ty
# cannot parse. None is a fault in itself.
OVERRIDES = "overrides"
OVERRIDES_NOTHING = "overrides-nothing"
SYNTAX = "invalid-syntax"

KINDS = {
    UNDEFINED: "undefined",
    "import-not-found": "import",
    "missing-module-member": "import",
    "missing-attribute": "attribute",
    "missing-union-attribute": "attribute",
    "invalid-attribute-access": "attribute",
    "invalid-dataclass-field-order": "field",
    "invalid-named-tuple": "field",
    "missing-argument": "signature",
    "unknown-argument": "signature",
    "too-many-positional-arguments": "signature",
    "parameter-already-assigned": "signature",
    "positional-only-parameter-as-kwarg": "signature",
    "no-matching-overload": "signature",
    "invalid-argument-type": "signature",
    "not-callable": "signature",
    "invalid-await": "signature",
    "unused-coroutine": "signature",
    "incompatible-method-override": "override",
    "lost-keyword-for-regular-parameter": "override",
    "invalid-explicit-override": "override",
    "abstract-class-instantiation": "override",
    "incompatible-property-override": "override",
    OVERRIDES: "override",
    OVERRIDES_NOTHING: "override",
    "invalid-assignment": "type",
    "invalid-context-manager": "type",
    "invalid-typed-dict-key": "type",
    "missing-typed-dict-key": "type",
    "unknown-typed-dict-constructor-key": "type",
    "index-out-of-bounds": "type",
    "not-iterable": "type",
    "not-subscriptable": "type",
    "unsupported-operator": "type",
    SYNTAX: "compile",
}
"""The rules that count, each with its `kind` in the report. The rest judge annotations or style."""

# Their messages hold names alone. The others' hold types, which change for many harmless reasons.
_KNOWN_BY_MESSAGE = (
    UNDEFINED,
    "missing-argument",
    "unknown-argument",
    "too-many-positional-arguments",
    "parameter-already-assigned",
    "abstract-class-instantiation",
)
_LAYER = re.compile(r"`(Module|Module \| None|None \| Module)`")


@dataclass(frozen=True)
class Fault:
    """A diagnostic in one file."""

    rule: str
    message: str
    path: str
    lines: range
    code: str
    """The first line of the source that ty points at."""
    key: Key
    """What stays the same when the code is moved or wrapped differently."""

    @property
    def quoted(self) -> list[str]:
        return _quoted(self.message)

    @property
    def names(self) -> set[str]:
        """The names that the fault is about."""
        called = re.findall(r"(\w+)\(", self.code)
        return {*called, *re.findall(r"\w+", " ".join(self.quoted))}


def read(path: str, text: bytes, probes: Probes, diagnostics: list[Diagnostic]) -> list[Fault]:
    """Return the faults of a file that was checked with its probes appended."""
    lines = [*text.splitlines(), *probes.text.encode().splitlines(), b""]
    length, faults = len(text.splitlines()), []
    for diagnostic in diagnostics:
        # A bare `nn.Module` stands for any layer, with any attributes.
        is_any_layer = KINDS.get(diagnostic.rule) == "attribute" and _LAYER.search(
            diagnostic.message
        )
        if (
            diagnostic.rule in KINDS
            and not is_any_layer
            and (diagnostic.start[0] <= length or not probes.text)
        ):
            faults.append(_fault(path, text, lines, diagnostic))
    return [*faults, *_overrides(path, probes, diagnostics)]


def _fault(path: str, text: bytes, lines: list[bytes], diagnostic: Diagnostic) -> Fault:
    rule, (first, start), (last, end) = diagnostic.rule, diagnostic.start, diagnostic.end
    span = [line.decode() for line in lines[first - 1 : last]]
    span[-1] = span[-1][: end - 1]
    span[0] = span[0][start - 1 :]
    if rule in _KNOWN_BY_MESSAGE:
        key = _quoted(diagnostic.message)[: 1 if rule == UNDEFINED else None]
    elif KINDS[rule] == "override":
        key = [str(name_of(node)) for node in walking.definitions_at(text, first)]
    else:
        key = [re.sub(r"[\s,()]", "", "".join(span))]
    return Fault(rule, diagnostic.message, path, range(first, last + 1), span[0], (rule, *key))


def _overrides(path: str, probes: Probes, diagnostics: list[Diagnostic]) -> Iterator[Fault]:
    """One record for each name that a class defines, which says whether a base has it too."""
    bases = {}
    for diagnostic in diagnostics:
        member = probes.members.get(diagnostic.start[0])
        if member and diagnostic.rule == "missing-override-decorator":
            bases[member.owner, member.name] = f"`{_quoted(diagnostic.message)[1]}`"
    for member in probes.members.values():
        if member.says_override:  # If it does not, ty says so by itself.
            bases.setdefault((member.owner, member.name), "a method of its base")
    members = {(member.owner, member.name): member for member in probes.members.values()}
    for (owner, name), member in members.items():
        if base := bases.get((owner, name)):
            rule, message = OVERRIDES, f"`{owner}.{name}` now overrides {base}"
        else:
            rule, message = OVERRIDES_NOTHING, f"`{owner}.{name}` no longer overrides anything"
        code = f"def {name}" if member.is_method else name
        lines = range(member.line, member.line + 1)
        yield Fault(rule, message, path, lines, code, (rule, owner, name))


def _quoted(message: str) -> list[str]:
    return re.findall("`(.+?)`", message)
