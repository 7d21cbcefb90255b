"""Cut a CUDA library down to what one architecture can run.

The library's `.nv_fatbin` section is a row of containers, each with an image of the same code for
every architecture. The images that stay move to the front of their container and zeros fill the
rest, so no address in the host code changes. The gain shows once the file is compressed.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import zstandard
from elftools.elf.elffile import ELFFile

_MAGIC = bytes.fromhex("50ed55ba")
_CONTAINER = struct.Struct("<4sHHQ")
"""The magic, a version, the header's size, and the size of the images."""
_IMAGE = struct.Struct("<HHIQIIHHI")
"""Kind, version, header size, padded size, packed size, unknown, minor, major, architecture."""
_PTX, _CUBIN = 1, 2
_PTX_VERSION = (9, 0)
"""The newest that a CUDA 13.0 driver compiles. vLLM's PTX is labelled as newer."""


@dataclass
class _Image:
    kind: int
    architecture: int
    content: bytes


def keep_only(library: bytes, architecture: int) -> bytes:
    """The library with each container's machine code for `architecture`, or else its PTX."""
    section = ELFFile(io.BytesIO(library)).get_section_by_name(".nv_fatbin")
    if section is None:
        raise ValueError("The library has no CUDA code.")
    result, end = bytearray(library), section["sh_offset"] + section["sh_size"]
    at = library.find(_MAGIC, section["sh_offset"], end)
    while at != -1:
        _, version, header_size, size = _CONTAINER.unpack_from(library, at)
        start = at + header_size
        kept = _choose(list(_images(library[start : start + size])), architecture)
        if len(kept) > size:
            raise ValueError(f"The relabelled PTX at {at:#x} does not fit its container.")
        _CONTAINER.pack_into(result, at, _MAGIC, version, header_size, len(kept))
        result[start : start + size] = kept.ljust(size, b"\0")
        at = library.find(_MAGIC, start + size, end)
    return bytes(result)


def _images(container: bytes) -> Iterator[_Image]:
    at = 0
    while at < len(container):
        kind, _, header_size, size, *_, architecture = _IMAGE.unpack_from(container, at)
        yield _Image(kind, architecture, container[at : at + header_size + size])
        at += header_size + size


def _choose(images: list[_Image], architecture: int) -> bytes:
    exact = [each for each in images if (each.kind, each.architecture) == (_CUBIN, architecture)]
    if exact:
        return b"".join(each.content for each in exact)
    portable = [each for each in images if each.kind == _PTX and each.architecture <= architecture]
    if portable:
        return _relabel(max(portable, key=lambda each: each.architecture).content)
    # Code for other GPUs only. The driver must still find a container that is not empty.
    return min((each.content for each in images), key=len)


def _relabel(image: bytes) -> bytes:
    kind, version, header_size, _, size, unknown, minor, major, target = _IMAGE.unpack_from(image)
    if (major, minor) <= _PTX_VERSION:
        return image
    text = zstandard.ZstdDecompressor().decompressobj().decompress(image[header_size:][:size])
    text = text.replace(b".version %d.%d" % (major, minor), b".version %d.%d" % _PTX_VERSION, 1)
    packed: bytes = zstandard.compress(text, 12)
    padded = packed + bytes(-len(packed) % 8)
    major, minor = _PTX_VERSION
    sizes = header_size, len(padded), len(packed)
    fixed = _IMAGE.pack(kind, version, *sizes, unknown, minor, major, target)
    return fixed + image[_IMAGE.size : header_size] + padded
