"""uv, with the network settings of pip and of the current folder as well as its own."""

import functools
import math
import os
from dataclasses import replace

from uv import find_uv_bin

from vllm_fork import console, credentials, process, storage
from vllm_fork.errors import ForkError
from vllm_fork.package_index import index_settings, uv_config
from vllm_fork.package_index.concealment import conceal
from vllm_fork.package_index.index_settings import IndexSettings, Origin, PackageIndex
from vllm_fork.process import CommandFailed

_INSTALL = ("pip", "install")
_REPLACED = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_PATHS = ("NETRC", "UV_CONFIG_FILE")
_UV_TIMEOUT = 30
_warn_once = functools.cache(console.warn)


def run(*args: str) -> None:
    """Run uv with the user's index, credential, certificate and proxy settings."""
    try:
        if args[:2] == _INSTALL:
            _install(args[2:])
        else:
            _run(args, index_settings.load())
    except CommandFailed as failure:
        raise ForkError(
            f"uv could not set up the environment:{conceal(failure.tail, index_settings.load())}",
            "Check the network, the free disk space and the requirements, and try again.",
        ) from None


def _install(args: tuple[str, ...]) -> None:
    """Install, and where uv gives up, try again with what pip would do beyond that."""
    settings = index_settings.load()
    if uv_config.is_true(os.environ.get("UV_NO_BUILD")):
        args = ("--no-build", *args)  # Before 0.14, `uv pip install` ignores that variable.
    if settings.no_index:
        _run((*_INSTALL, "--no-index", *args), settings, pips_links=True)
        return
    command = (*_INSTALL, *args)
    if _may_need_keyring(settings):
        settings = _as_pip_finds(settings)
    try:
        _run(command, settings)
    except CommandFailed as failure:
        # Only as a last resort, or a stray build in that folder, such as a CPU torch, would win.
        needs_links = (
            bool(_pip_indexes(settings, flat=True)) and "No solution found" in failure.output
        )
        reachable = _as_pip_finds(settings) if _pip_indexes(settings) else settings
        if reachable == settings and not needs_links:
            raise
        _run(command, reachable, pips_links=needs_links)


def _run(args: tuple[str, ...], settings: IndexSettings, pips_links: bool = False) -> None:
    """uv runs in the cache, so that no project's requirements reach a shared environment."""
    from vllm_fork.package_index import certificates

    env = {name: value for name, value in os.environ.items() if name not in _REPLACED}
    env |= {
        name: os.path.abspath(os.path.expanduser(env[name])) for name in _PATHS if env.get(name)
    }
    added = _index_variables(settings, pips_links) | _connection_variables(settings)
    env |= {name: value for name, value in added.items() if value}
    with certificates.joined(settings.bundles) as bundle:
        env.pop("SSL_CERT_DIR", None)
        env["SSL_CERT_FILE"] = bundle
        process.run([find_uv_bin(), "--quiet", *args], env=env, cwd=storage.cache())


def _index_variables(settings: IndexSettings, pips_links: bool) -> dict[str, str | None]:
    """Variables keep passwords out of files and of the list of processes."""
    main, strategy = settings.main, settings.strategy
    unseen = [index for index in settings.extras if index.origin == Origin.UV]
    extras = [index for index in unseen if not index.is_flat]
    links = [index for index in unseen if index.is_flat]
    if pips_links:
        links += _pip_indexes(settings, flat=True)
    if pips := _pip_indexes(settings):
        # uv asks its default index last, and pip's extra ones must come after the main one.
        extras = [index for index in settings.indexes() if not index.is_flat]
        if extras == [settings.main_or_default(), *pips]:
            strategy = strategy or "unsafe-best-match"  # pip's way, which its indexes count on.
    return {
        "UV_DEFAULT_INDEX": _named(main) if main and main.origin != Origin.UV_GLOBAL else None,
        "UV_INDEX": " ".join(map(_named, extras)),
        "UV_FIND_LINKS": ",".join(index.url.replace(",", "%2C") for index in links),
        "UV_INDEX_STRATEGY": strategy,
    }


def _connection_variables(settings: IndexSettings) -> dict[str, str | None]:
    certificate, timeout = settings.client_certificate, settings.timeout or 0
    variables = {
        "SSL_CLIENT_CERT": str(certificate) if certificate else None,
        "UV_HTTP_TIMEOUT": str(math.ceil(timeout)) if timeout > _UV_TIMEOUT else None,
        "UV_INSECURE_HOST": " ".join(settings.trusted_hosts),
        "UV_KEYRING_PROVIDER": settings.uv_keyring,
        "UV_NO_WRAP": "1",  # An address that is cut in two could not be concealed.
    }
    proxies = {**settings.proxies, "no": ",".join(settings.no_proxy)}
    for scheme, value in proxies.items():
        variables |= {f"{scheme}_proxy": value, f"{scheme.upper()}_PROXY": value}
    return variables


def _named(index: PackageIndex) -> str:
    return f"{index.name}={index.url}" if index.name else index.url


def _pip_indexes(settings: IndexSettings, flat: bool = False) -> list[PackageIndex]:
    """Return pip's extra indexes, or with `flat` its `find-links`."""
    return [
        index
        for index in settings.indexes()
        if index in settings.extras and (index.origin, index.is_flat) == (Origin.PIP, flat)
    ]


def _may_need_keyring(settings: IndexSettings) -> bool:
    """pip asks a keyring by default, and without a user name too. uv does neither."""
    for index in filter(None, [settings.main, *_pip_indexes(settings)]):
        login = credentials.login(index.url)
        is_open = index.url.startswith("http") and (login is None or login.password is None)
        if is_open and index.origin == Origin.PIP and settings.pip_keyring != "disabled":
            from vllm_fork.package_index import logins  # Slow to import.

            return logins.keyring_command() is not None
    return False


def _as_pip_finds(settings: IndexSettings) -> IndexSettings:
    """Give pip's indexes their passwords, and leave out those that are down, which uv would not.

    A main index that is set for uv always stays, so that no other answers in its place.
    """
    main, pips = settings.main_or_default(), _pip_indexes(settings)
    is_uvs = settings.main is not None and main.origin != Origin.PIP
    probed = [main if is_uvs else _probe(main), *map(_probe, pips)]
    reached = [index for index in probed if isinstance(index, PackageIndex)]
    if not reached or reached == [main, *pips]:
        return settings
    for problem in probed:
        if isinstance(problem, ForkError):
            _warn_once(f"{problem.cause} Going on without it.")
    others = [index for index in settings.extras if index not in pips]
    return replace(settings, main=reached[0], extras=[*others, *reached[1:]])


@functools.cache
def _probe(index: PackageIndex) -> PackageIndex | ForkError:
    """Return the index with the login that it takes, or why it cannot be reached."""
    from vllm_fork.package_index import listing
    from vllm_fork.package_index.session import Unreachable, open_session

    with open_session(index_settings.load()) as session:
        try:
            listing.fetch(index, "vllm", "the environment", session)
        except Unreachable as problem:
            return problem
        except ForkError:
            pass  # It answers, and uv can say what is wrong.
        login = session.logins.accepted(index.url)
    if login is None:
        return index
    return replace(index, url=credentials.add(index.url, login.user, login.password))
