"""The user name and password in an address. `console.redact` hides them in messages."""

import re
from urllib.parse import quote

from vllm_fork.text import encode

_HOST = r"(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::\d+)?(?:[/?#]|$)"
_ADDRESS = re.compile(rf"(?!file:)(?P<scheme>[\w+]+://)(?!{_HOST})(?P<login>.*?)@(?={_HOST})")


def escape(url: str) -> str:
    """Percent-encode what a person left raw in the credentials, such as a `/` or a space.

    A URL parser would take the start of such a password for a port, and quote it in its error.
    """
    if not (found := _ADDRESS.match(url)):
        return url
    login = quote(encode(found["login"]), safe="%:!$&'()*+,;=")
    return f"{found['scheme']}{login}@{url[found.end() :]}"


def remove(url: str) -> str:
    """Return an address that is fit to be committed.

    SSH keeps its user name. Over HTTP, that is often a token.
    """
    if not (found := _ADDRESS.match(url)):
        return url
    user = found["login"].partition(":")[0] + "@" if "ssh" in found["scheme"] else ""
    return f"{found['scheme']}{user}{url[found.end() :]}"
