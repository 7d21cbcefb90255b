"""Which package indexes to ask and how to reach them, as the user has told pip or uv."""

import enum
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vllm_fork import credentials
from vllm_fork.errors import ForkError
from vllm_fork.package_index import pip_config, uv_config
from vllm_fork.package_index.uv_config import Section

_NAME = re.compile(r"([\w.-]+)=")
_NEXT_URL = re.compile(r"\s+(?=(?:[\w.-]+=)?\w+://)")
_BUNDLE_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR")


class Origin(enum.Enum):
    """Where an index is set."""

    PIP = enum.auto()
    UV = enum.auto()
    """In a variable, or in the current project's file."""
    UV_GLOBAL = enum.auto()
    """In a file that uv reads from any folder, or nowhere."""


@dataclass(frozen=True)
class PackageIndex:
    url: str
    """With any credentials. A folder has a `file:` URL."""
    origin: Origin
    name: str | None = None
    is_flat: bool = False
    """Whether it is one page or folder of files, as for `--find-links`."""
    label: str = field(default="", compare=False)
    """What messages call a server that the user has set."""

    @property
    def address(self) -> str:
        """Its URL without credentials. It is still not for messages: its path may hold a token."""
        return credentials.remove(self.url)

    def __str__(self) -> str:
        return f"<{self.label}>" if self.label else self.address

    def __repr__(self) -> str:
        return f"<PackageIndex {self}>"


@dataclass(frozen=True)
class IndexSettings:
    main: PackageIndex | None
    """None stands for the default index."""
    extras: list[PackageIndex]
    no_index: bool
    """Whether only the flat indexes count."""
    strategy: str | None
    """uv's `index-strategy`, if the user chose one."""
    pip_keyring: str
    uv_keyring: str
    bundles: list[Path]
    """Files and folders of certificate authorities."""
    client_certificate: Path | None
    trusted_hosts: list[str]
    proxies: dict[str, str]
    """By scheme. They win over the usual variables."""
    no_proxy: list[str]
    timeout: float | None

    def main_or_default(self) -> PackageIndex:
        from pypi_simple import PYPI_SIMPLE_ENDPOINT  # Slow to import.

        return self.main or PackageIndex(PYPI_SIMPLE_ENDPOINT.rstrip("/"), Origin.UV_GLOBAL)

    def indexes(self) -> list[PackageIndex]:
        """Return every index to ask. uv asks its extra indexes before the main one, pip after."""
        every = [
            *(index for index in self.extras if index.origin != Origin.PIP),
            self.main_or_default(),
            *(index for index in self.extras if index.origin == Origin.PIP),
        ]
        return [index for index in every if index.is_flat or not self.no_index]


def load() -> IndexSettings:
    """Return the user's settings.

    Lists add up. For one value, variables win over files, and within each, uv wins over pip.
    """
    variables, files, uv = (
        pip_config.read_variables(),
        pip_config.read_files(),
        uv_config.read_files(),
    )
    pip, tables = files | variables, [section.table for section in uv]
    mains = [
        *_from_text(_variable("UV_DEFAULT_INDEX", "UV_INDEX_URL"), Origin.UV),
        *_from_text(variables.get("index-url"), Origin.PIP),
        *_from_uv_files(uv, default=True),
        *_from_text(files.get("index-url"), Origin.PIP),
    ]
    extras = _extras(pip, uv)
    uv_has_an_index = any(item.origin != Origin.PIP and not item.is_flat for item in mains + extras)
    bundles = [pip.get("cert", ""), *(os.environ.get(name, "") for name in _BUNDLE_VARIABLES)]
    return IndexSettings(
        main=_labelled(mains[0], "main index") if mains else None,
        extras=[_labelled(index, f"extra index {n}") for n, index in enumerate(extras, 1)],
        no_index=any(table.no_index for table in tables)
        or (uv_config.is_true(pip.get("no-index")) and not uv_has_an_index),
        strategy=_variable("UV_INDEX_STRATEGY") or _first(t.index_strategy for t in tables),
        pip_keyring=_pip_keyring(pip),
        uv_keyring=_variable("UV_KEYRING_PROVIDER")
        or _first(table.keyring_provider for table in tables)
        or "disabled",
        bundles=[_path(item) for text in bundles for item in text.split(os.pathsep) if item],
        client_certificate=_client_certificate(
            _variable("SSL_CLIENT_CERT") or pip.get("client-cert")
        ),
        trusted_hosts=[
            *os.environ.get("UV_INSECURE_HOST", "").split(),
            *(host for table in tables for host in table.allow_insecure_host),
            *pip.get("trusted-host", "").split(),
        ],
        proxies=_proxies(variables.get("proxy"), tables, files.get("proxy")),
        no_proxy=[
            *filter(None, [_variable("no_proxy", "NO_PROXY")]),
            *(host for table in tables for host in table.no_proxy),
        ],
        timeout=_seconds(_variable("UV_HTTP_TIMEOUT") or pip.get("timeout")),
    )


