"""Find the files that someone else's diff means, and write it as a diff of the repository."""

import re
from collections.abc import Iterator

from vllm_fork import git
from vllm_fork.errors import ForkError
from vllm_fork.filetree import is_inside_tree
from vllm_fork.intake import enclosing_folders
from vllm_fork.intake.tree import Tree
from vllm_fork.patchset import patch
from vllm_fork.patchset.diff import NO_FILE, FileDiff
from vllm_fork.patchset.patch import Patch
from vllm_fork.text import encode

_BACKUP = re.compile(r"(\.(orig|bak|old|new|patched)|~)$")
_EPOCH = re.compile(r"\t(1970-01-01|1969-12-31|Thu Jan +1 .* 1970)")


class NoSuchFile(ForkError):
    def __init__(self, found: Patch, guesses: list[str]) -> None:
        super().__init__(f"{found.name} changes {guesses[0]}, which is not in the source.")
        self.guesses = guesses


def locate(found: Patch, tree: Tree) -> Patch:
    """Return the patch with git's headers, and with paths from the top of the repository."""
    located: dict[int, str] = {}
    files, in_package = enclosing_folders.remove(found.files, tree), False
    for number, file in enumerate(files):
        if not _is_new(file, tree):
            located[number], is_prefixed = _existing(found, file, tree)
            in_package |= is_prefixed
    sections = []
    for number, file in enumerate(files):
        path = located.get(number) or _new(found, file, tree, in_package)
        sections.append(_section(file, path, number not in located, tree))
    text = b"".join(line + b"\n" for section in sections for line in section)
    located_patch = patch.parse(found.name, text)
    return Patch(
        found.name,
        patch.render(found.description, text),
        found.description,
        text,
        located_patch.files,
    )


def likeliest_paths(found: Patch, tree: Tree) -> list[str]:
    """Return the path that each file most likely has in the repository, even if it is not there."""

    def likeliest(file: FileDiff) -> str:
        if not (guesses := _guesses(file, tree)):
            return file.paths[-1]
        existing = (path for path, _ in guesses if tree.read(path) is not None)
        nearest = max(guesses, key=lambda guess: tree.count_folders(guess[0]) - guess[1])
        return next(existing, nearest[0])

    return list(map(likeliest, enclosing_folders.remove(found.files, tree)))


def old_lines(file: FileDiff) -> Iterator[tuple[int, bytes]]:
    """Yield the line at which each hunk says it starts, and the text that it expects."""
    for hunk in file.hunks:
        yield hunk.old_start, b"".join(line.removesuffix(b"\r") + b"\n" for line in hunk.old_lines)


def _is_new(file: FileDiff, tree: Tree) -> bool:
    if file.is_git or file.is_added:
        return file.is_added
    from_nothing = len(file.hunks) == 1 and file.hunks[0].header.startswith("@@ -0,0 ")
    is_there = any(tree.read(path) == b"" for path, _ in _guesses(file, tree))
    return from_nothing and (bool(_EPOCH.search(file.names[0])) or not is_there)


def _is_deleted(file: FileDiff) -> bool:
    if file.is_git:
        return any(line.startswith(b"deleted file") for line in file.headers)
    to_nothing = len(file.hunks) == 1 and file.hunks[0].header.endswith(" +0,0 @@")
    return file.names[1].partition("\t")[0] == NO_FILE or (
        to_nothing and bool(_EPOCH.search(file.names[1]))
    )


def _guesses(file: FileDiff, tree: Tree) -> list[tuple[str, bool]]:
    """The file's possible paths, likeliest first, and whether the package was put in front."""
    if file.is_renamed:
        return [(file.paths[0], False), (f"{tree.package}/{file.paths[0]}", True)]
    written = [name if file.is_git else name.partition("\t")[0] for name in file.names]
    names = [name for name in reversed(written) if name != NO_FILE]
    leaf, found = tree.package.rpartition("/")[2], []
    for name in dict.fromkeys([*names, *(_BACKUP.sub("", name) for name in names)]):
        parts = [part for part in name.split("/") if part != "."]
        is_prefix = len(parts) > 1 and (
            len(parts[0]) == 1 or len({n.partition("/")[0] for n in names}) > 1
        )
        # A folder in front is dropped only where it is plainly not part of the path.
        if file.is_git:
            starts = [int(is_prefix)]
        else:
            installed = [n + 1 for n, part in enumerate(parts) if part.endswith("-packages")]
            named = [n for n, part in enumerate(parts[:-1]) if part.startswith(leaf)]
            starts = [*installed, int(is_prefix), 0, *named, *(n + 1 for n in named), 1]
        for start in starts:
            path = "/".join(parts[start:])
            if is_inside_tree(path) and (
                start <= 1
                or ".." not in parts
                or path.startswith(leaf)
                or parts[start - 1].startswith(leaf)
            ):
                found.append((path, False))
                if parts[start] != leaf:
                    found.append((f"{tree.package}/{path}", True))
    return list(dict.fromkeys(found))


