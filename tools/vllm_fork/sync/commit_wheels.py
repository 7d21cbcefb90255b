"""The wheel that upstream publishes for a commit that is not a release. Never another commit's."""

import json
import re
from contextlib import suppress
from urllib.parse import unquote, urljoin

from packaging.utils import parse_wheel_filename

from vllm_fork import records, storage
from vllm_fork.errors import ForkError
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import Pin
from vllm_fork.sync import store
from vllm_fork.text import decode

_REMEDY = (
    "Upstream publishes one some hours after a commit reaches main. Wait, pin another commit, or "
    "use `vllm-fork build --from-source`."
)
_MOST_BYTES = 2**20


def fetch_artifact(pin: Pin, architecture: str) -> Artifact:
    """Download a commit's wheel unless the cache has it, and return its artifact.

    Upstream lists no checksum, so without one in the pin, that of the first download is kept.
    """
    record = storage.cache("releases") / f"{pin.commit}-{architecture}.json"
    pinned = pin.wheels.get(architecture)
    with storage.locked(record):
        known = records.read_cached(record, Artifact)
        is_wanted = known and pinned in (None, known.sha256)
        if known and is_wanted and any(storage.cache("downloads", known.sha256).glob("*.whl")):
            return known

        from vllm_fork.package_index import download  # Slow to import, and needed once.

        url = _locate(pin, architecture)
        name = unquote(url.rpartition("/")[2])
        sha256 = download.fetch_unpinned(url, name)
        if pinned not in (None, sha256):
            raise ForkError(
                f"Wrong checksum for {name}: fork.toml pins sha256 {pinned}, but upstream's site "
                f"now serves {sha256}.",
                f"If you trust the new file, remove `{architecture}` under [pins.vllm.wheels].",
            )
        artifact = Artifact(pin.name, str(parse_wheel_filename(name)[1]), sha256, architecture)
        records.write(record, artifact)
        return artifact


def _locate(pin: Pin, architecture: str) -> str:
    from vllm_fork.package_index import download

    home, variant = _published_at(pin)
    listing = f"{home}{variant}/vllm/metadata.json"
    try:
        entries = json.loads(download.read(listing, _MOST_BYTES))
        paths = [e["path"] for e in entries if e["package_name"] == pin.name]
        urls = [urljoin(listing, path) for path in paths]
    except ForkError as error:
        raise ForkError(f"No official wheel was found for {pin}. {error.cause}", _REMEDY) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ForkError(f"{listing} is not a list of wheels.", _REMEDY) from None
    for url in urls:
        name = unquote(url.rpartition("/")[2])
        stamp = re.search(r"\+g([0-9a-f]+)", name)
        is_ours = url.startswith(home) and pin.commit.startswith(stamp[1] if stamp else "")
        with suppress(ValueError):
            version = str(parse_wheel_filename(name)[1])
            if is_ours and Artifact(pin.name, version, "", architecture).is_named(name):
                return url
    raise ForkError(f"{listing} lists no {architecture} wheel of commit {pin.commit}.", _REMEDY)


def _published_at(pin: Pin) -> tuple[str, str]:
    """The commit's folder and its default variant, as that commit's own source gives them."""
    repository = store.ensure(pin)
    setup, envs = (
        decode(repository.read(pin.commit, path) or b"") for path in ("setup.py", "vllm/envs.py")
    )
    site = re.search(r'f"(https?://[^"{]+/)\{commit\}/\{variant_dir\}vllm/"', setup)
    cuda = re.search(r'VLLM_MAIN_CUDA_VERSION: str = "(\d+)\.(\d)"', envs)
    if not (site and cuda):
        raise ForkError(
            f"{pin} has no official wheel in fork.toml, and its setup.py does not say where "
            "upstream publishes the wheel of a commit.",
            "If the commit is a release, add its `version` and [pins.vllm.wheels] to fork.toml.",
        )
    return f"{site[1]}{pin.commit}/", f"cu{cuda[1]}{cuda[2]}"
