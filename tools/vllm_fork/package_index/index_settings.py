"""Which package indexes to ask and how to reach them, as the user has told pip or uv."""

import configparser
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from vllm_fork import credentials
from vllm_fork.errors import ForkError
from vllm_fork.text import parse_toml

_NEXT_URL = re.compile(r"\s+(?=(?:[\w-]+=)?\w+://)")
_UV_REMEDY = "Each index is an [[index]] table with a `url`, and [pip] is a table."


@dataclass(frozen=True)
class IndexSettings:
    index: str | None
    """The main index, or None for the default."""
    extra_indexes: list[str]
    certificates: str | None
    proxy: str | None


class _UvIndex(msgspec.Struct):
    url: str | None = None
    default: bool = False


class _UvSettings(msgspec.Struct, rename="kebab"):
    """What we read of `uv.toml`, at its top or under `[pip]`."""

    index: list[_UvIndex] = []
    index_url: str | None = None
    extra_index_url: list[str] = []


class _UvFile(msgspec.Struct):
    pip: dict[str, Any] = {}


def load() -> IndexSettings:
    """Return the user's settings. Variables win over files, and within each, uv wins over pip."""
    pip, uv = _pip_files(), _uv_files()
    uv_default = [each.url for each in uv.index if each.default and each.url]
    uv_others = [each.url for each in uv.index if not each.default and each.url]
    extras = _variable("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL") or " ".join(
        [*uv_others, *uv.extra_index_url, pip.get("extra-index-url", "")]
    )
    index = (
        _variable("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
        or next(iter(uv_default), None)
        or uv.index_url
        or pip.get("index-url")
    )
    proxy = _variable("PIP_PROXY") or pip.get("proxy")
    return IndexSettings(
        index=index and _address(index),
        # Spaces part the addresses, but a password may hold one too.
        extra_indexes=[url for each in _NEXT_URL.split(extras) for url in _address(each).split()],
        certificates=_variable("PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
        or pip.get("cert"),
        proxy=proxy and credentials.escape(proxy),
    )


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _address(index: str) -> str:
    return credentials.escape(re.sub(r"^[\w-]+=", "", index.strip()))  # uv allows NAME=URL.


def _config_folders() -> list[Path]:
    """From the least to the most specific."""
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [*map(Path, system), Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")]


def _pip_files() -> dict[str, str]:
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return {}
    *system, user = (folder / "pip" / "pip.conf" for folder in _config_folders())
    files = [*system, Path("/etc/pip.conf"), Path.home() / ".pip" / "pip.conf", user]
    files.append(Path(sys.prefix, "pip.conf"))
    if chosen:
        files.append(Path(chosen))
    parser = configparser.RawConfigParser()
    try:
        parser.read(files, "utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        raise ForkError(f"Cannot read pip's configuration: {error}") from None
    return {
        name.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for name, value in parser.items(section)
    }


def _uv_files() -> _UvSettings:
    if os.environ.get("UV_NO_CONFIG"):
        return _UvSettings()
    chosen = os.environ.get("UV_CONFIG_FILE")
    usual = [folder / "uv" / "uv.toml" for folder in (Path("/etc"), *_config_folders())]
    settings: dict[str, Any] = {}
    files = [Path(chosen)] if chosen else usual
    for path in filter(Path.is_file, files):
        document = parse_toml(path.read_bytes(), str(path))
        try:
            pip = msgspec.convert(document, _UvFile).pip
            msgspec.convert(document | pip, _UvSettings)
        except msgspec.ValidationError as error:
            raise ForkError(f"{path} is not valid: {error}.", _UV_REMEDY) from None
        settings |= document | pip
    return msgspec.convert(settings, _UvSettings)