def _existing(found: Patch, file: FileDiff, tree: Tree) -> tuple[str, bool]:
    guesses = _inside(found, file, tree)
    present = {
        path: prefixed for path, prefixed in reversed(guesses) if tree.read(path) is not None
    }
    if not present:
        raise NoSuchFile(found, [path for path, _ in guesses])
    order = [path for path, _ in guesses if path in present]
    fitting = [
        path
        for path in dict.fromkeys(order)
        if all(
            text in (tree.read(path) or b"").replace(b"\r\n", b"\n") + b"\n"
            for _, text in old_lines(file)
        )
    ]
    if len(fitting) > 1 and not file.is_git:
        raise ForkError(
            f"{found.name} could be meant for {' or '.join(fitting)}.",
            "Write its path from the top of the repository.",
        )
    path = (fitting or order)[0]
    return path, present[path]


def _new(found: Patch, file: FileDiff, tree: Tree, in_package: bool) -> str:
    """Where the patch's other files are, or else where the most of its folders already exist."""
    guesses = _inside(found, file, tree)
    written = file.paths[-1]
    if not file.is_git and (written.startswith("/") or ".." in written.split("/")):
        guesses = [
            (p, x)
            for p, x in guesses
            if f"/{tree.package.rpartition('/')[2]}" in written and p.startswith(f"{tree.package}/")
        ]
        if not guesses:
            raise _outside(found, file)

    def score(guess: tuple[str, bool]) -> tuple[bool, int]:
        path, prefixed = guess
        return prefixed and in_package, tree.count_folders(path) - prefixed

    return max(guesses, key=score)[0]


def _inside(found: Patch, file: FileDiff, tree: Tree) -> list[tuple[str, bool]]:
    if guesses := _guesses(file, tree):
        return guesses
    raise _outside(found, file)


def _outside(found: Patch, file: FileDiff) -> ForkError:
    return ForkError(f"{found.name}: the path {file.paths[-1]} reaches outside the source tree.")


def _section(file: FileDiff, path: str, is_new: bool, tree: Tree) -> list[bytes]:
    new_path, headers, body = path, file.headers, file.body
    if file.is_renamed:
        new_path = path.removesuffix(file.paths[0]) + file.paths[1]
        verb = b"copy" if any(line.startswith(b"copy ") for line in headers) else b"rename"
        headers = [line for line in headers if not line.startswith(verb)]
        headers += [b"%b from %b" % (verb, _quoted(path)), b"%b to %b" % (verb, _quoted(new_path))]
    elif is_new and not any(line.startswith(b"new file") for line in headers):
        headers = [b"new file mode %b" % git.FILE.encode()]
    elif _is_deleted(file) and not file.is_git:
        headers = [
            b"deleted file mode %b" % tree.repository.entries(tree.id, path)[path].mode.encode()
        ]
    old, new = _quoted(f"a/{path}"), _quoted(f"b/{new_path}")
    lines = [b"diff --git %b %b" % (old, new), *headers]
    if file.hunks:
        lines.append(b"--- " + (NO_FILE.encode() if is_new else old))
        lines.append(b"+++ " + (NO_FILE.encode() if _is_deleted(file) else new))
        body = _with_line_ends_of(b"" if is_new else tree.read(path) or b"", body)
    return lines + body


def _with_line_ends_of(target: bytes, body: list[bytes]) -> list[bytes]:
    """A patch that was saved with other line ends has lost those of a CRLF file."""
    if not 0 < target.count(b"\r\n") == target.count(b"\n") or any(
        line.endswith(b"\r") for line in body
    ):
        return body
    following = [*body[1:], b""]
    return [
        line if line[:1] in (b"@", b"\\") or after[:1] == b"\\" else (line or b" ") + b"\r"
        for line, after in zip(body, following, strict=True)
    ]


def _quoted(path: str) -> bytes:
    raw = encode(path)
    escaped = re.sub(rb'[\x00-\x1f"\\]', lambda found: b"\\%03o" % found[0][0], raw)
    return b'"%b"' % escaped if escaped != raw else raw