def local_path(url: str) -> Path | None:
    """Return the file or folder of a `file:` URL, or None for any other."""
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else None


def _labelled(index: PackageIndex, label: str) -> PackageIndex:
    if index.url.startswith("file:"):
        return index
    return replace(index, label=f"index {index.name}" if index.name else label)


def _extras(pip: dict[str, str], uv: list[Section]) -> list[PackageIndex]:
    links = [
        _index(entry, Origin.UV)
        for entry in os.environ.get("UV_FIND_LINKS", "").split(",")
        if entry.strip()
    ]
    for section in uv:
        links += [_index(e, _origin(section), section.folder) for e in section.table.find_links]
    links += _from_list(pip.get("find-links"), Origin.PIP)
    every = [
        *_from_list(os.environ.get("UV_INDEX"), Origin.UV),
        *_from_list(os.environ.get("UV_EXTRA_INDEX_URL"), Origin.UV),
        *_from_uv_files(uv, default=False),
        *_from_list(pip.get("extra-index-url"), Origin.PIP),
        *(replace(entry, is_flat=True) for entry in links),
    ]
    distinct: dict[str, PackageIndex] = {}
    for entry in every:
        distinct.setdefault(entry.name or entry.url, entry)
    return list(distinct.values())


def _from_text(text: str | None, origin: Origin) -> list[PackageIndex]:
    return [_index(text, origin)] if text and text.strip() else []


def _from_list(text: str | None, origin: Origin) -> list[PackageIndex]:
    """Spaces part the addresses, but a password may hold one too."""
    indexes = []
    for part in _NEXT_URL.split((text or "").strip()):
        name = _NAME.match(part)
        prefix = name[0] if name else ""
        escaped = prefix + credentials.escape(part.removeprefix(prefix))
        indexes += [_index(address, origin) for address in escaped.split()]
    return indexes


def _from_uv_files(uv: list[Section], default: bool) -> Iterator[PackageIndex]:
    for section in uv:
        table, origin = section.table, _origin(section)
        for entry in table.index:
            is_flat = entry.format == "flat"
            if entry.url and not entry.explicit and default == (entry.default and not is_flat):
                text = f"{entry.name}={entry.url}" if entry.name else entry.url
                yield replace(_index(text, origin, section.folder), is_flat=is_flat)
        for url in filter(None, [table.index_url] if default else table.extra_index_url):
            yield _index(url, origin, section.folder)


def _origin(section: Section) -> Origin:
    return Origin.UV if section.is_projects else Origin.UV_GLOBAL


def _index(text: str, origin: Origin, folder: Path | None = None) -> PackageIndex:
    """Parse a URL or a folder's path, with uv's `NAME=` before it if there is one."""
    address, name = text.strip(), None
    if named := _NAME.match(address):
        address, name = address[named.end() :], named[1]
    if "://" not in address and not address.startswith("file:"):
        return PackageIndex(_path(address, folder).as_uri(), origin, name)
    url = credentials.escape(address)
    if name:
        prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
        user, password = _variable(f"{prefix}_USERNAME"), _variable(f"{prefix}_PASSWORD")
        if user or password:
            url = credentials.add(url, user or "", password)
    return PackageIndex(url, origin, name)


def _proxies(
    from_variable: str | None, tables: list[uv_config.Table], from_file: str | None
) -> dict[str, str]:
    uvs = {
        "http": _first(table.http_proxy for table in tables),
        "https": _first(table.https_proxy for table in tables),
    }
    return {
        scheme: credentials.escape(proxy if "://" in proxy else f"http://{proxy}")
        for scheme, from_uv in uvs.items()
        if (proxy := from_variable or from_uv or from_file)
    }


def _pip_keyring(pip: dict[str, str]) -> str:
    provider = pip.get("keyring-provider", "auto")
    return "disabled" if provider == "auto" and uv_config.is_true(pip.get("no-input")) else provider


def _client_certificate(text: str | None) -> Path | None:
    if text and not _path(text).is_file():
        raise ForkError(
            f"The client certificate {_path(text)} is missing.",
            "Correct SSL_CLIENT_CERT, or pip's `client-cert`.",
        )
    return _path(text) if text else None


def _seconds(text: str | None) -> float | None:
    with suppress(ValueError):
        if 0 < (seconds := float(text or "")) < 1e9:
            return seconds
    return None


def _path(text: str, folder: Path | None = None) -> Path:
    return Path(os.path.abspath(Path(folder or "", os.path.expanduser(text))))


def _variable(*names: str) -> str | None:
    return _first(map(os.environ.get, names))


def _first(values: Iterable[str | None]) -> str | None:
    return next(filter(None, values), None)
