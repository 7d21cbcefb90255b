"""The toolkit's imports point one way: a layer never imports a later one."""

import ast
from pathlib import Path

import vllm_fork

# The gate comes before the rebase, so that what both need has to stay below them, in `pysource`.
ORDER = [
    *("errors", "text", "credentials", "filetree", "console", "markup", "machine", "bundled"),
    *("process", "storage", "scratch", "records", "confinement", "git"),
    *("package_index", "pysource", "patchset", "sync", "series", "build", "run", "gate"),
    *("merge", "checks", "rebase", "variants", "intake", "scaffold", "release", "nightly"),
    *("cache", "status", "show", "doctor", "cli", "__main__"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((base + alias.name).split(".") for alias in node.names)


def test_imports_follow_the_stages():
    package = Path(vllm_fork.__file__).parent
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for name in imports(path):
            assert name[0] not in ("torch", "vllm"), path
            if name[0] == "vllm_fork":
                assert ORDER.index(name[1]) <= ORDER.index(own), path
