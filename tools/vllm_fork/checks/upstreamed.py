"""Notice when upstream has taken up a patch in a form of its own."""

import builtins
import keyword
import posixpath
import re

from vllm_fork.checks.change import Change
from vllm_fork.checks.finding import Finding, Severity
from vllm_fork.git import Repository
from vllm_fork.series.delta import FileDelta
from vllm_fork.text import decode

KIND = "seems-merged"

_SHARE = 0.5
_WORD = re.compile(rb"[A-Za-z_][\w-]{3,}")
_PROSE = re.compile(rb'"""|\w+ \w+ \w+ \w+')
_METHODS = [name for kind in (bytes, dict, list, set, str) for name in dir(kind)]
_PYTHON = {word.encode() for word in (*keyword.kwlist, *dir(builtins), *_METHODS)}


def check(change: Change) -> list[Finding]:
    """Return a warning if upstream has gained most of the patch's own lines or words."""
    if change.is_overlay:
        return []
    series = change.series
    return compare(series.repository, change.old_files, change.base.tree, series.pin.commit)


def compare(repository: Repository, old: list[FileDelta], base: str, onto: str) -> list[Finding]:
    """Do that for a patch that was written on `base`, and upstream's own tree `onto`."""
    lines: dict[bytes, bool] = {}
    words: dict[bytes, bool] = {}
    new_files = None
    for file in old:
        paths = [file.old_path]
        if not file.old or repository.find(f"{onto}:{file.old_path}") is None:
            new_files = new_files or [c.path for c in repository.changes(base, onto) if not c.old]
            paths = [path for path in new_files if _is_related(path, file.path)]
        before = _flattened(file.before)
        upstream = _flattened(b"\n".join(repository.read(onto, path) or b"" for path in paths))
        for line in (line for hunk in file.hunks for line in hunk.added):
            names = [word for word in _WORD.findall(line) if word not in _PYTHON]
            if line.lstrip().startswith((b"#", b"import ", b"from ")) or not names:
                continue
            is_code = file.old and not _PROSE.search(line)
            for gained, parts in (lines, [line]), (words, names if is_code else []):
                for part in parts:
                    if part.strip() not in gained and (flat := _flattened(part)) not in before:
                        gained[part.strip()] = flat in upstream
    for gained in (lines, words):
        shared = [decode(text)[:60] for text, is_there in gained.items() if is_there]
        if shared and len(shared) >= _SHARE * len(gained):
            examples = tuple(shared[:3])
            message = (
                f"upstream seems to have merged this in another form: it now has {quoted(examples)}"
                ". Drop the patch if that is so"
            )
            return [Finding(KIND, "", message, examples, Severity.WARNING)]
    return []


def quoted(examples: tuple[str, ...]) -> str:
    return ", ".join(f"`{text}`" for text in examples)


def _flattened(text: bytes) -> bytes:
    """Spacing, quotes and the style of names are what review changes most."""
    return text.lower().translate(None, b" \t\r\n,'\"_-")


def _is_related(one: str, other: str) -> bool:
    (folder, name), (other_folder, other_name) = posixpath.split(one), posixpath.split(other)
    is_package = folder == other.removesuffix(".py")
    return folder == other_folder or is_package or name == other_name != "__init__.py"
