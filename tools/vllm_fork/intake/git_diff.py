"""Write one file of a foreign diff so that `git apply` has no path or place left to guess."""

import re

from vllm_fork import git
from vllm_fork.intake.foreign_paths import LocatedFile
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset.diff import NO_FILE
from vllm_fork.text import encode, split_lines


def section(file: LocatedFile, tree: Tree, contents: tuple[bytes, bytes] | None = None) -> bytes:
    """Return the file's diff. Its `contents` before and after take the place of its hunks."""
    old, new = _quoted(f"a/{file.old_path}"), _quoted(f"b/{file.new_path}")
    lines = [b"diff --git %b %b" % (old, new), *_headers(file, tree)]
    if file.diff.hunks:
        lines.append(b"--- " + (NO_FILE.encode() if file.is_new else old))
        lines.append(b"+++ " + (NO_FILE.encode() if file.is_deleted else new))
    if contents:
        return b"\n".join([*lines, _whole_file_hunk(*contents)])
    return b"\n".join([*lines, *file.diff.body, b""])


def _headers(file: LocatedFile, tree: Tree) -> list[bytes]:
    headers = file.diff.headers
    if file.diff.is_renamed:
        verb = b"copy" if any(line.startswith(b"copy ") for line in headers) else b"rename"
        return [
            *(line for line in headers if not line.startswith(verb)),
            b"%b from %b" % (verb, _quoted(file.old_path)),
            b"%b to %b" % (verb, _quoted(file.new_path)),
        ]
    if file.is_new and not any(line.startswith(b"new file") for line in headers):
        return [b"new file mode %b" % git.FILE.encode()]
    if file.is_deleted and not file.diff.is_git:
        entry = tree.repository.entries(tree.id, file.old_path)[file.old_path]
        return [b"deleted file mode %b" % entry.mode.encode()]
    return headers


def _whole_file_hunk(old: bytes, new: bytes) -> bytes:
    before, after = split_lines(old), split_lines(new)
    lines = [*(b"-" + line for line in before), *(b"+" + line for line in after)]
    header = b"@@ -%d,%d +%d,%d @@\n" % (bool(before), len(before), bool(after), len(after))
    unended = b"\n\\ No newline at end of file\n"
    return header + b"".join(line if line.endswith(b"\n") else line + unended for line in lines)


def _quoted(path: str) -> bytes:
    raw = encode(path)
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda match: b"\\%03o" % match[0][0], raw)
    return b'"%b"' % escaped if escaped != raw else raw
