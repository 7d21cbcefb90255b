"""HTTP requests with the user's credentials, certificates and proxies, and with retries."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, should_bypass_proxies

from vllm_fork import console, credentials
from vllm_fork.credentials import Login
from vllm_fork.errors import ForkError
from vllm_fork.package_index import certificates, logins
from vllm_fork.package_index.index_settings import IndexSettings
from vllm_fork.package_index.logins import Logins

_PAUSES = (0.3, 1.5)
_LONGEST_WAIT = 60  # For a server that says when to come back.
_CONNECT_SECONDS = 15
_READ_SECONDS = 180  # A mirror may fetch a whole wheel before it answers.
_REFUSALS = (401, 403, 404)

_T = TypeVar("_T")


class Damaged(Exception):
    """The bytes that arrived are not the pinned ones."""


class Unreachable(ForkError):
    """No answer came, or only a server's error."""


class Session(requests.Session):
    def __init__(self, settings: IndexSettings, cleanup: ExitStack) -> None:
        super().__init__()
        self.settings, self.logins = settings, Logins(settings)
        self.trust_env = False  # Or variables and .netrc would win over the settings.
        for scheme in ("http://", "https://"):
            self.mount(scheme, _Adapter(settings, self.logins, cleanup))


@contextmanager
def open_session(settings: IndexSettings) -> Iterator[Session]:
    with ExitStack() as cleanup, Session(settings, cleanup) as session:
        yield session


class _Adapter(HTTPAdapter):
    """Chooses anew for each request, so that nothing meant for one host follows a redirect."""

    def __init__(self, settings: IndexSettings, known: Logins, cleanup: ExitStack) -> None:
        super().__init__()
        self._settings, self._logins, self._cleanup = settings, known, cleanup

    def send(self, request: requests.PreparedRequest, *_: Any, **__: Any) -> requests.Response:
        url = request.url or ""
        self._logins.add(url)
        tried = [self._logins.first(url)]
        response = self._send_as(tried[0], request)
        if response.status_code not in _REFUSALS:
            return response
        response.close()
        for login in self._logins.others(url, response.status_code):
            if login not in tried:
                tried.append(login)
                second = self._send_as(login, request)
                if second.status_code not in (401, 403):
                    self._logins.accept(url, login)
                    return second
                second.close()
        return response

    def _send_as(
        self, login: Login | None, original: requests.PreparedRequest
    ) -> requests.Response:
        request = original.copy()
        request.url = url = credentials.remove(original.url or "")
        request.headers.pop("Authorization", None)
        if login:
            request.headers["Authorization"] = logins.header(login)
        is_verified = url.startswith("https:") and not self._is_trusted(url)
        certificate = self._settings.client_certificate
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
            return super().send(
                request,
                stream=True,
                timeout=(_CONNECT_SECONDS, max(_READ_SECONDS, self._settings.timeout or 0)),
                verify=self._bundle if is_verified else False,
                cert=str(certificate) if certificate else None,
                proxies=self._proxies(url),
            )

    @cached_property
    def _bundle(self) -> str:
        return self._cleanup.enter_context(certificates.joined(self._settings.bundles))

    def _is_trusted(self, url: str) -> bool:
        """Each trusted host is `*`, or a host with or without a scheme and a port."""
        asked = urlsplit(url)
        for text in self._settings.trusted_hosts:
            with suppress(ValueError):
                host = urlsplit(text if "://" in text else f"https://{text}")
                is_same = (host.scheme, host.hostname) == (asked.scheme, asked.hostname)
                if text == "*" or (is_same and host.port in (None, asked.port or 443)):
                    return True
        return False

    def _proxies(self, url: str) -> dict[str, str]:
        no_proxy = ",".join(self._settings.no_proxy)
        if "*" in self._settings.no_proxy or should_bypass_proxies(url, no_proxy or None):
            return {}
        usual = {
            name: credentials.escape(proxy) for name, proxy in get_environ_proxies(url).items()
        }
        return usual | self._settings.proxies


def retrying(goal: str, attempt: Callable[[], _T]) -> _T:
    """Return what `attempt` does, trying again after a fault that may pass."""
    pauses = list(_PAUSES)
    while True:
        try:
            return attempt()
        except (requests.RequestException, urllib3.exceptions.HTTPError, Damaged) as error:
            status, wait = _status(error), _requested_wait(error)
            is_answer = 0 < status < 500 and status != 408 and not _is_rate_limit(error)
            is_lasting = wait > _LONGEST_WAIT or isinstance(error, requests.exceptions.SSLError)
            if is_answer or is_lasting or not pauses:
                kind = ForkError if is_answer or isinstance(error, Damaged) else Unreachable
                raise kind(f"Cannot {goal}: {_reason(error)}.", _remedy(error)) from None
            if wait:
                console.say(f"The server asks us to wait {console.count(wait, 'second')}.")
            time.sleep(max(wait, pauses.pop(0)))


def _requested_wait(error: BaseException) -> int:
    """Return the seconds that a reply's `Retry-After` asks for, or 0."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        with suppress(KeyError, ValueError, OverflowError, urllib3.exceptions.InvalidHeader):
            header = error.response.headers["Retry-After"]
            return math.ceil(urllib3.Retry().parse_retry_after(header))
    return 0


def _is_rate_limit(error: BaseException) -> bool:
    """GitHub says so with either status."""
    return _status(error) == 429 or (_status(error) == 403 and _requested_wait(error) > 0)


def _status(error: BaseException) -> int:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return error.response.status_code
    return 0


def _reason(error: BaseException) -> str:
    if isinstance(error, requests.HTTPError) and (response := error.response) is not None:
        address = response.url.partition("?")[0]  # A signed link has its secret in the query.
        return f"{address} answered {response.status_code} {response.reason}"
    if isinstance(
        error, requests.exceptions.ChunkedEncodingError | urllib3.exceptions.ProtocolError
    ):
        return "the download was cut off"
    if isinstance(error, requests.exceptions.InvalidURL | urllib3.exceptions.LocationValueError):
        return "that address, or the proxy's, is not a valid URL"  # It may quote half a password.
    # Requests wraps the operating system's plain words in several layers of its own.
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or str(error)


def _remedy(error: Exception) -> str:
    if isinstance(error, Damaged):
        return "Check the checksum in patchset/fork.toml, and any proxy or mirror."
    wait = _requested_wait(error)
    when = f"in {console.count(wait, 'second')}" if wait else "later"
    if _is_rate_limit(error):
        return f"That is the server's rate limit. Try again {when}."
    if wait:
        return f"Try again {when}, as the server asks."
    if _status(error) in (401, 403):
        return "Check the credentials for that server: in its URL, in .netrc or in the keyring."
    if isinstance(error, requests.exceptions.SSLError):
        return (
            "Name the server's certificate authority in SSL_CERT_FILE or PIP_CERT, and any client "
            "certificate, with its key, in SSL_CLIENT_CERT or PIP_CLIENT_CERT."
        )
    return "Check the network and your index, proxy and certificate settings, and try again."
