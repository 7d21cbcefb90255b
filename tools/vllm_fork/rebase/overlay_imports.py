"""Check the overlay's imports against a new upstream, and rewrite those that only moved."""

import ast
from contextlib import suppress
from dataclasses import replace

from vllm_fork.patchset.config import OVERLAY, Pin
from vllm_fork.pysource.modules import Modules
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
    return [replace(finding, path=f"patchset/{OVERLAY}/{path}") for finding in findings]


def fixed(original: bytes, problems: list[Finding]) -> bytes:
    """Return the file with its moved `from … import` statements rewritten.

    `import a.b` is left, because every use of `a.b` would have to change too.
    """
    fixes = (ast.parse(finding.fix).body[0] for finding in problems if finding.fix)
    wheres = (finding.where for finding in problems if finding.fix)
    homes = {
        w: fix.module
        for w, fix in zip(wheres, fixes, strict=True)
        if isinstance(fix, ast.ImportFrom)
    }
    with suppress(AmbiguousMerge):
        text = encoding.plain(original)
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
        return original if text == source.text else encoding.saved_like(original, text)
    return original


def _statement(module: str | None, names: list[str], indent: bytes) -> bytes:
    line = f"from {module} import {', '.join(names)}"
    if len(indent) + len(line) > _WIDTH:
        line = f"from {module} import (" + "".join(f"\n    {name}," for name in names) + "\n)"
    return line.encode().replace(b"\n", b"\n" + indent)
