"""Rewrite the imports of an overlay file that have a sure fix."""

import ast
import re
from contextlib import suppress

from vllm_fork.checks.finding import Finding
from vllm_fork.merge.syntax.source import AmbiguousMerge, Source
from vllm_fork.text import IrregularText, plain, saved_like

_WIDTH = 88


def fixed(original: bytes, problems: list[Finding]) -> bytes:
    """Return the file with its `from … import` statements rewritten, and renamed names replaced.

    `import a.b` is left, because every use of `a.b` would have to change too.
    """
    homes, new_names = {}, {}
    for finding in problems:
        match ast.parse(finding.fix or "").body:
            case [ast.ImportFrom(module=home, names=[alias])]:
                module, _, name = finding.facts[0].rpartition(".")
                homes[f"{module}.{alias.name}"] = home
                if alias.name != name:
                    new_names[finding.facts[0]] = alias.name
    with suppress(AmbiguousMerge, IrregularText):
        text = unfixed = plain(original)
        for where, new_name in new_names.items():
            text = _renamed(text, where, new_name)
        source = Source(text)
        statements = [n for n in ast.walk(source.module) if isinstance(n, ast.ImportFrom)]
        for node in sorted(statements, key=source.start, reverse=True):
            start, end = source.start(node), source.end(node)
            indent = source.indent(start)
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
        return original if text == unfixed else saved_like(original, text)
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
