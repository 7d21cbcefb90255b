"""What a compiled extension says of how it was built."""

import posixpath
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vllm_fork.build.official import OfficialWheel

_FATBIN = struct.Struct("<8sQ")
"""The header of a file's GPU code: `_FATBIN_START`, and the size of its images."""
_FATBIN_START = b"\x50\xed\x55\xba\x01\x00\x10\x00"
_IMAGE = struct.Struct("<HxxIQ12xI")
"""The header of an image: its kind, the header's size, the code's size and the architecture."""
_MACHINE_CODE = 2


@dataclass(frozen=True)
class CudaBuild:
    """The CUDA that a wheel was built with, and the GPUs that it has machine code for."""

    major: str
    architectures: set[tuple[int, int]]

    def runs_on(self, architecture: str) -> bool:
        """Machine code runs on later GPUs of the same major version too."""
        major, minor = map(int, re.findall(r"\d+", architecture))
        return any((major, 0) <= built <= (major, minor) for built in self.architectures)


def cuda_build(wheel: OfficialWheel) -> CudaBuild | None:
    """Return what the wheel's largest extension of its own was built for; None if not for CUDA."""
    extensions = [name for name in wheel.members if re.fullmatch(r"vllm/_\w*C\w*\.[^/]*so", name)]
    if not extensions:
        return None
    binary = wheel.read(max(extensions, key=lambda name: wheel.members[name].file_size))
    runtime = re.search(rb"\0libcudart\.so\.(\d+)\0", binary)
    return CudaBuild(runtime[1].decode(), set(architectures(binary))) if runtime else None


def architectures(binary: bytes) -> Iterator[tuple[int, int]]:
    """Yield the compute capability of each piece of machine code in a binary."""
    for start in re.finditer(re.escape(_FATBIN_START), binary):
        at = start.start() + _FATBIN.size
        end = min(at + _FATBIN.unpack_from(binary, start.start())[1], len(binary))
        while at + _IMAGE.size <= end:
            kind, header, code, architecture = _IMAGE.unpack_from(binary, at)
            if kind == _MACHINE_CODE:
                yield divmod(architecture, 10)
            at += max(header + code, _IMAGE.size)


def members(wheel: OfficialWheel, extensions: Iterable[str]) -> dict[str, str]:
    """Return the wheel's binary of each of these extensions that it has."""
    libraries = (name for name in wheel.members if name.endswith(".so"))
    by_extension = {posixpath.basename(name).partition(".")[0]: name for name in libraries}
    return {name: by_extension[name] for name in extensions if name in by_extension}


def tags(official: str, binaries: Iterable[bytes]) -> str:
    """Return the wheel's tags, raised to the glibc that the new binaries need."""
    minors = (re.findall(rb"\0GLIBC_2\.(\d+)", binary) for binary in binaries)
    needed = max((int(minor) for found in minors for minor in found), default=0)
    return re.sub(r"(?<=manylinux_2_)\d+", lambda old: str(max(int(old[0]), needed)), official)
