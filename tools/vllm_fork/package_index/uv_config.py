"""uv's settings, from its configuration files."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from vllm_fork.errors import ForkError
from vllm_fork.text import parse_toml

_REMEDY = "Each index is an [[index]] table with a `url`, and [pip] is a table."


class IndexTable(msgspec.Struct):
    url: str | None = None
    name: Annotated[str, msgspec.Meta(pattern=r"^[\w.-]+$")] | None = None
    default: bool = False
    explicit: bool = False
    format: str = "simple"


class Table(msgspec.Struct, rename="kebab"):
    """What we read of a file, at its top or under `[pip]`."""

    index: list[IndexTable] = []
    index_url: str | None = None
    extra_index_url: list[str] = []
    find_links: list[str] = []
    no_index: bool = False
    index_strategy: str | None = None
    keyring_provider: str | None = None
    allow_insecure_host: list[str] = []
    http_proxy: str | None = None
    https_proxy: str | None = None
    no_proxy: list[str] = []


class _File(Table, rename="kebab"):
    pip: Table = msgspec.field(default_factory=Table)


@dataclass(frozen=True)
class Section:
    table: Table
    folder: Path
    """What the paths in it are relative to."""
    is_projects: bool
    """Whether uv finds it only when run in the current folder."""


def read_files() -> list[Section]:
    """Return what `uv pip` would read in the current folder, the most specific first."""
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        return _read(Path(chosen).absolute())
    if is_true(os.environ.get("UV_NO_CONFIG")):
        return []
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    sections = _read_project() + _read(user / "uv" / "uv.toml")
    if not is_true(os.environ.get("UV_NO_SYSTEM_CONFIG")):
        system = [*(os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep), "/etc"]
        sections += next(
            filter(None, (_read(Path(directory, "uv", "uv.toml")) for directory in system)), []
        )
    return sections


def is_true(value: str | None) -> bool:
    """Return whether pip and uv take a setting's text for yes."""
    return (value or "").lower() in ("1", "y", "yes", "t", "true", "on")


def _read_project() -> list[Section]:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if sections := _read(folder / "uv.toml", is_projects=True):
            return sections
        file = folder / "pyproject.toml"
        with suppress(OSError, ForkError, KeyError, TypeError):  # uv passes over a broken one too.
            return _convert(parse_toml(file.read_bytes(), str(file))["tool"]["uv"], file, True)
    return []


def _read(file: Path, is_projects: bool = False) -> list[Section]:
    if not os.path.isfile(file):
        return []
    return _convert(parse_toml(file.read_bytes(), str(file)), file, is_projects)


def _convert(document: dict[str, Any], file: Path, is_projects: bool) -> list[Section]:
    try:
        top = msgspec.convert(document, _File)
    except msgspec.ValidationError as error:
        raise ForkError(f"{file} is not valid: {error}.", _REMEDY) from None
    return [Section(table, file.parent, is_projects) for table in (top.pip, top)]
