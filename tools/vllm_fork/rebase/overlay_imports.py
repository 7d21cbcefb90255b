"""Check the overlay's imports against a new upstream, and rewrite those that have a sure fix."""

import ast
import re
from contextlib import suppress
from dataclasses import replace

from vllm_fork.patchset.config import OVERLAY, Pin
from vllm_fork.pysource.modules import Modules
from vllm_fork.pysource.symbols import Symbol
from vllm_fork.rebase import renames
from vllm_fork.rebase.finding import Finding
from vllm_fork.rebase.syntax import encoding
from vllm_fork.rebase.syntax.source import AmbiguousMerge, Source
from vllm_fork.rebase.verify import imports

_WIDTH = 88


def check(path: str, text: bytes, pin: Pin, trees: tuple[Modules, Modules]) -> list[Finding]:
    """Return the imports of one overlay file that the new upstream breaks."""
    if not path.endswith(".py"):
        return []
    vendored = None
    if pin.vendor:
        vendored = {pin.vendor.into.replace("/", "."): pin.vendor.package.replace("/", ".")}
    findings = imports.newly_missing(path, text, *trees, vendored=vendored)
    if not vendored:
        findings = [_as_rename(finding, *trees) or finding for finding in findings]
    return [replace(finding, path=f"patchset/{OVERLAY}/{path}") for finding in findings]


def _as_rename(finding: Finding, old: Modules, new: Modules) -> Finding | None:
    module, _, name = finding.where.rpartition(".")
    if finding.fix or old.source(finding.where) is not None:
        return None
    renamed = renames.find(old, new, Symbol(module, (name,)))
    if renamed is None:
        return None
    detail = f"`{finding.where}` no longer exists; upstream's callers now use `{renamed}`"
    fix = f"from {renamed.module} import {renamed.name[0]}"
    return replace(finding, kind="import-renamed", detail=detail, fix=fix)


def fixed(original: bytes, problems: list[Finding]) -> bytes:
    """Return the file with its `from … import` statements rewritten, and renamed names replaced.

    `import a.b` is left, because every use of `a.b` would have to change too.
    """
    homes, new_names = {}, {}
    for finding in problems:
        match ast.parse(finding.fix or "").body:
            case [ast.ImportFrom(module=home, names=[alias])]:
                module, _, name = finding.where.rpartition(".")
                homes[f"{module}.{alias.name}"] = home
                if alias.name != name:
                    new_names[finding.where] = alias.name
    with suppress(AmbiguousMerge):
        text = plain = encoding.plain(original)
        for where, new_name in new_names.items():
            text = _renamed(text, where, new_name)
        source = Source(text)
        statements = [n for n in ast.walk(source.module) if isinstance(n, ast.ImportFrom)]
        for node in sorted(statements, key=source.start, reverse=True):
            start, end, indent = (
                source.start(node),
                source.end(node),
                source.indent(source.start(node)),
            )
            groups: dict[str | None, list[str]] = {}
            for alias in node.names:
                home = homes.get(f"{node.module}.{alias.name}", node.module)
                groups.setdefault(home, []).append(ast.unparse(alias))
            if node.level or list(groups) == [node.module]:
                continue
            if len(groups) == 1:
                new = text[start:end].replace(str(node.module).encode(), str(*groups).encode(), 1)
            elif b"#" in text[start:end] or start != source.line_start(start) + len(indent):
                continue
            else:
                new = (b"\n" + indent).join(
                    _statement(m, names, indent) for m, names in groups.items()
                )
            text = text[:start] + new + text[end:]
        return original if text == plain else encoding.saved_like(original, text)
    return original


def _renamed(text: bytes, imported: str, new_name: str) -> bytes:
    """Replace a name that the file imports, if each mention of it is that import or a use of it."""
    module, _, name = imported.rpartition(".")
    mentions = 0
    for node in ast.walk(Source(text).module):
        if isinstance(node, ast.ImportFrom) and node.module == module:
            mentions += sum(alias.name == name for alias in node.names)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            mentions += node.id == name
    old_word, new_word = (re.compile(rb"\b%b\b" % word.encode()) for word in (name, new_name))
    if len(old_word.findall(text)) != mentions or new_word.search(text):
        return text
    return old_word.sub(new_name.encode(), text)


def _statement(module: str | None, names: list[str], indent: bytes) -> bytes:
    line = f"from {module} import {', '.join(names)}"
    if len(indent) + len(line) > _WIDTH:
        line = f"from {module} import (" + "".join(f"\n    {name}," for name in names) + "\n)"
    return line.encode().replace(b"\n", b"\n" + indent)
