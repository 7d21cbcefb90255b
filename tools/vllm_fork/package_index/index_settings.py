"""Which package indexes to ask and how to reach them, as the user has told pip or uv."""

import configparser
import os
import re
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_fork.console import redact
from vllm_fork.errors import ForkError


@dataclass(frozen=True)
class IndexSettings:
    index: str | None
    """The main index, or None for the default."""
    extra_indexes: list[str]
    certificates: str | None
    proxy: str | None


def load() -> IndexSettings:
    """Return the user's settings. Variables win over files, and within each, uv wins over pip."""
    pip, uv = _pip_files(), _uv_files()
    uv_default = [i["url"] for i in uv.get("index", []) if i.get("default") and "url" in i]
    uv_others = [i["url"] for i in uv.get("index", []) if not i.get("default") and "url" in i]
    extras = _variable("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL") or " ".join(
        [*uv_others, *uv.get("extra-index-url", []), pip.get("extra-index-url", "")]
    )
    index = (
        _variable("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")
        or next(iter(uv_default), None)
        or uv.get("index-url")
        or pip.get("index-url")
    )
    return IndexSettings(
        index=index and _without_name(index),
        extra_indexes=[_without_name(url) for url in extras.split()],
        certificates=_variable("PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
        or pip.get("cert"),
        proxy=_variable("PIP_PROXY") or pip.get("proxy"),
    )


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _without_name(index: str) -> str:
    return re.sub(r"^[\w-]+=", "", index)  # uv allows NAME=URL.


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
        parser.read(files, "utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise ForkError(redact(f"Cannot read pip's configuration: {error}")) from None
    return {
        name.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for name, value in parser.items(section)
    }


def _uv_files() -> dict[str, Any]:
    if os.environ.get("UV_NO_CONFIG"):
        return {}
    chosen = os.environ.get("UV_CONFIG_FILE")
    usual = [folder / "uv" / "uv.toml" for folder in (Path("/etc"), *_config_folders())]
    settings: dict[str, Any] = {}
    files = [Path(chosen)] if chosen else usual
    for path in filter(Path.is_file, files):
        try:
            document = tomllib.loads(path.read_text("utf-8"))
        except (tomllib.TOMLDecodeError, UnicodeError) as error:
            raise ForkError(f"Cannot read {path}: {error}.") from None
        settings |= document | document.get("pip", {})
    return settings
