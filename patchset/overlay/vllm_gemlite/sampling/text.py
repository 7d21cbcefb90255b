"""Name the text that UTF-8 cannot encode: JSON and Python both allow half a surrogate pair.

Nothing here runs until a tokenizer, a grammar or an encoder has failed, so such text is harmless
wherever it is not used.
"""

import contextlib
from collections.abc import Iterator, Mapping

import msgspec
from pydantic import BaseModel

from vllm_gemlite.sampling.errors import InvalidRequestError

_QUOTED_CHARACTERS = 20


@contextlib.contextmanager
def naming_bad_text(fields: object) -> Iterator[None]:
    """If the block fails, and `fields` has a lone surrogate, refuse the request for that."""
    try:
        yield
    except Exception:
        check_text(fields)
        raise


def check_text(fields: object) -> None:
    """Raise for the first field of a mapping, struct or model that has a lone surrogate."""
    for name, value in _by_name(fields).items():
        if isinstance(value, msgspec.Struct | BaseModel):
            check_text(value)
            continue
        try:
            msgspec.msgpack.encode(value, enc_hook=_by_name)
        except UnicodeEncodeError as error:
            raise InvalidRequestError(_message(name, error), parameter=name) from None
        except (OverflowError, RecursionError):  # Not a fault of the text.
            continue


def _by_name(fields: object) -> Mapping[str, object]:
    if isinstance(fields, msgspec.Struct):
        return msgspec.structs.asdict(fields)
    if isinstance(fields, Mapping | BaseModel):
        return dict(fields)
    return {}


def _message(name: str, error: UnicodeEncodeError) -> str:
    text, place = error.object, error.start
    excerpt = text[max(place - _QUOTED_CHARACTERS, 0) : place + _QUOTED_CHARACTERS]
    return (
        f"{name} cannot be encoded as UTF-8: it has a lone surrogate, "
        f"U+{ord(text[place]):04X}, in {excerpt!r}."
    )
