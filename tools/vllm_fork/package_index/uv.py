"""uv, with the user's index, certificate and proxy settings."""

import os
from pathlib import Path

from uv import find_uv_bin

from vllm_fork import process, storage
from vllm_fork.errors import ForkError
from vllm_fork.package_index import index_settings
from vllm_fork.process import CommandFailed

_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL")


def run(*args: str) -> None:
    """Run uv with the user's index, certificate and proxy settings."""
    env = dict(os.environ)
    settings = index_settings.load()  # uv does not read pip's settings by itself.
    if settings.index and not any(map(env.get, _UV_INDEX_VARIABLES)):
        env["UV_DEFAULT_INDEX"] = settings.index
    if settings.certificates and Path(settings.certificates).is_file():
        env.setdefault("SSL_CERT_FILE", settings.certificates)
    if settings.proxy:
        env |= {"HTTP_PROXY": settings.proxy, "HTTPS_PROXY": settings.proxy}
    try:
        process.run([find_uv_bin(), "--quiet", *args], env=env, cwd=storage.cache())
    except CommandFailed as failure:
        raise ForkError(
            f"uv could not set up the environment:{failure.tail}",
            "Check the network, the free disk space and the requirements, and try again.",
        ) from None
