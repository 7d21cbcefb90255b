"""Write a zip file from another one's members, still compressed, and new ones.

`zipfile` cannot copy a member without recompressing it, which is nearly all the time that
repacking takes. New members are stored, because zlib builds differ in what they deflate to.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from vllm_fork.build import record_file
from vllm_fork.build.official import OfficialWheel
from vllm_fork.errors import ForkError
from vllm_fork.filetree import File

# What a member's local header and its directory entry share: the version needed, flags, method,
# time, date, CRC, both sizes, and the lengths of the name and the extra field.
_COMMON = struct.Struct("<5H3L2H")
# The rest of a directory entry: comment length, disk, internal and external attributes, offset.
_ENTRY_TAIL = struct.Struct("<3H2L")
_END = struct.Struct("<4s4H2LH")
_UTF8_NAME = 0x800
_UNIX = 3
_CHUNK = 2**18  # It stays in the processor's cache between the read and the write.


@dataclass(frozen=True)
class Splice:
    """One of our wheels, before it is written."""

    name: str
    version: str
    tags: str
    base: OfficialWheel
    keep: set[str]
    """The base's members that stay."""
    new: dict[str, File]
    """The members that we write, in their order."""

    @property
    def file_name(self) -> str:
        return f"{self.name.replace('-', '_')}-{self.version}-{self.tags}.whl"

    @property
    def record(self) -> bytes:
        return next(reversed(self.new.values())).content


def with_record(
    base: OfficialWheel, keep: Container[str], new: dict[str, File], dist_info: str
) -> dict[str, File]:
    """Return the new members of a wheel, and last its `RECORD`."""
    name = f"{dist_info}/RECORD"
    listing = record_file.rewrite(base.read(f"{base.dist_info}/RECORD"), keep, new, name)
    return new | {name: File(listing)}


def write(
    target: Path, source: zipfile.ZipFile, keep: Container[str], new: Mapping[str, File]
) -> None:
    """Write a wheel with the `keep` members of `source`, still compressed, and the `new` files."""
    members = sorted(source.infolist(), key=lambda info: info.header_offset)
    ends = [info.header_offset for info in members[1:]] + [source.start_dir]
    size = source.start_dir + sum(len(file.content) + 2**10 for file in new.values())
    if size >= 0xFFFFFFFF or len(members) + len(new) >= 0xFFFF:
        raise ForkError("The wheel would pass 4 GiB or 65,534 files, which a splice cannot write.")

    directory = []
    spans: list[list[int]] = []
    offset = 0
    for info, end in zip(members, ends, strict=True):
        if info.filename in keep:
            directory.append(_directory_entry(info, offset))
            offset += end - info.header_offset
            if spans and spans[-1][1] == info.header_offset:
                spans[-1][1] = end
            else:
                spans.append([info.header_offset, end])

    assert source.filename is not None
    with open(source.filename, "rb") as reader, target.open("wb") as writer:
        for start, end in spans:
            _copy(reader, writer, start, end)
        for name, file in new.items():
            info = _stored(name, file)
            directory.append(_directory_entry(info, writer.tell()))
            writer.write(b"PK\3\4" + _common_fields(info) + _name(info) + file.content)
        start = writer.tell()
        length = writer.write(b"".join(directory))
        writer.write(_END.pack(b"PK\5\6", 0, 0, len(directory), len(directory), length, start, 0))


def _copy(reader: io.BufferedReader, writer: BinaryIO, start: int, end: int) -> None:
    buffer = memoryview(bytearray(_CHUNK))
    reader.seek(start)
    for position in range(start, end, _CHUNK):
        writer.write(buffer[: reader.readinto(buffer[: end - position])])


def _stored(name: str, file: File) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name, date_time=(2000, 1, 1, 0, 0, 0))
    info.create_system = _UNIX
    info.create_version = info.extract_version = 20
    info.flag_bits = 0 if name.isascii() else _UTF8_NAME
    info.external_attr = (0o100755 if file.executable else 0o100644) << 16
    info.CRC = zlib.crc32(file.content)
    info.file_size = info.compress_size = len(file.content)
    return info


def _name(info: zipfile.ZipInfo) -> bytes:
    return info.filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")


def _common_fields(info: zipfile.ZipInfo) -> bytes:
    year, month, day, hour, minute, second = info.date_time
    return _COMMON.pack(
        info.extract_version,
        info.flag_bits,
        info.compress_type,
        hour << 11 | minute << 5 | second // 2,
        (year - 1980) << 9 | month << 5 | day,
        info.CRC,
        info.compress_size,
        info.file_size,
        len(_name(info)),
        0,
    )


def _directory_entry(info: zipfile.ZipInfo, offset: int) -> bytes:
    made_by = bytes([info.create_version, info.create_system])
    tail = _ENTRY_TAIL.pack(0, 0, info.internal_attr, info.external_attr, offset)
    return b"PK\1\2" + made_by + _common_fields(info) + tail + _name(info)
