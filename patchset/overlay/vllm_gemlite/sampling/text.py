"""Refuse text that UTF-8 cannot encode: JSON and Python both allow half a surrogate pair."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import msgspec

from vllm_gemlite.sampling.errors import InvalidRequestError

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams

_LONGEST_NAME = 200
_RAW_SURROGATE = re.compile(rb"\xed[\xa0-\xbf]")  # Python's JSON parser lets these through.
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPED_PAIR = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]")


def check_text(value: object, name: str = "") -> None:
    """Raise for a lone surrogate in `value`, or in any key or item within it."""
    for path, text in _strings_beyond_ascii(value, name):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            field = path.encode(errors="backslashreplace").decode()[:_LONGEST_NAME] or "body"
            raise InvalidRequestError(
                f"{field} cannot be encoded as UTF-8: it has a lone surrogate, "
                f"U+{ord(text[error.start]):04X}, at character {error.start}.",
                parameter=field,
            ) from None


def check_request_text(params: SamplingParams | PoolingParams, **others: object) -> None:
    """Check the text that a request takes to the tokenizer and the engine, but for its prompt."""
    from vllm import SamplingParams  # Not at the top: vLLM's modules import this one.

    if isinstance(params, SamplingParams):
        others |= {
            "stop": params.stop,
            "bad_words": params.bad_words,
            "structured_outputs": params.structured_outputs,
            "extra_args": params.extra_args,
        }
    else:
        others["extra_kwargs"] = params.extra_kwargs
    for name, value in others.items():
        if value:
            check_text(value, name)


def check_json_text(body: bytes) -> None:
    """Check every field of a JSON document, which is parsed only if a quick scan finds cause."""
    if not _may_have_lone_surrogate(body):
        return
    parsed = None
    with contextlib.suppress(ValueError, RecursionError):  # The route reports malformed JSON.
        parsed = json.loads(body)
    check_text(parsed)


def _may_have_lone_surrogate(body: bytes) -> bool:
    if b"\0" in body[:4] or _RAW_SURROGATE.search(body):  # JSON in UTF-16 or 32 has such zeros.
        return True
    if not _ESCAPED_SURROGATE.search(body):
        return False
    without_pairs = _ESCAPED_PAIR.sub(b"", body.replace(b"\\\\", b"_"))
    return _ESCAPED_SURROGATE.search(without_pairs) is not None


def _strings_beyond_ascii(value: object, name: str) -> Iterator[tuple[str, str]]:
    """Yield each with its path. A key has the path of its value."""
    pending, seen = [(name, value)], set[int]()
    while pending:
        path, value = pending.pop()
        if isinstance(value, str):
            if not value.isascii():
                yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            for key, item in _members(value):
                if not isinstance(item, int | float | None):
                    pending.append((f"{path}.{key}" if path else str(key), item))


def _members(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield key, item
            if isinstance(key, str) and not key.isascii():
                yield key, key
    elif isinstance(value, list | tuple | set | frozenset):
        yield from enumerate(value)
    elif isinstance(value, msgspec.Struct):
        yield from msgspec.structs.asdict(value).items()
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield field.name, getattr(value, field.name)
