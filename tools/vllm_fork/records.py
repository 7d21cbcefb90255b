"""Read and write stored JSON as typed records.

msgspec checks and converts the types. The standard library reads and writes the text, because a
path or a test's output may hold a lone surrogate, which msgspec's own JSON refuses.
"""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from vllm_fork import storage
from vllm_fork.errors import ForkError

_Record = TypeVar("_Record")


class UnreadableRecord(ForkError):
    """A stored file does not have the form that this version of the toolkit writes."""

    def __init__(self, name: object, problem: object, remedy: str) -> None:
        cause = f"{name} is damaged, or was written by a newer vllm-fork: {problem}."
        super().__init__(cause, remedy)


def decode(raw: bytes, kind: type[_Record], name: object, remedy: str) -> _Record:
    """Return the record in `raw`, or raise an error that gives `name` and `remedy`."""
    try:
        return msgspec.convert(json.loads(raw), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UnreadableRecord(name, error, remedy) from None


def encode(record: object, indent: int | None = None) -> bytes:
    """Return a record as JSON, with its fields in the order of their declaration."""
    return json.dumps(msgspec.to_builtins(record), indent=indent).encode()


def read(file: Path, kind: type[_Record], remedy: str) -> _Record:
    """Return the record in a file that cannot simply be made again."""
    return decode(file.read_bytes(), kind, file, remedy)


def read_cached(file: Path, kind: type[_Record]) -> _Record | None:
    """Return the record in a file of the cache, or None if it has to be made again."""
    storage.renew(file)
    try:
        return read(file, kind, "")
    except (OSError, UnreadableRecord):
        return None


def write(file: Path, record: object, indent: int | None = None) -> None:
    """Store a record, so that the file appears whole or not at all."""
    storage.write(file, encode(record, indent))
