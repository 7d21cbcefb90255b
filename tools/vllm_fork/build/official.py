"""The wheel that upstream published for the pin."""

import email.message
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_fork.errors import ForkError
from vllm_fork.package_index.artifact import Artifact
from vllm_fork.patchset.config import ANY, ARCHITECTURES, VLLM, Config, Pin
from vllm_fork.sync import commit_wheels

VERSION_MODULE = "vllm/_version.py"
FETCHED_FOLDERS = ("vllm/third_party/", "vllm/vllm_flash_attn/")
"""Where upstream's build puts files from other repositories, beside its own."""
_OTHER_DEVICES = ("cpu", "rocm", "tpu", "xpu")


@dataclass
class OfficialWheel:
    """An open wheel that upstream's own build made."""

    path: Path
    sha256: str | None
    archive: zipfile.ZipFile

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        return {info.filename: info for info in self.archive.infolist() if not info.is_dir()}

    @cached_property
    def dist_info(self) -> str:
        """Some projects spell their name differently here than in the file's name."""
        named = "-".join(self.path.name.split("-")[:2]) + ".dist-info"
        tops = {name.partition("/")[0] for name in self.members}
        return next((top for top in tops if top.lower() == named.lower()), named)

    @property
    def version(self) -> str:
        return self.path.name.split("-")[1]

    @property
    def device(self) -> str:
        """What upstream built it for, by which its file in `requirements/` is named."""
        local = self.version.partition("+")[2]
        return next((device for device in _OTHER_DEVICES if device in local), "cuda")

    @property
    def tags(self) -> str:
        return "-".join(self.path.stem.split("-")[-3:])

    @cached_property
    def metadata(self) -> email.message.Message:
        return email.message_from_bytes(self.read(f"{self.dist_info}/METADATA"))

    def read(self, name: str) -> bytes:
        if name not in self.members:
            raise ForkError(f"{self.path.name} is not a vLLM wheel: it has no {name}.")
        try:
            return self.archive.read(name)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ForkError(f"{self.path.name} is damaged: {error}.") from None

    def is_executable(self, name: str) -> bool:
        return bool(self.members[name].external_attr >> 16 & 0o100)


def architecture_of(wheel_name: str) -> str | None:
    """Return the architecture that a wheel's file name ends in, if a pin can have it."""
    return next((name for name in ARCHITECTURES if wheel_name.endswith(f"_{name}.whl")), None)


def default_architecture(config: Config) -> str:
    """Return the architecture to build for when none is named."""
    given = config.variant and config.variant.base_wheel
    return (given and architecture_of(given.name)) or ARCHITECTURES[0]


def base_artifact(config: Config, architecture: str) -> Artifact:
    """Return the wheel to splice into: a variant's own, or else the pin's."""
    given = config.variant and config.variant.base_wheel
    if not given:
        return resolve_artifact(config.pins[VLLM], architecture)
    if architecture_of(given.name) != architecture:
        raise ForkError(f"The base wheel, {given.name}, is not for {architecture}.")
    return Artifact(VLLM, given.name.split("-")[1], given.sha256, architecture)


def resolve_artifact(pin: Pin, architecture: str) -> Artifact:
    """Return the pin's official wheel. For a commit that is no release, this downloads it."""
    if pin.git and not (pin.version and pin.wheels):
        return commit_wheels.fetch_artifact(pin, architecture)
    if ANY in pin.wheels:
        architecture = ANY
    if pin.version is None or architecture not in pin.wheels:
        raise ForkError(
            f"fork.toml pins no official {architecture} wheel for {pin}.",
            f"It needs `version` under [pins.{pin.name}], and the wheel's sha256 as "
            f"`{architecture}` under [pins.{pin.name}.wheels].",
        )
    return Artifact(pin.name, pin.version, pin.wheels[architecture], architecture)


def open_wheel(wheel: Artifact) -> AbstractContextManager[OfficialWheel]:
    """Download the wheel if need be, and open it."""
    return open_file(wheel.ensure_downloaded(), wheel.sha256)


@contextmanager
def open_file(path: Path, sha256: str | None) -> Iterator[OfficialWheel]:
    """Open a wheel that is on disk."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ForkError(f"{path.name} is not a wheel: {error}.") from None
    with archive:
        yield OfficialWheel(path, sha256, archive)
