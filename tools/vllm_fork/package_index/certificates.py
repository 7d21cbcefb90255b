"""The certificate authorities to trust, as one file that both requests and uv can take."""

import functools
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import certifi

from vllm_fork import console

_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[^-]+-----END \1-----")


@contextmanager
def joined(bundles: list[Path]) -> Iterator[str]:
    """Yield a file with the public authorities, the system's and those of `bundles`.

    pip trusts all three, so a company's bundle does not cut its users off from public indexes.
    """
    with tempfile.NamedTemporaryFile(prefix="vllm-fork-", suffix=".pem") as file:
        file.write(_collect(tuple(bundles)))
        file.flush()
        yield file.name


@functools.cache
def _collect(bundles: tuple[Path, ...]) -> bytes:
    system = ssl.get_default_verify_paths()
    usual = map(Path, filter(None, [certifi.where(), system.cafile, system.capath]))
    by_path = {path: _read(path) for path in dict.fromkeys([*bundles, *usual])}
    for path in dict.fromkeys(bundles):
        if not by_path[path]:
            console.warn(f"{path} is set as a CA bundle, but no PEM certificate can be read there.")
    return (
        b"\n".join(
            dict.fromkeys(certificate for listed in by_path.values() for certificate in listed)
        )
        + b"\n"
    )


def _read(path: Path) -> list[bytes]:
    certificates = []
    for file in (path, *path.glob("*")):
        with suppress(OSError):
            certificates += [match[0] for match in _CERTIFICATE.finditer(file.read_bytes())]
    return certificates
