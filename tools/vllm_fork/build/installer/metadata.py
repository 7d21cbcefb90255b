"""Where a distribution states its version and its requirements."""

import re

from .install import normalize


def stamp(module: bytes, version: str) -> bytes | None:
    """Return a module with `__version__` set, or None if it has none.

    The version's tuple stays, as vLLM would read our digest in it as its commit.
    """
    stamped, count = re.subn(
        rb"""(?m)^(__version__ = (?:version = )?)['"].*['"]""",
        rb"\1'%b'" % version.encode(),
        module,
    )
    return stamped if count else None


def merge(stock: bytes, ours: bytes, other_build: bytes, version: str) -> bytes:
    """Return another build's `METADATA`, with what ours changes in that of stock."""
    old, new = _headers(stock), _headers(ours)
    kept = [header for header in _headers(other_build) if header in new or header not in old]
    added = [header for header in new if header not in old and header not in kept]
    headers = [header for header in kept + added if not header.startswith("Version:")]
    headers.insert(2, f"Version: {version}")
    return "\n".join(headers).encode() + b"\n\n" + ours.partition(b"\n\n")[2]


def requirements(raw: bytes) -> list[str]:
    """Return the requirements in a `METADATA` file."""
    fields = (header.partition(":") for header in _headers(raw))
    return [value.strip() for name, _, value in fields if name == "Requires-Dist"]


def required_name(requirement: str) -> str:
    return normalize(re.split(r"[^\w.-]", requirement)[0])


def _headers(raw: bytes) -> list[str]:
    return re.findall(r"(?m)^[\w-]+:.*(?:\n[ \t].*)*", raw.partition(b"\n\n")[0].decode())
