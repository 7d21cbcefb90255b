"""Landlock, by which a process gives up writing to all but some paths, for its children too.

As a program, this takes `WRITABLE... -- COMMAND...`, and needs only the standard library.
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

RENAMES_ACROSS_FOLDERS = 2
"""The first version in which a confined process can move a file to another folder."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_RIGHTS_SINCE = {1: _WRITE_FILE | _REMOVE_AND_MAKE, RENAMES_ACROSS_FOLDERS: _REFER, 3: _TRUNCATE}
_SCOPE_SIGNAL, _SCOPES_SINCE = 1 << 1, 6


def call(function: str, *args: int | bytes | None) -> int:
    """Call a function of the C library, and raise if it fails."""
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def version() -> int:
    """Return the version of Landlock's interface, or 0 if this system has none or forbids it."""
    if sys.platform != "linux":
        return 0
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(writable: Iterable[str]) -> None:
    """Allow writes only to these files and under these folders, and signals only to children."""
    available = version()
    rights = sum(right for since, right in _RIGHTS_SINCE.items() if since <= available)
    scopes = _SCOPE_SIGNAL if available >= _SCOPES_SINCE else 0
    attributes = struct.pack("QQQ", rights, 0, scopes)
    ruleset = call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    for path in filter(os.path.exists, writable):
        allowed = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed, descriptor)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
        os.close(descriptor)
    call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


if __name__ == "__main__":
    end = sys.argv.index("--")
    restrict(sys.argv[1:end])
    os.execv(sys.argv[end + 1], sys.argv[end + 1 :])
