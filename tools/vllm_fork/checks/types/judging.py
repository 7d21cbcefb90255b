"""A new fault as a line of the report, and whether it is sure enough to stop a rebase."""

import ast
import re
from collections.abc import Mapping

from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.checks.types.faults import KINDS, OVERRIDES, Fault
from vllm_fork.pysource import walking
from vllm_fork.pysource.nodes import name_of

REQUIRED_FIELD = "required-field"

NEED_NOTES = ("incompatible-method-override", "lost-keyword-for-regular-parameter")
"""The rules whose messages do not say what is wrong."""

_BUILT_IN = {"None", "bool", "bytes", "dict", "float", "int", "list", "set", "str", "tuple"}
_NUMBERS = {"bool", "float", "int"}
_MAY_WORK = ("no-matching-overload", "incompatible-property-override", "unsupported-operator")


def finding(faults: list[Fault], text: bytes, note: str, severity: Severity) -> Finding | None:
    """Return one finding for a fault on one or more lines of a file, unless another implies it."""
    fault, kind = faults[0], KINDS[faults[0].rule]
    around = walking.definitions_at(text, fault.lines[0])
    where = ".".join(str(name_of(node)) for node in around)
    lines = tuple(sorted({repeat.lines[0] for repeat in faults}))
    if kind == "undefined":
        name = fault.quoted[0]
        return Finding(kind, fault.path, f"`{name}` is undefined", (name,), severity, lines=lines)
    if kind == "field" and "default value" in fault.message:
        fields = _positional_fields(around[-1], fault.lines[0]) if around else []
        if len(fields) > 1:
            if not fields[-2].value:
                return None
            facts: tuple[str, ...] = str(name_of(fields[-1])), str(name_of(fields[-2]))
            message = "the required field `{}` follows `{}`, which has a default".format(*facts)
            return Finding(kind, fault.path, message, facts, severity, REQUIRED_FIELD, where)
    message = ": ".join(filter(None, [fault.message.removesuffix("."), note]))
    facts = (*fault.quoted, *re.findall("`(.+?)`", note))
    message = message[0].lower() + message[1:]
    return Finding(kind, fault.path, message, facts, severity, fault.rule, where, lines)


def is_about_annotations(fault: Fault) -> bool:
    """Return whether ty's message alone shows that the code may well work."""
    if fault.rule == "invalid-argument-type":
        return "Expected `" not in fault.message or not _are_unrelated(*fault.quoted[-2:])
    if fault.rule == "missing-union-attribute":
        return "defined on `None` in" in fault.message
    if fault.rule == "invalid-assignment":
        return "values to unpack" not in fault.message
    if fault.rule in ("not-callable", "not-iterable", "not-subscriptable", "invalid-await"):
        return bool(re.search(r"\bmay\b|\||`(None|object)`", fault.message))
    return fault.rule in _MAY_WORK


def is_certain(
    fault: Fault, note: str, old_files: Mapping[str, bytes], files: Mapping[str, bytes]
) -> bool:
    """Return whether the code fails or is skipped when run, and not just its annotations differ."""
    if fault.rule == "incompatible-method-override":
        return "Coroutine" in note or not re.search("incompatible (return )?type", note)
    if fault.rule == "lost-keyword-for-regular-parameter":
        method = "".join(re.findall(r"method `(\w+)`", fault.message)[:1])
        return _is_called_with(method, set(re.findall("`(.+?)`", note)), files)
    if fault.rule == "missing-attribute":
        name = fault.quoted[0 if fault.message.startswith("Unresolved") else -1]
        return _registrations(name, files) <= _registrations(name, old_files)
    if fault.rule == OVERRIDES:
        # A method that nothing called can only have been written for the base that it now has.
        use = re.compile(rb"\.%b\b" % fault.key[-1].encode())
        texts = [files[fault.path], *old_files.values()]
        return fault.code.startswith("def ") and any(map(use.search, texts))
    return not is_about_annotations(fault)


def _positional_fields(owner: ast.stmt, last_line: int) -> list[ast.AnnAssign]:
    return [
        statement
        for statement in getattr(owner, "body", [])
        if isinstance(statement, ast.AnnAssign) and statement.lineno <= last_line
        if not re.search("ClassVar|init=False|kw_only=True", ast.unparse(statement))
    ]


def _registrations(name: str, files: Mapping[str, bytes]) -> int:
    """How many calls set an attribute of that name in a way that ty cannot see."""
    calls = r"(register_(buffer|parameter|module)|add_module|setattr)\(\s*([\w.]+,\s*)?"
    word, pattern = name.encode(), re.compile(f"""{calls}["']{re.escape(name)}["']""".encode())
    return sum(len(pattern.findall(text)) for text in files.values() if word in text)


def _is_called_with(method: str, keywords: set[str], files: Mapping[str, bytes]) -> bool:
    """Whether some call of a method of that name may pass one of the keywords."""
    call = f".{method}(".encode()
    for text in (text for text in files.values() if call in text):
        lines = [n for n, line in enumerate(text.splitlines(), 1) if call in line]
        for *_, node in walking.walk(text, lines):
            match node:
                case ast.Call(func=ast.Attribute(attr=name), keywords=given) if name == method:
                    if any(keyword.arg is None or keyword.arg in keywords for keyword in given):
                        return True
    return False


def _are_unrelated(expected: str, actual: str) -> bool:
    """Whether no value has both types. That is known only where one side is all built in."""
    wanted, given = _classes(expected), _classes(actual)
    if wanted & _NUMBERS:
        wanted |= _NUMBERS
    is_known = wanted <= _BUILT_IN or given <= _BUILT_IN
    return is_known and not wanted & given and not {"", "Any", "Unknown", "object"} & given


def _classes(type_text: str) -> set[str]:
    """The outermost classes of a type as ty prints it, with "" for what is no plain class."""
    text = re.sub(r'Literal\[".*?"\]|LiteralString', "str", type_text)
    text = re.sub(r"Literal\[(-?\d|True|False).*?\]", "int", text)
    while (shorter := re.sub(r"\[[^\[\]]*\]", "", text)) != text:
        text = shorter
    parts = {part if part.isidentifier() else "" for part in text.split(" | ")}
    if parts & {"Sequence", "Iterable", "Collection", "MutableSequence"}:
        parts |= {"list", "tuple", "set"}
    return parts | {"dict"} if parts & {"Mapping", "MutableMapping"} else parts
