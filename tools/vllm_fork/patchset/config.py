"""`fork.toml`: the pins and the release label."""

import difflib
import re
import tomllib
from dataclasses import dataclass, field
from typing import Any

from packaging.version import InvalidVersion, Version

from vllm_fork.console import redact
from vllm_fork.errors import ForkError, itemize
from vllm_fork.patchset.text import as_text

FORMAT = 1
VLLM = "vllm"
OVERLAY = "overlay"
ARCHITECTURES = ("x86_64", "aarch64")

_SHA256 = ("[0-9a-fA-F]{64}", "64 hexadecimal digits")
_COMMIT = ("[0-9a-fA-F]{40}", "a full commit id of 40 hexadecimal digits")
_LABEL = ("(?!.*cpu)[a-z][a-z0-9]*", 'lower-case letters and digits, without "cpu"')
_RELATIVE = (r"\w[\w.-]*(/\w[\w.-]*)*", "a relative path such as a/b")
_ARGUMENT = (r"[^-\s].*", "text that does not start with a dash")


@dataclass(frozen=True)
class Vendoring:
    """Where a package from another project's source goes in the wheel."""

    package: str
    into: str
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pin:
    """One upstream project at one commit, from a source archive or from a git remote."""

    name: str
    commit: str
    version: str | None = None
    sha256: str | None = None
    git: str | None = None
    rev: str | None = None
    wheels: dict[str, str] = field(default_factory=dict)
    vendor: Vendoring | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version or self.rev or self.commit[:12]}"

    def describe(self) -> dict[str, object]:
        return {
            "version": self.version,
            "commit": self.commit,
            "sha256": self.sha256,
            "git": self.git and redact(self.git),
            "rev": self.rev,
        }


@dataclass(frozen=True)
class Config:
    label: str
    number: int
    pins: dict[str, Pin]


def parse(raw: bytes, name: str) -> Config:
    """Read `fork.toml`, reporting all of its problems at once."""
    try:
        document = tomllib.loads(as_text(raw, name))
    except tomllib.TOMLDecodeError as error:
        raise ForkError(f"{name} is not valid TOML: {error}.") from None
    top = _Table(document, "", [])
    if top.number("format") > FORMAT:
        raise ForkError(
            f"{name} has format {document['format']}; this vllm-fork reads format {FORMAT}.",
            "Upgrade vllm-fork.",
        )
    release, pins = top.table("release"), top.table("pins")
    config = Config(
        label=release.text("label", _LABEL) or "",
        number=release.number("number"),
        pins={project: _pin(project, pins) for project in dict.fromkeys([VLLM, *pins.values])},
    )
    if problems := top.all_problems():
        raise ForkError(f"{name} is not valid:{itemize(problems)}")
    return config


def _pin(name: str, pins: "_Table") -> Pin:
    table = pins.table(name)
    if name == OVERLAY or not re.fullmatch(r"[A-Za-z0-9][\w-]*", name):
        table.problems.append(f"`pins.{name}` cannot be the name of a series")
    git = table.text("git", _ARGUMENT, required=False)
    from_archive = "git" not in table.values
    version = table.text("version", _ARGUMENT, required=from_archive)
    try:
        version = version and str(Version(version))
    except InvalidVersion:
        table.problems.append(f"`pins.{name}.version` must be a version, not {version!r}")
    if (misplaced := "rev" if from_archive else "sha256") in table.values:
        table.problems.append(f"`pins.{name}` takes `sha256` or `git`, and `rev` only with `git`")
        table.known.add(misplaced)

    wheels, vendor = {}, None
    if name == VLLM:
        listed = table.table("wheels", required=False)
        wheels = {a: sha for a in ARCHITECTURES if (sha := listed.id(a, _SHA256, required=False))}
    else:
        placement = table.table("vendor")
        vendor = Vendoring(
            package=placement.text("package", _RELATIVE) or "",
            into=placement.text("into", _RELATIVE) or "",
            exclude=placement.texts("exclude", _RELATIVE),
        )
    return Pin(
        name=name,
        commit=table.id("commit", _COMMIT) or "",
        version=version,
        sha256=table.id("sha256", _SHA256) if from_archive else None,
        git=git,
        rev=None if from_archive else table.text("rev", _ARGUMENT, required=False),
        wheels=wheels,
        vendor=vendor,
    )


class _Table:
    """A TOML table that notes what is wrong with it, and which keys nobody asked for."""

    def __init__(self, values: dict[str, Any], prefix: str, problems: list[str]) -> None:
        self.values = values
        self.prefix = prefix
        self.problems = problems
        self.known: set[str] = set()
        self.missing: list[str] = []
        self.children: list[_Table] = []

    def table(self, key: str, required: bool = True) -> "_Table":
        values = self._get(key, dict, "a table", required)
        child = _Table(values or {}, f"{self.prefix}{key}.", self.problems)
        if values is not None:
            self.children.append(child)
        return child

    def number(self, key: str) -> int:
        value: int | None = self._get(key, int, "a whole number without quotes", True)
        if value is not None and value < 1:
            self.problems.append(f"`{self.prefix}{key}` must be 1 or more, not {value}")
        return value or 0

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
