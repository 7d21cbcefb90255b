"""What a delta holds for one distribution, and what that makes of a stock install."""

import bz2
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from . import archive, metadata
from .errors import Refusal
from .install import MANIFEST, Install, fingerprint
from .transaction import File

PAYLOAD = "payload.bz2"


@dataclass(frozen=True)
class Stock:
    """The official wheel that ours was spliced into."""

    version: str
    fingerprint: str
    metadata: str
    sources: dict[str, str]
    """The hashes of the files that every build of this source has."""


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    version_stem: str
    """How the version starts on another build. It does not name the base wheel."""
    stock: Stock
    version_module: str | None
    """The file in which each build has its own `__version__`."""
    removed: list[str]
    files: dict[str, File]
    """What our wheel adds or replaces, by its path there."""
    other_builds: Sequence[str] = ()
    """The versions that it requires in the place of our wheels'."""

    @property
    def added_requirements(self) -> list[str]:
        old = metadata.requirements(self.stock.metadata.encode())
        return [text for text in metadata.requirements(self._info("METADATA")) if text not in old]

    def requiring(self, versions: Mapping[str, str]) -> "Distribution":
        """Return it for an install in which the wheels that it requires get other versions."""
        path = next(path for path in self.files if path.endswith(".dist-info/METADATA"))
        content, replaced = self.files[path].content, []
        for old, new in versions.items():
            if old != new and f"=={old}".encode() in content:
                content = content.replace(f"=={old}".encode(), f"=={new}".encode())
                replaced.append(new)
        return replace(self, files=self.files | {path: File(content)}, other_builds=replaced)

    def version_on(self, stock: Install) -> str:
        """Return the version that an install gets. It names any build but the wheel's own base."""
        build = fingerprint(stock.rows)
        if self.other_builds:
            build = sha256(" ".join([build, *self.other_builds]).encode()).hexdigest()
        if build == self.stock.fingerprint:
            return self.version
        label = stock.version.partition("+")[2]
        return ".".join(filter(None, [self.version_stem, "on", label, f"b{build[:8]}"]))

    def apply(self, stock: Install) -> Install:
        """Return the install that `stock` becomes."""
        self._require_same_source(stock)
        target = stock.renamed(self.version_on(stock))
        for path in self.removed:
            target.remove(path)
        for path, file in self.files.items():
            folder, _, name = path.partition("/")
            target.put(target.info(name) if folder.endswith(".dist-info") else path, file)
        if target.version != self.version:
            self._adapt(stock, target)
        return target

    def _info(self, name: str) -> bytes:
        ending = f".dist-info/{name}"
        return next(file.content for path, file in self.files.items() if path.endswith(ending))

    def _require_same_source(self, stock: Install) -> None:
        release = self.stock.version.partition("+")[0]
        remedy = f"Uninstall it, and install the official {self.name}=={release}."
        if stock.info(MANIFEST) in stock.rows:
            raise Refusal(f"{stock} in {stock.site} is a fork's wheel, and not stock.", remedy)
        if stock.version.partition("+")[0] != release:
            raise Refusal(
                f"This delta is for {self.name} {release}, but {stock.site} has {stock}.",
                f"Use a delta for that release, or install {self.name}=={release}.",
            )
        if not self.stock.sources.keys() & stock.rows.keys():
            cause = f"{stock} is an editable install: its files are not in {stock.site}."
            raise Refusal(cause, remedy)
        problems = []
        for path, digest in self.stock.sources.items():
            if path not in stock.rows:
                problems.append(f"it lacks {path}")
            elif stock.rows[path].hash != digest:
                problems.append(f"{path} differs")
        added = self.files.keys() - self.stock.sources.keys() - {self.version_module}
        problems += [f"it has {path} already" for path in sorted(added & stock.rows.keys())]
        if problems:
            cause = f"{stock} in {stock.site} was built from other source than this delta's:"
            raise Refusal(cause, remedy, problems)

    def _adapt(self, stock: Install, target: Install) -> None:
        """Keep what another build says of itself, such as its commit and its requirements."""
        merged = metadata.merge(
            self.stock.metadata.encode(),
            self._info("METADATA"),
            stock.read_info("METADATA"),
            target.version,
        )
        target.put(target.info("METADATA"), File(merged))
        if path := self.version_module:
            module = stock.read(path)
            stamped = metadata.stamp(module.content, target.version) or module.content
            target.put(path, File(stamped, module.executable))
        if raw := target.read_info(MANIFEST):
            manifest = json.loads(raw) | {"version": target.version, "official_wheel": None}
            manifest.pop("stamps", None)
            target.put(target.info(MANIFEST), File(json.dumps(manifest, indent=2).encode() + b"\n"))


def encode(distributions: list[Distribution]) -> bytes:
    """Return a delta's payload. bzip2 has one encoder, where builds of zlib and xz differ."""
    index = []
    files: dict[str, File] = {}
    for distribution in distributions:
        fields = {"stock": vars(distribution.stock), "files": list(distribution.files)}
        index.append(vars(distribution) | fields)
        files |= distribution.files  # No two distributions have one path.
    return bz2.compress(archive.pack(index, files))


def decode(payload: bytes) -> list[Distribution]:
    index, files = archive.unpack(bz2.decompress(payload))
    for fields in index:
        fields["stock"] = Stock(**fields["stock"])
        fields["files"] = {path: files[path] for path in fields["files"]}
    return [Distribution(**fields) for fields in index]
