"""In a new mount namespace, make all but some folders read-only, and start a command.

The arguments are `WRITABLE... -- COMMAND...`. Upstream's tests name /tmp outright, so they get one
of their own, inside the first of those folders. The real one's folders show in it.
"""

import ctypes
import errno
import os
import re
import sys
from contextlib import suppress

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 0x1, 0x20, 0x1000, 0x4000
# A user namespace may not drop these. The kernel keeps those on access times by itself.
_KEPT_OPTIONS = {b"nosuid": 0x2, b"nodev": 0x4, b"noexec": 0x8}
# A mount that is hidden by another, or lies in a folder that we may not enter.
_OUT_OF_REACH = (errno.ENOENT, errno.EINVAL, errno.EACCES, errno.ESTALE, errno.ENOTCONN)


def main() -> None:
    end = sys.argv.index("--")
    writable, cwd = list(map(os.fsencode, sys.argv[1:end])), os.getcwd()
    for folder in writable:
        if not os.path.ismount(folder):
            _mount(folder, folder, _BIND | _RECURSIVE)
    _make_read_only(writable)
    _replace_tmp(writable[0] + b"/tmp")
    os.chdir(cwd)  # It may lie under a new mount.
    os.execv(sys.argv[end + 1], sys.argv[end + 1 :])


def _make_read_only(writable: list[bytes]) -> None:
    with open("/proc/self/mountinfo", "rb") as table:
        mounts = dict(line.split(b" ")[4:6] for line in table)
    for escaped, listed in mounts.items():
        place = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        options = listed.split(b",")
        if b"ro" in options or any((place + b"/").startswith(w + b"/") for w in writable):
            continue
        kept = sum(_KEPT_OPTIONS.get(option, 0) for option in options)
        try:
            _mount(None, place, _REMOUNT | _BIND | _READ_ONLY | kept)
        except OSError as error:
            if place == b"/" or error.errno not in _OUT_OF_REACH:
                raise


def _replace_tmp(private: bytes) -> None:
    os.mkdir(private)
    for entry in list(os.scandir(b"/tmp")):
        place = os.path.join(private, entry.name)
        if entry.is_symlink():
            os.symlink(os.readlink(entry), place)
        elif entry.is_dir():
            os.mkdir(place)
            with suppress(FileNotFoundError, PermissionError):  # It is gone, or another user's.
                _mount(entry.path, place, _BIND | _RECURSIVE)
    _mount(private, b"/tmp", _BIND | _RECURSIVE)


def _mount(source: bytes | None, place: bytes, flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).mount(source, place, None, ctypes.c_ulong(flags), None):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), os.fsdecode(place))


if __name__ == "__main__":
    try:
        main()
    except OSError as failure:
        sys.exit(str(failure))
