"""An installed distribution, as it is on disk or as it is going to be."""

import base64
import csv
import hashlib
import io
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .errors import Refusal
from .transaction import File

MANIFEST = "fork-manifest.json"
# These describe the file that was installed, and would be untrue of another.
_ORIGIN = ("RECORD", "RECORD.jws", "RECORD.p7s", "direct_url.json", "uv_cache.json")


class Row(NamedTuple):
    """What `RECORD` says of a file. Both fields are empty for bytecode and for `RECORD` itself."""

    hash: str = ""
    size: str = ""


@dataclass
class Install:
    site: Path
    dist_info: str
    rows: dict[str, Row]
    """Its files, by their paths from `site`."""
    pending: dict[str, File] = field(default_factory=dict)
    """The content of those that may not be on disk yet."""

    @property
    def name(self) -> str:
        return normalize(self.dist_info.partition("-")[0])

    @property
    def version(self) -> str:
        return self.dist_info.removesuffix(".dist-info").partition("-")[2]

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def info(self, name: str) -> str:
        """Return the path of a file in the `.dist-info` folder."""
        return f"{self.dist_info}/{name}"

    def read(self, path: str) -> File:
        if path in self.pending:
            return self.pending[path]
        file = self.site / path
        return File(file.read_bytes(), bool(file.stat().st_mode & 0o100))

    def read_info(self, name: str) -> bytes:
        """Return a file of the `.dist-info` folder, or nothing if there is none."""
        return self.read(self.info(name)).content if self.info(name) in self.rows else b""

    def put(self, path: str, file: File) -> None:
        self.pending[path] = file
        self.rows[path] = row_of(file.content)

    def remove(self, path: str) -> None:
        self.rows.pop(path, None)
        self.pending.pop(path, None)

    def renamed(self, version: str) -> "Install":
        """Return a copy, whose `.dist-info` folder is that of `version`."""
        dist_info = f"{self.dist_info.partition('-')[0]}-{version}.dist-info"
        copy = replace(self, dist_info=dist_info, rows=dict(self.rows), pending=dict(self.pending))
        for path in self.rows:
            folder, _, name = path.partition("/")
            if folder == self.dist_info != dist_info:
                copy.remove(path)
                if name not in _ORIGIN:
                    copy.put(copy.info(name), self.read(path))
        return copy

    def edited_files(self) -> list[str]:
        """Return a line for each file that is not as `RECORD` says. Launchers may differ."""
        problems = []
        for path, row in self.rows.items():
            if not row.hash or path.startswith("../") or path.endswith(".pyc"):
                continue
            digest = hashlib.new(row.hash.partition("=")[0])
            try:
                with open(os.path.join(self.site, path), "rb", buffering=0) as file:
                    while chunk := file.read(2**18):
                        digest.update(chunk)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                problems.append(f"missing: {path}")
                continue
            if _encode(digest.name, digest.digest()) != row.hash:
                problems.append(f"changed: {path}")
        return problems


def row_of(content: bytes) -> Row:
    return Row(_encode("sha256", hashlib.sha256(content).digest()), str(len(content)))


def normalize(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def dist_infos(name: str, entries: Iterable[str]) -> list[str]:
    """Return those entries of a site folder that are `.dist-info` folders of a distribution."""
    folders = (entry for entry in entries if entry.endswith(".dist-info"))
    return sorted(folder for folder in folders if normalize(folder.partition("-")[0]) == name)


def load(site: Path, name: str) -> Install | None:
    """Return the distribution that is installed in a site folder under this name, if one is."""
    folders = dist_infos(name, os.listdir(site))
    if not folders:
        return None
    remedy = f"Uninstall {name}, and install it again with pip or uv."
    if len(folders) > 1:
        raise Refusal(f"{site} has {name} more than once:", remedy, folders)
    (dist_info,) = folders
    try:
        listed = parse_record((site / dist_info / "RECORD").read_bytes())
    except (FileNotFoundError, ValueError, csv.Error):
        raise Refusal(f"{site / dist_info} has no readable RECORD of its files.", remedy) from None
    rows = {path: row for path, row in listed.items() if row.hash or not path.startswith(dist_info)}
    for file in sorted((site / dist_info).rglob("*")):
        if file.is_file():
            rows.setdefault(file.relative_to(site).as_posix(), Row())
    return Install(site, dist_info, rows)


def parse_record(record: bytes) -> dict[str, Row]:
    lines = filter(None, csv.reader(io.StringIO(record.decode("utf-8-sig"), newline="")))
    return {path: Row(digest, size) for path, digest, size in lines}


def format_record(rows: Mapping[str, Row]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((path, *rows[path]) for path in sorted(rows))
    return text.getvalue().encode()


def is_packaged(path: str) -> bool:
    """Return whether a path in `RECORD` is one of the packages' own, whoever installs them."""
    top = path.partition("/")[0]
    return not (top == ".." or top.endswith((".dist-info", ".data")))


def fingerprint(rows: Mapping[str, Row]) -> str:
    """Return a checksum that a wheel shares with its installs, and with no other build."""
    hashes = [
        (path, row.hash)
        for path, row in sorted(rows.items())
        if row.hash and (is_packaged(path) or path.endswith(".dist-info/METADATA"))
    ]
    listing = "".join(f"{path}\0{digest}\0" for path, digest in hashes)
    return hashlib.sha256(listing.encode()).hexdigest()


def _encode(algorithm: str, digest: bytes) -> str:
    return f"{algorithm}={base64.urlsafe_b64encode(digest).rstrip(b'=').decode()}"
