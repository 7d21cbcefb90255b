"""Which user name and password to offer a server, from wherever pip and uv keep them."""

import base64
import importlib.util
import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from requests.utils import get_netrc_auth
from uv import find_uv_bin

from vllm_fork import credentials, process
from vllm_fork.credentials import Login
from vllm_fork.package_index.index_settings import IndexSettings
from vllm_fork.process import CommandFailed
from vllm_fork.text import decode, encode

_DEFAULT_PORTS = {"http": 80, "https": 443}
_UV_HELPER = ("auth", "helper", "--no-config", "--protocol=bazel", "get")


class Logins:
    """The logins of one command. Each is offered only to the server that it was given for."""

    def __init__(self, settings: IndexSettings) -> None:
        self._urls = [index.url for index in settings.indexes()]
        self._keyring = {settings.pip_keyring, settings.uv_keyring} - {"disabled"}
        self._accepted: dict[str, Login] = {}

    def add(self, url: str) -> None:
        """Take the credentials in a URL, if any, for its server."""
        if credentials.login(url) and url not in self._urls:
            self._urls.append(url)

    def first(self, url: str) -> Login | None:
        """Return what to send with the first request for `url`."""
        home = self._home(url)
        given = credentials.login(home)
        if home in self._accepted:
            return self._accepted[home]
        if given and given.password is not None:
            return given
        saved = _from_netrc(url)
        if given and not (saved and saved.user == given.user):
            return given  # A token.
        return saved

    def others(self, url: str, status: int) -> Iterator[Login]:
        """Yield what else to try after a refusal. Some servers hide behind 403 or 404."""
        home = self._home(url)
        given = credentials.login(home)
        yield from filter(None, map(credentials.login, self._beside(url)))
        if given and given.password is not None:
            with suppress(UnicodeEncodeError):  # uv sends UTF-8, and pip Latin-1.
                yield Login(
                    *(decode(part.encode("latin-1")) for part in (given.user, given.password))
                )
            return
        yield from filter(None, [_from_netrc(url), _from_uv_store(url)])
        # A keyring may open a dialog, so unless it was asked for, only a real challenge counts.
        if self._keyring - {"auto"} or (self._keyring and status == 401):
            yield from _from_keyring(credentials.remove(home), given.user if given else None)

    def accept(self, url: str, login: Login) -> None:
        """Remember, until this process ends, what the server of `url` took."""
        self._accepted[self._home(url)] = login

    def accepted(self, url: str) -> Login | None:
        return self._accepted.get(self._home(url))

    def _home(self, url: str) -> str:
        """The known address on the same server that is nearest to `url`, or else the server's."""

        def nearness(known: str) -> tuple[int, bool]:
            folder, path = (PurePosixPath("/", urlsplit(address).path) for address in (known, url))
            depth = len(folder.parts) if path.is_relative_to(folder) else 0
            return depth, credentials.login(known) is not None

        parts = urlsplit(credentials.remove(url))
        return max(self._beside(url), key=nearness, default=f"{parts.scheme}://{parts.netloc}")

    def _beside(self, url: str) -> list[str]:
        return [known for known in self._urls if _is_same_server(known, url)]


def keyring_command() -> list[str] | None:
    """Return the command of the user's keyring, or None if there is none."""
    if program := shutil.which("keyring"):
        return [program]
    return [sys.executable, "-P", "-m", "keyring"] if importlib.util.find_spec("keyring") else None


def _is_same_server(known: str, url: str) -> bool:
    """A move from HTTP to HTTPS on the usual ports keeps the server. The way back does not."""
    try:
        old, new = (
            (address.hostname, address.scheme, address.port or _DEFAULT_PORTS.get(address.scheme))
            for address in map(urlsplit, (known, url))
        )
    except ValueError:
        return False
    return old == new or (old, new) == ((old[0], "http", 80), (old[0], "https", 443))


def _from_netrc(url: str) -> Login | None:
    entry = get_netrc_auth(url)
    return Login(*entry) if entry else None


def _from_uv_store(url: str) -> Login | None:
    """What `uv auth login` has saved."""
    question = json.dumps({"uri": credentials.remove(url)}).encode()
    with suppress(CommandFailed, ValueError, LookupError):
        answer = json.loads(process.run([find_uv_bin(), *_UV_HELPER], stdin=question))
        scheme, token = answer["headers"]["Authorization"][0].split()
        if scheme == "Basic":
            return Login(*decode(base64.b64decode(token)).split(":", 1))
    return None


def _from_keyring(home: str, user: str | None) -> Iterator[Login]:
    """Ask under each name that pip or uv would: the index's URL, and then its host."""
    if not (command := keyring_command()):
        return
    parts = urlsplit(home)
    services = [home, f"{home.rstrip('/')}/", parts.netloc, f"{parts.scheme}://{parts.netloc}"]
    for service in dict.fromkeys(services):
        question = ["get", "--", service, user] if user else ["--mode=creds", "get", service]
        try:
            lines = decode(process.run([*command, *question])).splitlines()
        except CommandFailed:
            continue
        if len(lines) == (1 if user else 2):
            yield Login(user or lines[0], lines[-1])


def header(login: Login) -> str:
    """Return the value of the `Authorization` header."""
    pair = f"{login.user}:{login.password or ''}"
    return f"Basic {base64.b64encode(encode(pair)).decode()}"
