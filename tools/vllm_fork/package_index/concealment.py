"""Keep the addresses of the user's indexes out of messages: any part of one may be a secret."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote, urlsplit

from vllm_fork import console
from vllm_fork.errors import ForkError
from vllm_fork.package_index.index_settings import IndexSettings, PackageIndex

_SHORTEST_TOKEN = 8
_WORD = re.compile(r"""[^\s`'"()<>]*[^\s`'"()<>.,:;]""")


def conceal(text: str, settings: IndexSettings) -> str:
    """Put an index's label in the place of each word that has its host, its path or a token."""
    indexes = [index for index in (settings.main, *settings.extras) if index and index.label]
    patterns = [(_pattern(index), str(index)) for index in indexes]

    def replace(word: re.Match[str]) -> str:
        for index in indexes:
            if word[0].startswith(index.address.rstrip("/")):
                return str(index)
        return next((label for pattern, label in patterns if pattern.search(word[0])), word[0])

    return _WORD.sub(replace, console.redact(text))


@contextmanager
def concealing(settings: IndexSettings) -> Iterator[None]:
    """Conceal the indexes in any error, which may quote a server, a library or uv."""
    try:
        yield
    except ForkError as error:
        error.cause = conceal(error.cause, settings)
        error.args = (error.cause,)
        raise


def _pattern(index: PackageIndex) -> re.Pattern[str]:
    """A file's link may repeat the token on another host, so long parts count by themselves."""
    alternatives = [re.escape(index.address)]
    with suppress(ValueError):
        url = urlsplit(index.address)
        host = re.escape(url.hostname or index.address)
        alternatives.append(rf"(?<![\w.-]){host}(?![\w.-])" if "." in host else rf"//\[?{host}\b")
        if url.path.strip("/"):
            alternatives.append(f"^{re.escape(url.path.rstrip('/'))}/")
        for part in re.split("[/&=]", f"{url.path}/{url.query}"):
            if len(part) >= _SHORTEST_TOKEN:
                alternatives += [f"[/=]{re.escape(form)}" for form in (part, unquote(part))]
    return re.compile("|".join(alternatives), re.IGNORECASE)
