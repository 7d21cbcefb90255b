"""pip's settings, from its configuration files and its variables."""

import configparser
import os
import sys
from pathlib import Path

import platformdirs

from vllm_fork.errors import ForkError
from vllm_fork.text import as_text

_REMEDY = "`pip config debug` shows what pip makes of it."


def read_variables() -> dict[str, str]:
    """Return the settings that `PIP_*` variables give, by the name of pip's option."""
    return {
        _option(name.removeprefix("PIP_")): value
        for name, value in os.environ.items()
        if name.startswith("PIP_") and value
    }


def read_files() -> dict[str, str]:
    """Return the settings that `pip install` would take from files."""
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in _files():
        parser = configparser.RawConfigParser()
        try:
            parser.read_file(as_text(file.read_bytes(), str(file)).splitlines(), str(file))
        except OSError:
            continue
        except configparser.Error as error:  # Its own words quote the line, and so a password.
            line = getattr(error, "lineno", None)
            place = f"{file}, line {line}," if line else file
            raise ForkError(f"{place} is not a valid pip configuration.", _REMEDY) from None
        for section in filter(parser.has_section, sections):
            sections[section] |= {_option(name): value for name, value in parser.items(section)}
    return {
        name: value for options in sections.values() for name, value in options.items() if value
    }


def _option(name: str) -> str:
    option = name.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(option, option)


def _files() -> list[Path]:
    """From the least to the most specific."""
    chosen = os.environ.get("PIP_CONFIG_FILE")
    if chosen == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    folders = [*(Path(directory, "pip") for directory in system), Path("/etc")]
    if not (chosen and os.path.exists(chosen)):
        folders += [Path.home() / ".pip", Path.home() / ".config" / "pip"]
        folders.append(platformdirs.user_config_path("pip"))
    folders += map(Path, filter(None, [sys.prefix, os.environ.get("VIRTUAL_ENV")]))
    files = [folder / "pip.conf" for folder in folders]
    return [*files, Path(chosen)] if chosen else files
