"""Have the kernel tell a supervisor of each system call that would change a file.

Landlock blocks a write without a word, and lets modes, owners and times be changed. This is how
a blocked write is known even if the program ignores its error, and how the others are blocked too.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from vllm_fork.confinement import landlock


class _Effect(Enum):
    OPEN = auto()
    CREATE = auto()
    REPLACE = auto()
    ALTER_ENTRY = auto()
    """Of the name itself, even if it is a link."""
    ALTER = auto()


@dataclass(frozen=True)
class _Operand:
    """A file that a call acts on, by the positions of the arguments that give it."""

    effect: _Effect
    folder: int | None
    path: int | None
    flags: int | None = None


_OPEN, _CREATE, _REPLACE, _ALTER_ENTRY, _ALTER = _Effect
_RENAME_AT = [_Operand(_ALTER_ENTRY, 0, 1), _Operand(_REPLACE, 2, 3)]
# The name, the number on x86_64 and on aarch64, and the operands.
_CALLS: list[tuple[str, int, int | None, list[_Operand]]] = [
    ("open", 2, None, [_Operand(_OPEN, None, 0, flags=1)]),
    ("openat", 257, 56, [_Operand(_OPEN, 0, 1, flags=2)]),
    ("creat", 85, None, [_Operand(_OPEN, None, 0)]),
    ("mkdir", 83, None, [_Operand(_CREATE, None, 0)]),
    ("mkdirat", 258, 34, [_Operand(_CREATE, 0, 1)]),
    ("mknodat", 259, 33, [_Operand(_CREATE, 0, 1)]),
    ("link", 86, None, [_Operand(_CREATE, None, 1)]),
    ("linkat", 265, 37, [_Operand(_CREATE, 2, 3)]),
    ("symlink", 88, None, [_Operand(_CREATE, None, 1)]),
    ("symlinkat", 266, 36, [_Operand(_CREATE, 1, 2)]),
    ("rename", 82, None, [_Operand(_ALTER_ENTRY, None, 0), _Operand(_REPLACE, None, 1)]),
    ("renameat", 264, 38, _RENAME_AT),
    ("renameat2", 316, 276, _RENAME_AT),
    ("rmdir", 84, None, [_Operand(_ALTER_ENTRY, None, 0)]),
    ("unlink", 87, None, [_Operand(_ALTER_ENTRY, None, 0)]),
    ("unlinkat", 263, 35, [_Operand(_ALTER_ENTRY, 0, 1)]),
    ("truncate", 76, 45, [_Operand(_ALTER, None, 0)]),
    ("chmod", 90, None, [_Operand(_ALTER, None, 0)]),
    ("fchmod", 91, 52, [_Operand(_ALTER, 0, None)]),
    ("fchmodat", 268, 53, [_Operand(_ALTER, 0, 1)]),
    ("fchmodat2", 452, 452, [_Operand(_ALTER, 0, 1, flags=3)]),
    ("chown", 92, None, [_Operand(_ALTER, None, 0)]),
    ("fchown", 93, 55, [_Operand(_ALTER, 0, None)]),
    ("lchown", 94, None, [_Operand(_ALTER_ENTRY, None, 0)]),
    ("fchownat", 260, 54, [_Operand(_ALTER, 0, 1, flags=4)]),
    ("utime", 132, None, [_Operand(_ALTER, None, 0)]),
    ("utimes", 235, None, [_Operand(_ALTER, None, 0)]),
    ("utimensat", 280, 88, [_Operand(_ALTER, 0, 1, flags=3)]),
    ("setxattr", 188, 5, [_Operand(_ALTER, None, 0)]),
    ("lsetxattr", 189, 6, [_Operand(_ALTER_ENTRY, None, 0)]),
    ("fsetxattr", 190, 7, [_Operand(_ALTER, 0, None)]),
    ("removexattr", 197, 14, [_Operand(_ALTER, None, 0)]),
    ("lremovexattr", 198, 15, [_Operand(_ALTER_ENTRY, None, 0)]),
    ("fremovexattr", 199, 16, [_Operand(_ALTER, 0, None)]),
]


@dataclass(frozen=True)
class _Architecture:
    audit_id: int
    seccomp: int
    calls: dict[int, list[_Operand]]


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 317, {n: operands for _, n, _, operands in _CALLS}),
    "aarch64": _Architecture(0xC00000B7, 277, {n: operands for _, _, n, operands in _CALLS if n}),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _NOTIFY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE, _CONTINUE = 1, 8, 32, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _PATH_MAX = 2**32 - 100, 0x100, 4096
_OF_THE_CALLER = re.compile(r"^/(proc/(thread-)?self|dev(?=/fd/))/")


def listen() -> int | None:
    """Make this process and its children wait for `answer`, and return the descriptor for that.

    Return None on a machine that does not allow it. Call `landlock.restrict` first.
    """
    architecture = _ARCHITECTURES.get(platform.machine())
    if architecture is None:
        return None
    instructions = [struct.pack("HBBI", *fields) for fields in _filter(architecture)]
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    for flags in _NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER:  # The first needs Linux 5.19.
        with suppress(OSError):
            return landlock.call("syscall", architecture.seccomp, _SET_FILTER, flags, program)
    return None


def answer(listener: int, may_change: Callable[[str], bool]) -> None:
    """Take one waiting call. Fail it, or leave it to Landlock if each of its files may change."""
    notification = bytearray(_NOTIFICATION.size)
    with suppress(FileNotFoundError):  # A signal has taken the caller out of its call.
        fcntl.ioctl(listener, _RECEIVE, notification)
        request, thread, _, number, _, _, *args = _NOTIFICATION.unpack(notification)
        refused = []
        for operand in _ARCHITECTURES[platform.machine()].calls[number]:
            with suppress(OSError, OverflowError):  # The kernel will find the same bad argument.
                path = _find_changed_file(thread, operand, args)
                if path and not may_change(path):
                    refused.append(path)
        outcome = (-errno.EACCES, 0) if refused else (0, _CONTINUE)
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(request, 0, *outcome))


def _filter(architecture: _Architecture) -> Iterator[tuple[int, int, int, int]]:
    """Yield a BPF program. A jump gives how many instructions to skip if true, and if false."""
    yield from [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, architecture.audit_id), _ALLOW]
    yield _LOAD, 0, 0, _NUMBER_AT
    for number, (operand, *_) in architecture.calls.items():
        steps = [_NOTIFY]
        if operand.effect is _OPEN and operand.flags is not None:
            load_flags = (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * operand.flags)
            steps = [load_flags, (_IF_ANY_BIT, 0, 1, _WRITING), _NOTIFY, _ALLOW]
        yield _IF_EQUAL, 0, len(steps), number
        yield from steps
    yield _ALLOW


def _find_changed_file(thread: int, operand: _Operand, args: list[int]) -> str | None:
    """Return None if the call changes nothing anyway, as with `mkdir -p` on a folder."""
    path = _read_path(thread, operand, args)
    effect = operand.effect
    flags = 0 if operand.flags is None else args[operand.flags]
    if effect is _ALTER and flags & _AT_SYMLINK_NOFOLLOW:
        effect = _ALTER_ENTRY
    if effect is _OPEN and flags & os.O_EXCL:
        effect = _CREATE
    folder, name = os.path.split(path.rstrip("/"))
    if effect in (_OPEN, _ALTER) or name in ("", ".", ".."):
        path = os.path.realpath(path)
    else:
        path = os.path.join(os.path.realpath(folder), name)
    if os.path.lexists(path):
        return None if effect is _CREATE else path
    creates = effect in (_CREATE, _REPLACE)
    if effect is _OPEN:
        creates = operand.flags is None or bool(flags & os.O_CREAT)
    return path if creates and os.path.isdir(os.path.dirname(path)) else None


def _read_path(thread: int, operand: _Operand, args: list[int]) -> str:
    """Return a path that leads this process to the file which the caller means."""
    start = f"/proc/{thread}/cwd"
    if operand.folder is not None and args[operand.folder] % 2**32 != _AT_FDCWD:
        start = f"/proc/{thread}/fd/{args[operand.folder] % 2**32}"
    if operand.path is None or not args[operand.path]:
        return os.path.realpath(start)
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        raw = os.pread(memory.fileno(), _PATH_MAX, args[operand.path]).partition(b"\0")[0]
    if not raw:
        return os.path.realpath(start)
    return os.path.join(start, _OF_THE_CALLER.sub(f"/proc/{thread}/", os.fsdecode(raw)))
