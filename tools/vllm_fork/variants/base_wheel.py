"""Bring the wheel that `--base-wheel` names into the cache. The build checks its source."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from vllm_fork import records, storage
from vllm_fork.build import manifest, official
from vllm_fork.errors import ForkError, itemize
from vllm_fork.filetree import is_inside_tree
from vllm_fork.patchset.config import ARCHITECTURES, VLLM
from vllm_fork.patchset.variant import WheelId


def fetch(given: str) -> WheelId:
    """Copy or download a wheel, unless the cache has it, and return its name and checksum."""
    is_url = re.match(r"(?i)https?://", given)
    wheel = _download(given) if is_url else _copy(Path(given))
    with official.open_file(_cached(wheel), wheel.sha256) as opened:
        if f"{opened.dist_info}/{manifest.MANIFEST}" in opened.members:
            raise ForkError(
                f"{wheel.name} is a wheel that `vllm-fork build` made.", "Name one of upstream's."
            )
        if outside := [name for name in opened.members if not is_inside_tree(name)]:
            raise ForkError(f"{wheel.name} has paths that lead out of it:{itemize(outside)}")
    return wheel


def require_cached(wheel: WheelId) -> None:
    """Raise unless an earlier `fetch` has left this wheel in the cache."""
    if not _is_cached(wheel):
        raise ForkError(
            f"This wheel was spliced into {wheel.name}, which the cache does not have.",
            "Give the options that it was built with, --base-wheel among them.",
        )


def _copy(file: Path) -> WheelId:
    if not file.is_file():
        raise ForkError(f"There is no file {file}.", "--base-wheel takes a wheel or its URL.")
    _check_name(file.name)
    wheel = WheelId(file.name, storage.sha256_of(file))
    if not _is_cached(wheel):
        with storage.locked(_cached(wheel).parent), storage.staged(_cached(wheel)) as draft:
            shutil.copyfile(file, draft)
    return wheel


def _download(given: str) -> WheelId:
    """A URL with no `#sha256=` stands for what it gave the first time."""
    url, _, fragment = given.partition("#")
    name = unquote(url.partition("?")[0].rpartition("/")[2])
    _check_name(name)
    if fragment and not re.fullmatch("sha256=[0-9a-fA-F]{64}", fragment):
        raise ForkError(f"The URL of {name} ends in #{fragment}, which is no `#sha256=` checksum.")
    expected = fragment.removeprefix("sha256=").lower()
    note = storage.cache("variants") / f"{storage.key(url)}.json"
    wheel = WheelId(name, expected) if expected else records.read_cached(note, WheelId)
    if wheel and _is_cached(wheel):
        return wheel

    from vllm_fork.package_index import download  # Slow to import.

    wheel = WheelId(name, download.fetch_unpinned(url, name))
    if expected and wheel.sha256 != expected:
        raise ForkError(
            f"Wrong checksum for {name}: the URL says sha256 {expected}, "
            f"but what arrived has {wheel.sha256}."
        )
    with official.open_file(_cached(wheel), wheel.sha256), storage.locked(note):
        records.write(note, wheel)  # Only a wheel: a sign-in page must not stand for the URL.
    return wheel


def _check_name(name: str) -> None:
    try:
        project = parse_wheel_filename(name)[0]
    except InvalidWheelFilename:
        project = None
    if project != VLLM or not re.fullmatch(r"[\w.+!-]+", name):
        raise ForkError(
            f"{name!r} is not the name of a vLLM wheel.",
            "Keep the name that upstream gave it, which says its version and platform.",
        )
    if official.architecture_of(name) is None:
        raise ForkError(f"{name} is for neither {' nor '.join(ARCHITECTURES)}.")


def _cached(wheel: WheelId) -> Path:
    return storage.hold(storage.cache("downloads") / wheel.sha256) / wheel.name


def _is_cached(wheel: WheelId) -> bool:
    file = _cached(wheel)
    return file.is_file() and storage.sha256_of(file) == wheel.sha256
