"""The user name and password in an address. `console.redact` hides them in messages."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from vllm_fork.text import encode

_HOST = r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d+)?(?:[/?#]|$)"
_ADDRESS = re.compile(rf"(?!file:)(?P<scheme>[\w+]+://)(?!{_HOST})(?P<login>.*?)@(?={_HOST})")


@dataclass(frozen=True, repr=False)
class Login:
    user: str
    """Or a token."""
    password: str | None = None


def login(url: str) -> Login | None:
    """Return the credentials in an address, decoded."""
    if not (match := _ADDRESS.match(url)):
        return None
    return Login(
        *(unquote(part, errors="surrogateescape") for part in match["login"].split(":", 1))
    )


def add(url: str, user: str, password: str | None) -> str:
    """Return an address with these credentials in the place of any that it has."""
    scheme, _, rest = remove(url).partition("://")
    parts = [user] if password is None else [user, password]
    return f"{scheme}://{':'.join(quote(encode(part), safe='') for part in parts)}@{rest}"


def escape(url: str) -> str:
    """Percent-encode what a person left raw in the credentials, such as a `/` or a space.

    A URL parser would take the start of such a password for a port, and quote it in its error.
    """
    if not (match := _ADDRESS.match(url)):
        return url
    escaped = quote(encode(match["login"]), safe="%:!$&'()*+,;=")
    return f"{match['scheme']}{escaped}@{url[match.end() :]}"


def remove(url: str) -> str:
    """Return an address that is fit to be committed.

    SSH keeps its user name. Over HTTP, that is often a token.
    """
    if not (match := _ADDRESS.match(url)):
        return url
    user = match["login"].partition(":")[0] + "@" if "ssh" in match["scheme"] else ""
    return f"{match['scheme']}{user}{url[match.end() :]}"
