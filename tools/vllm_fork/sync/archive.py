"""Turn a source archive or a wheel into a commit that has the same id on every machine.

Every fork.toml records such ids, so nothing that goes into the commit may ever change.
"""

import posixpath
import re
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import IO

from vllm_fork import console, git
from vllm_fork.errors import ForkError
from vllm_fork.filetree import is_inside_tree
from vllm_fork.git import Repository
from vllm_fork.patchset.config import Pin
from vllm_fork.text import decode, encode

_FAST_IMPORT = (
    "-c",
    "pack.compression=1",
    "fast-import",
    "--quiet",
    "--done",
    "--force",
    "--depth=0",
)
_BUILT_FROM = "Built-From"
_COMPILED = re.compile(r".*\.(so(\.\d+)*|a|o|cubin|hsaco)")


def import_archive(repository: Repository, pin: Pin, archive: Path, ref: str) -> None:
    """Commit the archive's files, less those that packaging generated, as `ref`."""
    with (
        archive.open("rb") as file,
        console.progress(f"Importing {archive.name}", archive.stat().st_size) as advance,
        repository.feed(*_FAST_IMPORT) as stream,
    ):
        writer, position = _CommitWriter(pin, stream), 0
        try:
            with tarfile.open(fileobj=file, mode="r|gz", encoding="utf-8") as tar:
                for member in tar:
                    writer.add(tar, member)
                    advance(file.tell() - position)
                    position = file.tell()
        except (tarfile.TarError, zlib.error, EOFError, _Unsafe) as error:
            raise ForkError(f"{archive.name} is not a usable source archive: {error}.") from None
        writer.finish(ref, pin.sha256)


def import_wheel(repository: Repository, pin: Pin, wheel: Path, sha256: str, ref: str) -> None:
    """Commit what a wheel puts into site-packages, less its metadata and binaries, as `ref`."""
    with console.progress(f"Importing {wheel.name}"), repository.feed(*_FAST_IMPORT) as stream:
        writer = _CommitWriter(pin, stream)
        try:
            with zipfile.ZipFile(wheel) as archive:
                for member in archive.infolist():
                    path = member.filename
                    is_metadata = path.partition("/")[0].endswith((".dist-info", ".data"))
                    if member.is_dir() or is_metadata or is_compiled(path):
                        continue
                    if not is_inside_tree(path):
                        raise _Unsafe(f"{path} lies outside its tree")
                    mode = git.EXECUTABLE if member.external_attr >> 16 & 0o100 else git.FILE
                    writer.write(path, mode, archive.read(member))
        except (zipfile.BadZipFile, zlib.error, _Unsafe) as error:
            raise ForkError(f"{wheel.name} is not a usable wheel: {error}.") from None
        writer.finish(ref, sha256)


def is_compiled(path: str) -> bool:
    return bool(_COMPILED.fullmatch(path))


def stamped_commit(version_module: bytes) -> str | None:
    """Return the abbreviated commit id that setuptools-scm recorded in a `_version.py`."""
    match = re.search(rb"""commit_id = ['"]g?([0-9a-f]{7,40})['"]""", version_module)
    return match[1].decode() if match else None


def upstream_commit(repository: Repository, commit: str) -> str | None:
    """Return the id or prefix by which upstream knows `commit`, or None if that is unknown."""
    content = decode(repository.run("cat-file", "commit", commit))
    if f"\ncommitter {git.NAME} <{git.EMAIL}> " not in content:
        return commit
    match = re.search(rf"(?m)^{_BUILT_FROM}: (\w+)$", content)
    return match[1] if match else None


class _Unsafe(Exception):
    pass


class _CommitWriter:
    def __init__(self, pin: Pin, stream: IO[bytes]) -> None:
        self.pin = pin
        self.stream = stream
        self.top: str | None = None
        self.files: list[bytes] = []
        self.built_from: str | None = None

    def add(self, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        name = member.name.removeprefix("./")
        if member.isdir():
            return
        top, _, path = name.partition("/")
        self.top = self.top or top
        if not is_inside_tree(name) or top != self.top or not path:
            raise _Unsafe(f"{member.name} lies outside its source tree")
        if member.issym():
            target = posixpath.join(posixpath.dirname(path), member.linkname)
            if posixpath.normpath(target).partition("/")[0] in ("", ".."):
                raise _Unsafe(f"{member.name} links to {member.linkname}, outside its source tree")
            mode, content = git.SYMLINK, encode(member.linkname)
        elif member.isfile() and (reader := tar.extractfile(member)):
            mode, content = git.EXECUTABLE if member.mode & 0o100 else git.FILE, reader.read()
        else:
            raise _Unsafe(f"{member.name} is neither a file nor a symbolic link")

        if path == f"{self.pin.name}/_version.py":
            self.built_from = stamped_commit(content)
        elif not _is_packaging_metadata(path, content):
            self.write(path, mode, content)

    def write(self, path: str, mode: str, content: bytes) -> None:
        mark = len(self.files) + 1
        self.stream.write(b"blob\nmark :%d\ndata %d\n%b\n" % (mark, len(content), content))
        quoted = re.sub(rb'["\\\n]', lambda c: b"\\%03o" % c[0][0], encode(path))
        self.files.append(b'M %b :%d "%b"\n' % (mode.encode(), mark, quoted))

    def finish(self, ref: str, sha256: str | None) -> None:
        message = f"{self.pin.name} {self.pin.version}\n\nArchive-SHA256: {sha256}\n"
        if self.built_from:
            message += f"{_BUILT_FROM}: {self.built_from}\n"
        committer = f"committer {git.NAME} <{git.EMAIL}> {git.DATE}"
        header = f"commit {ref}\n{committer}\ndata {len(message.encode())}\n{message}"
        self.stream.write(header.encode() + b"".join(self.files) + b"\ndone\n")


def _is_packaging_metadata(path: str, content: bytes) -> bool:
    if path == "setup.cfg":  # Setuptools adds this section, and the file if there was none.
        return re.findall(rb"(?m)^\[(.*)\]", content) == [b"egg_info"]
    return path == "PKG-INFO" or ".egg-info/" in path
