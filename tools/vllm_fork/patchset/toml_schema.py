"""Read a TOML file strictly, and report all of its problems at once."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_fork.errors import ForkError, itemize
from vllm_fork.text import parse_toml

_MOST = 2**63 - 1  # TOML's own limit.


@contextmanager
def read(raw: bytes, name: str, newest_format: int) -> Iterator["Table"]:
    """Yield the top table of a TOML file, and afterwards raise if any problem was noted."""
    document = parse_toml(raw, name)
    top = Table(document, "", [])
    if top.number("format") > newest_format:
        raise ForkError(
            f"{name} has format {document['format']}; this vllm-fork reads format {newest_format}.",
            "Upgrade vllm-fork.",
        )
    yield top
    if problems := top.all_problems():
        raise ForkError(f"{name} is not valid:{itemize(problems)}")


class Table:
    """A TOML table that notes what is wrong with it, and which keys nobody asked for."""

    def __init__(self, values: dict[str, Any], prefix: str, problems: list[str]) -> None:
        self.values = values
        self.prefix = prefix
        self.problems = problems
        self.known: set[str] = set()
        self.missing: list[str] = []
        self.children: list[Table] = []

    def table(self, key: str, required: bool = True) -> "Table":
        values = self._get(key, dict, "a table", required)
        child = Table(values or {}, f"{self.prefix}{key}.", self.problems)
        if values is not None:
            self.children.append(child)
        return child

    def number(self, key: str, default: int | None = None, least: int = 1) -> int:
        value: int | None = self._get(key, int, "a whole number without quotes", default is None)
        if value is not None and value < least:
            self.problems.append(f"`{self.prefix}{key}` must be {least} or more, not {value}")
        elif value is not None and value > _MOST:
            self.problems.append(f"`{self.prefix}{key}` must be {_MOST} or less")
        return (default or 0) if value is None else value

    def flag(self, key: str, default: bool) -> bool:
        value: bool | None = self._get(key, bool, "true or false", False)
        return default if value is None else value

    def mapping(self, key: str, keys: tuple[str, str], form: tuple[str, str]) -> dict[str, str]:
        table = self.table(key, required=False)
        for name in table.values:
            self._check(key, name, keys)
        return {name: table.text(name, form) or "" for name in table.values}

    def text(self, key: str, form: tuple[str, str], required: bool = True) -> str | None:
        value: str | None = self._get(key, str, "text in quotes", required)
        if value is not None:
            self._check(key, value, form)
        return value

    def id(self, key: str, form: tuple[str, str], required: bool = True) -> str | None:
        value = self.text(key, form, required)
        return value and value.lower()

    def texts(self, key: str, form: tuple[str, str]) -> tuple[str, ...]:
        values = self._get(key, list, "a list", False) or []
        for value in values:
            self._check(key, value, form)
        return tuple(values)

    def all_problems(self) -> list[str]:
        return self._key_problems() + self.problems

    def _key_problems(self) -> list[str]:
        problems, missing = [], list(self.missing)
        for key in self.values:
            if key not in self.known:
                meant = difflib.get_close_matches(key.lower(), sorted(self.known), n=1)
                hint = f"; did you mean `{meant[0]}`?" if meant else ""
                problems.append(f"unknown key `{self.prefix}{key}`{hint}")
                missing = [name for name in missing if name not in meant]
        problems += [f"`{self.prefix}{key}` is missing" for key in missing]
        return problems + [p for child in self.children for p in child._key_problems()]

    def _get(self, key: str, kind: type, expected: str, required: bool) -> Any:
        self.known.add(key)
        value = self.values.get(key)
        if value is None and required:
            self.missing.append(key)
        elif value is not None and type(value) is not kind:
            self.problems.append(f"`{self.prefix}{key}` must be {expected}, not {value!r}")
            return None
        return value

    def _check(self, key: str, value: object, form: tuple[str, str]) -> None:
        pattern, expected = form
        if not (isinstance(value, str) and re.fullmatch(pattern, value)):
            self.problems.append(f"`{self.prefix}{key}` must be {expected}, not {value!r}")
