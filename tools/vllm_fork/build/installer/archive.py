"""A zip file of an index and some files, whose bytes depend on nothing else if it is stored."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

from .transaction import File

_INDEX = "index.json"


def zip_files(files: Mapping[str, File], compression: int = zipfile.ZIP_STORED) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, file in files.items():
            member = zipfile.ZipInfo(name, date_time=(2000, 1, 1, 0, 0, 0))
            member.create_system = 3
            member.external_attr = (0o100755 if file.executable else 0o100644) << 16
            archive.writestr(member, file.content, compression, compresslevel=1)
    return buffer.getvalue()


def pack(index: Any, files: Mapping[str, File], compression: int = zipfile.ZIP_STORED) -> bytes:
    members = {f"files/{path}": file for path, file in sorted(files.items())}
    return zip_files({_INDEX: File(json.dumps(index).encode())} | members, compression)


def unpack(raw: bytes) -> tuple[Any, dict[str, File]]:
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        files = {
            member.filename.removeprefix("files/"): read_member(archive, member)
            for member in archive.infolist()
            if member.filename != _INDEX
        }
        return json.loads(archive.read(_INDEX)), files


def read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> File:
    return File(archive.read(member), is_executable(member))


def is_executable(member: zipfile.ZipInfo) -> bool:
    return bool(member.external_attr >> 16 & 0o100)
